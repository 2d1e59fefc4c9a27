"""Puts a peer that `load` can run into a plan, where it wins or is all that runs the model."""

from collections.abc import Iterator
from dataclasses import replace

from tunebench.config.settings import Budget
from tunebench.engines import is_loadable
from tunebench.plan.file import Entry, PeerPick
from tunebench.store.current import CurrentView
from tunebench.store.rows import Row
from tunebench.store.shard import Shard
from tunebench.tuning.confirmation import DRIVER_ONLY, kept_row
from tunebench.tuning.peer_comparison import PeerComparison, same_work
from tunebench.tuning.recommendation import Option, recommend


def _loadable(view: CurrentView, basis: Shard) -> Iterator[tuple[Shard, Row]]:
    """The fastest such variant of each job that did the same work as `basis`."""
    for shard in view.peer_shards(basis.header.job.model):
        timed = (row for row in shard.rows if row.status == "ok")
        rows = [row for row in timed if is_loadable(row.backend, row.candidate or "")]
        if rows and same_work(shard, basis):
            yield shard, min(rows, key=lambda row: row.median_ms or 0)


def _pick(shard: Shard, row: Row, why: str) -> PeerPick:
    version = shard.fingerprint.get(row.backend)
    return PeerPick(row.backend, row.candidate or "", version, row.median_ms or 0, why)


def with_winner(entry: Entry, confirmation: Shard, view: CurrentView, budget: Budget) -> Entry:
    """A peer must be clearly faster, and the better of the two under the budget."""
    job, ours = confirmation.header.job, kept_row(confirmation.rows)
    if not ours or entry.fingerprint.get("policy") == DRIVER_ONLY:  # A peer loads the libraries.
        return entry
    for shard, theirs in _loadable(view, confirmation):
        if replace(shard.header.job, backend=job.backend) != job:
            continue
        comparison = PeerComparison(job, ours, None, theirs)
        samples = entry.fingerprint.get("samples")
        options = Option.of(confirmation, ours, samples), Option.of(shard, theirs, samples)
        if comparison.winner == theirs.backend and recommend(options, budget).best is options[1]:
            gain = 1 / (comparison.speed_up(ours) or 1)
            why = f"{theirs.backend} runs {gain:.2f} times as fast as the steps"
            return replace(entry, peer=_pick(shard, theirs, why))
    return entry


def entries_without_steps(view: CurrentView, model: str) -> Iterator[Entry]:
    """Of a model that only peers can run."""
    for shard, row in _loadable(view, view.latest(model)):
        if (why := shard.header.why_no_plan) and shard.fingerprint.get("policy") != DRIVER_ONLY:
            pick = _pick(shard, row, f"{row.backend} runs it, since {why}")
            yield Entry(
                batch=shard.header.batch,
                math=shard.header.job.math,
                choice=row.backend,
                why=pick.why,
                median_ms=pick.median_ms,
                default_ms=None,
                rel_error=row.rel_error,
                run_id=shard.header.run_id,
                fingerprint=shard.fingerprint,
                steps=(),
                peer=pick,
            )
