"""Lines up the rows of two snapshots that did the same work, and accounts for the rest."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

from tunebench.errors import ConfigError
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.names import full_name
from tunebench.plan.fingerprint import Fingerprint, changes
from tunebench.store.folder import History
from tunebench.store.rows import Job, Row
from tunebench.store.shard import Shard
from tunebench.store.snapshot import Snapshot

Loss = Literal["broken", "missing"]
BOOKKEEPING = {"measurements"}
"""Fingerprint fields that differ between any two runs."""


@dataclass(frozen=True)
class Pair:
    """A candidate at one boundary, in one job of each side. One of the two may lack it."""

    job: Job
    before: Row | None
    after: Row | None
    other_model: bool = False
    """Whether the two sides have other layers or shapes under one id."""

    @property
    def row(self) -> Row:
        either = self.after or self.before
        assert either
        return either


@dataclass(frozen=True)
class Gap:
    """A job that could not be compared, or whose last attempt could not."""

    job: Job
    reason: str
    verdict: Loss | None = None
    """None where B is no worse off than A."""
    attempted: bool = False
    """Whether B was asked for this very job."""


@dataclass
class Pairing:
    """Of one host on each side."""

    before_host: str
    after_host: str
    pairs: list[Pair] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    shared_jobs: int = 0
    """Those for which both sides hold the very same shard, which is evidence of nothing."""
    changed_fields: dict[str, list[tuple[str | None, str | None]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The two values of a fingerprint field, for each job in which they differ."""

    def add(self, job: Job, before: History, after: History, refusal: str | None = None) -> None:
        """`refusal` is why B could not attempt the job."""
        if after.failure and after.failure != before.failure:
            reason = f"in B it {_why_nothing_succeeded(after)}"
            self.gaps.append(Gap(job, reason, _loss(before, after, refusal), attempted=True))
        elif before.good and not after.good and refusal:
            self.gaps.append(Gap(job, f"in B it cannot run: {refusal}", "broken", attempted=True))
        elif before.good and not after.good:
            self.gaps.append(Gap(job, "only in A", "missing"))
        if before.good and after.good:
            self._add_shards(job, before.good, after.good)
        elif after.good:
            why = f"; in A it {_why_nothing_succeeded(before)}" if before.failure else ""
            self.gaps.append(Gap(job, f"only in B{why}"))

    def _add_shards(self, job: Job, before: Shard, after: Shard) -> None:
        if before == after:
            self.shared_jobs += 1
            return
        if unlike := changes(_work(before), _work(after)):
            self.gaps.append(Gap(job, f"unlike work: {'; '.join(unlike)}", "missing"))
            return
        old, new = before.fingerprint, after.fingerprint
        for name in sorted({*old, *new} - BOOKKEEPING):
            if old.get(name) != new.get(name):
                self.changed_fields[name].append((old.get(name), new.get(name)))
        earlier, later = _by_candidate(before), _by_candidate(after)
        # Another model's kernels do other work, but whoever calls it waits for the whole.
        other = old.get("model") != new.get("model")
        keys = [key for key in earlier | later if key[0] == WHOLE_MODEL or not other]
        self.pairs += (Pair(job, earlier.get(key), later.get(key), other) for key in keys)
        if not keys:
            self.gaps.append(Gap(job, "the model changed, so only its whole time is compared"))


def _loss(before: History, after: History, refusal: str | None) -> Loss | None:
    """What it means that B's last attempt at a job was skipped or failed."""
    assert after.failure
    if before.good is None:
        return None
    status, known = after.failure.rows[0].status, before.failure
    if after.good and known and known.rows[0].status == status:
        return None  # A was no better off.
    return "missing" if status == "skipped" and not refusal else "broken"


def _why_nothing_succeeded(history: History) -> str:
    reason = history.failure_reason or ""
    return f"was {reason}" if reason.startswith("skipped") else reason


def _work(shard: Shard) -> Fingerprint:
    return {"workload": shard.header.workload, "cache": shard.header.cache}


def _by_candidate(shard: Shard) -> dict[tuple[str, str, str | None], Row]:
    """Without the samples, which are most of a shard's memory."""
    return {
        (row.boundary, row.backend, row.candidate): replace(row, samples_ms=None)
        for row in shard.rows
    }


def match_hosts(before: Snapshot, after: Snapshot) -> list[tuple[str, str]]:
    earlier, later = before.hosts(), after.hosts()
    if len(earlier) == len(later) == 1:
        return [(earlier[0], later[0])]
    if shared := [(host, host) for host in earlier if host in later]:
        return shared
    raise ConfigError(
        f"There is no host in common: {before} has {', '.join(earlier)}, and {after} has "
        f"{', '.join(later)}. To compare unlike hosts, copy each into a folder of its own."
    )


def pair_up(before: Snapshot, after: Snapshot, before_host: str, after_host: str) -> Pairing:
    pairing = Pairing(before_host, after_host)
    # One size may be filed under the plain id on one side, and under `id@workload` on the other.
    ours, theirs = before.names_by_size(before_host), after.names_by_size(after_host)
    renamed = {ours[size]: theirs[size] for size in ours.keys() & theirs.keys()}
    for (model_id, workload), name in ours.items():
        if name not in renamed and name in renamed.values():
            renamed[name] = full_name(model_id, workload, named_by_size=True)
    earlier = {
        replace(job, host=after_host, model=renamed.get(job.model, job.model)): job
        for job in before.jobs(before_host)
    }
    later, refusals, nothing = (
        set(after.jobs(after_host)),
        after.refusals(after_host),
        History(None, None),
    )
    for job in sorted(later.union(earlier)):
        old = before.history(earlier[job]) if job in earlier else nothing
        pairing.add(job, old, after.history(job) if job in later else nothing, refusals.get(job))
    return pairing
