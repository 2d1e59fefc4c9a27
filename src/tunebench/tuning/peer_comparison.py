"""How each plan stands against the fastest peer on the same work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tunebench.store.current import CurrentView
from tunebench.store.rows import Job, Row
from tunebench.store.shard import Shard
from tunebench.tuning.confirmation import DRIVER_ONLY, kept_row, whole_rows
from tunebench.tuning.selection import MARGIN_OVER_DEFAULT, Result

SAME_WORK = ("model", "weights", "cache", "driver", "power_limit")
"""The fields of a fingerprint that two timings must share to be compared."""


@dataclass(frozen=True)
class PeerComparison:
    job: Job
    plan: Row
    driver_only: Row | None
    peer: Row
    """The fastest variant of any peer."""

    def speed_up(self, ours: Row | None) -> float | None:
        if ours and ours.median_ms and self.peer.median_ms:
            return self.peer.median_ms / ours.median_ms
        return None

    @property
    def winner(self) -> str:
        """By more than the noise and a margin, since the two ran in different processes."""
        plan, peer = Result.of([self.plan, self.peer])
        if plan.beats(peer, MARGIN_OVER_DEFAULT):
            return "tunebench"
        return peer.backend if peer.beats(plan, MARGIN_OVER_DEFAULT) else "a tie"


def same_work(one: Shard, other: Shard) -> bool:
    ours, theirs = one.fingerprint, other.fingerprint
    return all(theirs.get(field) == ours.get(field) for field in SAME_WORK)


def peer_rows(view: CurrentView, confirmation: Shard) -> Iterator[Row]:
    """The fastest variant of each peer that did the same work."""
    job = confirmation.header.job
    for shard in view.peer_shards(job.model):
        if replace(shard.header.job, backend=job.backend) == job and same_work(shard, confirmation):
            yield shard.fastest


def peer_comparisons(view: CurrentView) -> Iterator[PeerComparison]:
    for model in view.structures:
        for shard in view.confirmations(model):
            kept, rivals = kept_row(shard.rows), list(peer_rows(view, shard))
            if kept and rivals:
                own = whole_rows(shard.rows).get(DRIVER_ONLY)
                fastest = min(rivals, key=lambda row: row.median_ms or 0)
                yield PeerComparison(shard.header.job, kept, own, fastest)
