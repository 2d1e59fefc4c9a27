"""Judges what a caller gets from a plan or a peer: the time of whole calls, and the memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tunebench.store import drift
from tunebench.store.drift import Judgement
from tunebench.store.pairing import Pair, Pairing
from tunebench.store.rows import Job, Row

CallVerdict = Judgement | Literal["larger", "smaller"]
CALL_DRIFT = {"call_ms": 0.02, "end_to_end_ms": 0.05}
"""On a GPU. The host takes part in a call, and most of all in one from NumPy."""
CALL_JITTER_MS = 0.02
MEMORY_MARGIN = {"model_memory_bytes": 1.1, "peak_memory_bytes": 1.25}
"""The second is a whole process's, and is all that there is on the CPU."""


@dataclass(frozen=True)
class CallComparison:
    job: Job
    column: str
    before: float
    after: float
    margin: float
    verdict: CallVerdict

    @property
    def ratio(self) -> float:
        return self.after / self.before


def _called(pairs: Sequence[Pair]) -> Iterator[tuple[Job, Row, Row]]:
    """A job calls only the plan that it kept, or a peer's fastest variant. That may change."""
    before = {x.job: x.before for x in pairs if x.before and x.before.end_to_end_ms}
    after = {x.job: x.after for x in pairs if x.after and x.after.end_to_end_ms}
    return ((job, row, after[job]) for job, row in before.items() if job in after)


def _time(job: Job, column: str, old: float, new: float, size: float, rows: int) -> CallComparison:
    verdict = drift.judge_ratio(new / old, size, rows)
    if verdict != "same" and abs(new - old) < CALL_JITTER_MS:
        verdict = "cannot tell"
    return CallComparison(job, column, old, new, drift.margin(size, rows), verdict)


def _memory(job: Job, column: str, old: int, new: int) -> CallComparison:
    margin = MEMORY_MARGIN[column]
    verdict: CallVerdict = "larger" if new > old * margin else "same"
    return CallComparison(
        job, column, old, new, margin, "smaller" if old > new * margin else verdict
    )


def judge_calls(pairing: Pairing, cpu_drift: float, hosts: int) -> Iterator[CallComparison]:
    called = list(_called(pairing.pairs))
    same_method = "method" not in pairing.changed_fields  # Which decides what a call includes.
    for job, before, after in called:
        on_cpu = after.device_active == "cpu"
        drifts = {"end_to_end_ms": cpu_drift} if on_cpu else CALL_DRIFT
        for column, size in drifts.items() if same_method else ():
            if (old := getattr(before, column)) and (new := getattr(after, column)):
                yield _time(job, column, old, new, size, hosts * len(called))
        column = "peak_memory_bytes" if on_cpu else "model_memory_bytes"
        if (old := getattr(before, column)) and (new := getattr(after, column)):
            yield _memory(job, column, old, new)
