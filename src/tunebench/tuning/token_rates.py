"""Each engine's tokens a second on a decoder's workloads, and tunebench's gap to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tunebench.engines import engine_of, is_self_timed
from tunebench.engines.base import SelfTimedEngine
from tunebench.frontends.network import Workload
from tunebench.ir.precision import PRECISIONS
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
    """Of a peer: the plan's rate over its own, both by the wall clock."""
    why_no_gap: str = ""
    differences: tuple[str, ...] = ()
    """How the two sides of the gap are unlike."""
    plan: Job | None = None
    """The other side of the gap."""

    @property
    def job(self) -> Job:
        return self.shard.header.job

    @property
    def workload(self) -> Workload:
        return Workload.from_label(self.shard.header.workload)

    def _per_second(self, ms: float, low_ms: float | None, high_ms: float | None) -> Estimate:
        work = 1e3 * self.job.batch * (self.workload.tokens or 0)
        if not (low_ms and high_ms):
            return Estimate(work / ms, None, None)
        return Estimate(work / ms, work / high_ms, work / low_ms)

    @property
    def _median(self) -> Estimate:
        row = self.row
        assert row.median_ms
        several = len(row.samples_ms or ()) != 1
        return self._per_second(row.median_ms, row.ci_low_ms if several else None, row.ci_high_ms)

    @property
    def _median_includes_the_host(self) -> bool:
        return self.shard.header.device == "cpu" or is_self_timed(self.job.backend)

    @property
    def wall(self) -> Estimate | None:
        """Tokens a second by the wall clock, with the host's work at each step."""
        if self._median_includes_the_host:
            return self._median
        row = self.row
        return (
            self._per_second(row.wall_ms, row.wall_low_ms, row.wall_high_ms)
            if row.wall_ms
            else None
        )

    @property
    def device(self) -> Estimate | None:
        """Tokens a second by a GPU's own clock, with the steps queued ahead."""
        return None if self._median_includes_the_host or self.row.method == "wall" else self._median


def _ratio(ours: Estimate, theirs: Estimate) -> Estimate:
    """The widest that the two intervals allow."""
    if not (ours.low and ours.high and theirs.low and theirs.high):
        return Estimate(ours.value / theirs.value, None, None)
    return Estimate(ours.value / theirs.value, ours.low / theirs.high, ours.high / theirs.low)


def _differences(peer: Rate, plan: Rate) -> Iterator[str]:
    """Other peers run inside our job, on our weights, and are checked as a plan is."""
    if not is_self_timed(peer.job.backend):
        return
    engine = engine_of(peer.job.backend)
    assert issubclass(engine, SelfTimedEngine)
    if not peer.row.same_file:
        yield "a twin file"
    if plan.job.precision != peer.job.precision:
        yield f"our plan is the one in {plan.job.precision}"
    if plan.shard.header.seeded:
        yield "our weights are seeded"
    if (ours := PRECISIONS[plan.job.math].activations) != engine.cache_element:
        yield f"its cache is {engine.cache_element} and ours {ours}"
    yield "its output is unchecked"


def _with_gap(peer: Rate, plan: Rate | None) -> Rate:
    if plan is None:
        return replace(peer, why_no_gap=f"no plan in {peer.job.precision}")
    ours, theirs = plan.shard.fingerprint, peer.shard.fingerprint
    fields = (*LIKE_CONDITIONS, *["weights"] * ("weights" in theirs))
    if unlike := [name for name in fields if ours.get(name) != theirs.get(name)]:
        return replace(peer, why_no_gap=f"the plan had other {' and '.join(unlike)}")
    if not (plan.wall and peer.wall):
        whose = "it" if plan.wall else "the plan"
        return replace(peer, why_no_gap=f"{whose} was not timed by the wall clock")
    gap = _ratio(plan.wall, peer.wall)
    return replace(peer, gap=gap, differences=tuple(_differences(peer, plan)), plan=plan.job)


def token_rates(view: CurrentView) -> Iterator[Rate]:
    """Each kept plan, and the fastest variant of each peer."""
    for model in filter(counts_tokens, view.structures):
        plans = {
            (shard.header.batch, shard.header.math): Rate(shard, kept)
            for shard in view.confirmations(model)
            if (kept := kept_row(shard.rows))
        }
        yield from plans.values()
        peers = [Rate(shard, shard.fastest) for shard in view.peer_shards(model)]
        peers = [x for x in peers if x.shard.fingerprint["model"] == view.structures[model]]
        is_quantised = any(peer.row.same_file and peer.job.quantisation for peer in peers)
        for peer in peers:
            plan = plans.get((peer.job.batch, peer.job.precision))
            if peer.row.same_file:  # The weights are then the same, whatever the maths are called.
                alike = (x for x in plans.values() if x.job.batch == peer.job.batch)
                plan = plan or min(alike, key=lambda x: x.row.median_ms or 0, default=None)
            elif is_quantised and is_self_timed(peer.job.backend):
                plan = None  # A plan in fp16 may hold weights of 4 bits.
            yield _with_gap(peer, plan)
