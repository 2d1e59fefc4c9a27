"""What the worker of a `confirm` job does: the finalists side by side, then the whole model."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import inf

import msgspec

from tunebench.backends.base import Storage
from tunebench.errors import NoKernelError
from tunebench.files import digest
from tunebench.graph.graph import Boundary
from tunebench.ledger.rows import Row
from tunebench.measure.bench import Entrant, Reach
from tunebench.measure.contenders import PlanContender
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.measuring import WHOLE
from tunebench.pipeline.workshop import Workshop
from tunebench.runtime.program import Assembler
from tunebench.tuning.assembly import Assembly, steps_of
from tunebench.tuning.confirmation import Finalist, Shortlist
from tunebench.tuning.descent import Descent, Picks, names_of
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
        (first.name, (backend, candidate.name))
        for first in firsts
        for backend in {result.backend for result in results[first.name]}
        for _, candidate in shop.offers(backend, first)
        if candidate.effort > 1
    }
    order = list(whole.first_of.values())
    descent = Descent(order, whole.contest, lambda: time.monotonic() > shop.deadline)
    plans = Assembly(results, shop.task.job.math, descent, slow_to_load).plans(shortlist)
    timed = whole.time(list(plans.values()))
    shop.deliver(
        [
            replace(
                row,
                candidate=name,
                steps=msgspec.json.encode(steps_of(picks, whole.first_of)).decode(),
            )
            for (name, picks), row in zip(plans.items(), timed, strict=True)
        ]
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


class WholeModel:
    """Checks and times plans, as the very programs that `load` would run."""

    def __init__(self, shop: Workshop) -> None:
        job, graph = shop.task.job, shop.graph
        self._shop, self._case, self._row = shop, shop.case(None), shop.whole_row()
        ports = self._case.inputs, self._case.output
        self._assembler = Assembler(
            graph, job.batch, job.math, shop.toolbox, Storage(shop.device), *ports
        )
        firsts = {each.name: group[0].name for group in graph.groups for each in group}
        self.first_of = {each.name: firsts[each.name] for each in graph.boundaries}

    def _bind(self, picks: Picks) -> PlanContender:
        device = self._shop.device
        program = self._assembler.assemble({name: picks[at] for name, at in self.first_of.items()})
        for name, candidate in program.gone.items():
            raise NoKernelError(f"{candidate} no longer binds at {name}.")
        memory_bytes = program.memory_bytes if device.kind == "cuda" else None
        return PlanContender(device, program.launch, memory_bytes)

    def _entrant(self, picks: Picks) -> Entrant:
        key = digest([repr(names_of(picks)).encode()])
        return Entrant(replace(self._row, candidate=key), partial(self._bind, picks))

    def time(self, plans: Sequence[Picks]) -> list[Row]:
        """A row for each plan. Plans with the same steps are one program, which is timed once."""
        entrants, rule = list(map(self._entrant, plans)), WHOLE[self._shop.device.kind]
        distinct = {entrant.row.candidate: entrant for entrant in entrants}.values()
        rows = {row.candidate: row for row in self._shop.bench.measure(self._case, distinct, rule)}
        return [rows[entrant.row.candidate] for entrant in entrants]

    def contest(self, plans: Sequence[Picks], careful: bool) -> list[Interval | None]:
        entrants = list(map(self._entrant, plans))
        rule = DUEL[self._shop.device.kind] if careful else GLANCE
        return [
            Interval(each.median_ms, each.ci_low_ms, each.ci_high_ms) if each else None
            for each in self._shop.bench.compare(self._case, entrants, rule)
        ]
