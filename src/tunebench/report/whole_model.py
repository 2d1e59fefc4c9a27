"""Tables of whole-model rows: every option, the phases of a call, mixed precision and history."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from tunebench.graph.graph import WHOLE_MODEL
from tunebench.host.fingerprint import changes
from tunebench.ledger.current import Ledger
from tunebench.ledger.rows import MIXED_BACKEND, PLAN_BACKEND, Job, Row
from tunebench.report.tables import Table, energy_figure, error_figure, figure, ratio_figure
from tunebench.tuning.confirmation import DEFAULT, kept_row
from tunebench.tuning.plan import Step
from tunebench.tuning.recommendation import Option, options_of

PHASES = "plan", "pack", "upload", "GPU", "readback", "decode", "CPU"
CASE = "model", "batch", "math"


@dataclass(frozen=True)
class PastRun:
    run_id: str
    measured_at: str
    ms: float
    default_ms: float | None
    changed: str
    """In the fingerprint, since the run before."""


def phases_ms(row: Row) -> dict[str, float | None]:
    times = row.plan_ms, row.pack_ms, row.upload_ms, row.gpu_ms, row.readback_ms, row.decode_ms
    return dict(zip(PHASES, (*times, row.cpu_ms), strict=True))


def past_runs(ledger: Ledger, job: Job) -> list[PastRun]:
    """The oldest first. A run of other shapes did other work, and is left out."""
    runs: list[PastRun] = []
    before = None
    for shard in ledger.past_confirmations[job]:
        now, kept = shard.fingerprint, kept_row(shard.rows)
        if kept and kept.median_ms and now["model"] == ledger.structures[job.model]:
            now.pop("measurements", None)  # Their run ids, which always differ.
            whole = {r.candidate: r.median_ms for r in shard.rows if r.boundary == WHOLE_MODEL}
            header, changed = shard.header, "; ".join(changes(before or now, now))
            runs.append(
                PastRun(header.run_id, header.measured_at, kept.median_ms, whole[DEFAULT], changed)
            )
            before = now
    return runs


def _options(ledger: Ledger) -> Iterator[tuple[tuple[str, str, str], Option]]:
    for model in ledger.structures:
        for option in options_of(ledger, model):
            yield (model, str(option.batch), option.math), option


def options_table(ledger: Ledger) -> Table:
    rows = [
        (
            *case,
            " ".join(dict.fromkeys((option.backend, option.row.candidate or ""))),
            figure(option.row.median_ms),
            figure(option.row.p95_ms),
            figure(option.row.end_to_end_ms),
            figure(option.row.end_to_end_p95_ms),
            energy_figure(option.row.joules_per_item),
            figure(option.items_per_s),
            figure(option.memory_mib, 3),
            error_figure(option.row.rel_error),
        )
        for case, option in _options(ledger)
    ]
    times = "device ms", "p95 ms", "end-to-end ms", "end-to-end p95 ms"
    columns = *CASE, "option", *times, "mJ/item", "items/s", "MiB", "error"
    return Table(columns, rows).without_blank_columns()


def phases_table(ledger: Ledger) -> Table:
    rows = [
        (*case, figure(option.row.end_to_end_ms), *(figure(ms, 3) for ms in phases.values()))
        for case, option in _options(ledger)
        if option.backend == PLAN_BACKEND and any((phases := phases_ms(option.row)).values())
    ]
    columns = *CASE, "end-to-end ms", *(f"{phase} ms" for phase in PHASES)
    return Table(columns, rows).without_blank_columns()


def _precisions(row: Row) -> tuple[str, str]:
    """How many boundaries take each math, and for a mix which stay in fp32."""
    steps = msgspec.json.decode(row.steps or "[]", type=list[Step])
    maths = {name: step.math for step in steps for name in step.boundaries}
    counts = sorted(Counter(maths.values()).items())
    precise = (name for name, math in maths.items() if math == "fp32" and len(counts) > 1)
    return ", ".join(f"{count} in {math}" for math, count in counts), ", ".join(precise)


def mixed_table(ledger: Ledger) -> Table:
    rows = [
        (
            job.model,
            str(job.batch),
            row.candidate or "",
            figure(row.median_ms),
            error_figure(row.rel_error),
            *_precisions(row),
            row.reason or "",
        )
        for job, history in ledger.histories.items()
        if job.backend == MIXED_BACKEND and history.good
        for row in history.good.rows
        if row.boundary == WHOLE_MODEL
    ]
    columns = "model", "batch", "plan", "ms", "error", "boundaries", "kept in fp32", "note"
    return Table(columns, rows).without_blank_columns()


def history_table(ledger: Ledger) -> Table:
    rows: list[tuple[str, ...]] = []
    for job in ledger.past_confirmations:
        if len(runs := past_runs(ledger, job)) > 1:
            rows += [
                (
                    job.model,
                    str(job.batch),
                    job.math,
                    run.run_id,
                    figure(run.ms),
                    figure(run.default_ms),
                    ratio_figure(before.ms / run.ms if before else None),
                    run.changed,
                )
                for before, run in zip([None, *runs], runs, strict=False)
            ]
    columns = *CASE, "run", "ms", "default ms", "gain on the run before", "what changed"
    return Table(columns, rows).without_blank_columns()
