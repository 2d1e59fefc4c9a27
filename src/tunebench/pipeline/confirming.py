"""What the worker of a `confirm` job does: the finalists side by side, then the whole model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec

from tunebench.backends.base import Storage
from tunebench.devices.base import Launch
from tunebench.errors import NoKernelError
from tunebench.files import digest
from tunebench.graph.graph import WHOLE_MODEL, Boundary
from tunebench.graph.precision import ERROR_LIMITS
from tunebench.ledger.rows import PLAN_BACKEND, Row
from tunebench.measure.answers import Question
from tunebench.measure.bench import Entrant
from tunebench.measure.case import Case
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.workshop import Workshop
from tunebench.runtime.program import Assembler
from tunebench.tuning.assembly import Assembly, Picks, names_of, steps_of
from tunebench.tuning.confirmation import Finalist, Shortlist
from tunebench.tuning.selection import Interval, Result

FINAL = {"cuda": StoppingRule(0.003, cap_s=0.05, fewest=12), "cpu": StoppingRule(0.02, cap_s=0.15)}
TRIAL = {"cuda": StoppingRule(0.002, cap_s=0.02, fewest=9), "cpu": StoppingRule(0.02, cap_s=0.15)}
WHOLE = {
    "cuda": StoppingRule(0.002, cap_s=0.3, fewest=30, drops_losers=False),
    "cpu": StoppingRule(0.02, cap_s=1.5, drops_losers=False),
}


def confirm(shortlist: Shortlist, shop: Workshop) -> None:
    for group in shop.unfinished():
        shop.deliver(_final(shop, group, shortlist.finalists.get(group[0].name, [])))

    rows, whole = shop.link.progress.rows, WholeModel(shop)
    uses = {group[0].name: len(group) for group in shop.graph.groups}
    results = {first: Result.of([row for row in rows if row.boundary == first]) for first in uses}
    plans = Assembly(results, uses, shop.task.job.math, whole.contest).plans(shortlist)
    timed = whole.time(list(plans.values()), WHOLE[shop.device.kind])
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
        rows = shop.race(group, field, rule)
    else:  # Only the library was measured, and it has nothing for this boundary.
        rows = shop.race(group, shop.offers(shop.toolbox.allowed[0], first), rule, width=1)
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
        self._shop = shop
        self._case = Case(
            Question.of_model(graph), shop.device, job.batch, job.math, ERROR_LIMITS[job.math].model
        )
        ports = self._case.inputs, self._case.output
        self._assembler = Assembler(
            graph, job.batch, job.math, shop.toolbox, Storage(shop.device), *ports
        )
        flops = sum(each.problem(job.batch, job.math).flops for each in graph.boundaries)
        traffic = sum(each.traffic(job.batch, job.math) for each in graph.boundaries)
        self._row = Row(WHOLE_MODEL, PLAN_BACKEND, flops=flops, bytes=traffic)
        firsts = {each.name: group[0].name for group in graph.groups for each in group}
        self.first_of = {each.name: firsts[each.name] for each in graph.boundaries}

    def _bind(self, picks: Picks) -> Launch:
        program = self._assembler.assemble(steps_of(picks, self.first_of))
        if program.gone:
            step = program.gone[0]
            raise NoKernelError(f"{step.candidate} no longer binds at {step.boundaries[0]}.")
        return program.launch

    def time(self, plans: Sequence[Picks], rule: StoppingRule) -> list[Row]:
        """A row for each plan. Plans with the same steps are one program, which is timed once."""
        keys = [digest([repr(names_of(picks)).encode()]) for picks in plans]
        entrants = [
            Entrant(replace(self._row, candidate=key), partial(self._bind, picks))
            for key, picks in dict(zip(keys, plans, strict=True)).items()
        ]
        rows = {row.candidate: row for row in self._shop.bench.measure(self._case, entrants, rule)}
        return [rows[key] for key in keys]

    def contest(self, plans: Sequence[Picks]) -> list[Interval | None]:
        rows = self.time(plans, TRIAL[self._shop.device.kind])
        return [next(iter(Result.of([row])), None) for row in rows]
