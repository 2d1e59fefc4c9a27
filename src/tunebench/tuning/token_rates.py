"""Each engine's tokens a second on a decoder's workloads, and tunebench's gap to it."""

from collections.abc import Iterator
from dataclasses import dataclass

from tunebench.frontends.network import Workload
from tunebench.names import counts_tokens
from tunebench.store.current import CurrentView
from tunebench.store.rows import Job, Row
from tunebench.store.shard import Shard
from tunebench.tuning.confirmation import kept_row

LIKE_CONDITIONS = "cache", "threads", "driver", "power_limit"
"""A host is one device. These must agree too, and the weights where both engines read ours."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None
    """One sample gives no interval."""


@dataclass(frozen=True)
class Rate:
    shard: Shard
    row: Row
    gap: Estimate | None = None
    """Of a peer: the plan's rate over its own."""
    why_no_gap: str = ""

    @property
    def job(self) -> Job:
        return self.shard.header.job

    @property
    def workload(self) -> Workload:
        return Workload.from_label(self.shard.header.workload)

    @property
    def tokens_per_s(self) -> Estimate:
        row, work = self.row, 1e3 * self.job.batch * (self.workload.tokens or 0)
        assert row.median_ms
        if len(row.samples_ms or ()) == 1 or not (row.ci_low_ms and row.ci_high_ms):
            return Estimate(work / row.median_ms, None, None)
        return Estimate(work / row.median_ms, work / row.ci_high_ms, work / row.ci_low_ms)


def _ratio(ours: Estimate, theirs: Estimate) -> Estimate:
    """The widest that the two intervals allow."""
    if not (ours.low and ours.high and theirs.low and theirs.high):
        return Estimate(ours.value / theirs.value, None, None)
    return Estimate(ours.value / theirs.value, ours.low / theirs.high, ours.high / theirs.low)


def _with_gap(peer: Rate, plan: Rate | None) -> Rate:
    if plan is None:
        return Rate(peer.shard, peer.row, why_no_gap=f"no plan in {peer.job.precision}")
    ours, theirs = plan.shard.fingerprint, peer.shard.fingerprint
    fields = (*LIKE_CONDITIONS, *["weights"] * ("weights" in theirs))
    if unlike := [name for name in fields if ours.get(name) != theirs.get(name)]:
        return Rate(peer.shard, peer.row, why_no_gap=f"the plan had other {' and '.join(unlike)}")
    return Rate(peer.shard, peer.row, _ratio(plan.tokens_per_s, peer.tokens_per_s))


def token_rates(view: CurrentView) -> Iterator[Rate]:
    """Each kept plan, and the fastest variant of each peer."""
    for model in filter(counts_tokens, view.structures):
        plans = {
            (shard.header.batch, shard.header.math): Rate(shard, kept)
            for shard in view.confirmations(model)
            if (kept := kept_row(shard.rows))
        }
        yield from plans.values()
        for shard in view.peer_shards(model):
            if shard.fingerprint["model"] == view.structures[model]:
                plan = plans.get((shard.header.batch, shard.header.math))
                yield _with_gap(Rate(shard, shard.fastest), plan)
