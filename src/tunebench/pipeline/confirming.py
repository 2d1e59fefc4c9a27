"""What the worker of a `confirm` job does: the finalists side by side, then the whole model."""

import time
from collections.abc import Sequence
from math import inf

from tunebench.errors import NoKernelError
from tunebench.graph.graph import Boundary
from tunebench.ledger.rows import Row
from tunebench.measure.bench import Reach
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.whole_model import Steps, WholeModel
from tunebench.pipeline.workshop import Workshop
from tunebench.tuning.assembly import Assembly
from tunebench.tuning.confirmation import Finalist, Shortlist, kept_row
from tunebench.tuning.descent import Descent, Picks
from tunebench.tuning.selection import Interval, Result

FINAL = {"cuda": StoppingRule(0.003, cap_s=0.015, fewest=9), "cpu": StoppingRule(0.02, cap_s=0.15)}
GLANCE = StoppingRule(precision=inf, cap_s=0, fewest=3)
DUEL = {
    "cuda": StoppingRule(0.001, cap_s=0.008, fewest=9, behind=1.005),
    "cpu": StoppingRule(0.02, cap_s=0.15),
}


def confirm(shortlist: Shortlist, shop: Workshop) -> None:
    for group in shop.unfinished():
        shop.deliver(_final(shop, group, shortlist.finalists.get(group[0].name, [])))

    rows, whole = shop.link.progress.rows, WholeModel(shop)
    firsts = [group[0] for group in shop.graph.groups]
    results = {f.name: Result.of([row for row in rows if row.boundary == f.name]) for f in firsts}
    slow_to_load = {
        (first.name, (backend, candidate))
        for first in firsts
        for backend in {result.backend for result in results[first.name]}
        for candidate in shop.slow_to_load(backend, first)
    }
    firsts_of = {each.name: group[0].name for group in shop.graph.groups for each in group}
    first_of = {each.name: firsts_of[each.name] for each in shop.graph.boundaries}

    def by_boundary(picks: Picks) -> Steps:
        return {name: picks[first] for name, first in first_of.items()}

    def contest(plans: Sequence[Picks], careful: bool) -> list[Interval | None]:
        rule = DUEL[shop.device.kind] if careful else GLANCE
        return whole.compare([by_boundary(picks) for picks in plans], rule)

    descent = Descent(list(first_of.values()), contest, lambda: time.monotonic() > shop.deadline)
    assembled = Assembly(results, shop.task.job.math, descent, slow_to_load).plans(shortlist)
    plans = {name: by_boundary(picks) for name, picks in assembled.items()}
    timed = whole.time(plans)
    kept = kept_row(timed)
    shop.deliver(
        [whole.served(row, plans[row.candidate or ""]) if row is kept else row for row in timed]
    )


def _final(shop: Workshop, group: list[Boundary], finalists: list[Finalist]) -> list[Row]:
    rule, first = FINAL[shop.device.kind], group[0]
    if finalists:
        backends = dict.fromkeys(finalist.backend for finalist in finalists)
        offered = {
            (name, each.name): each for name in backends for _, each in shop.offers(name, first)
        }
        field = [
            (who, offered[key])
            for who in finalists
            if (key := (who.backend, who.candidate)) in offered
        ]
        rows = shop.race(group, field, rule, Reach())
    else:  # Only the library was measured, and it has nothing for this boundary.
        rows = shop.race(group, shop.offers(shop.toolbox.allowed[0], first), rule, Reach(width=1))
    if not any(row.status == "ok" for row in rows):
        why = f" {rows[0].candidate} was rejected: {rows[0].reason}." if rows else ""
        raise NoKernelError(
            f"No kernel runs {shop.where(first.name)}.{why} Try another math or backend."
        )
    return rows
