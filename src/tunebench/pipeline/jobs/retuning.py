"""Picks candidates for the boundaries of a mixed plan that no plan of one precision has.

Such a boundary lies where 8 bits begin or end, and so reads or writes other types than it did.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import inf

from tunebench.errors import NoKernelError
from tunebench.ir.graph import Boundary
from tunebench.ir.precision import Math
from tunebench.lowering.trial_scales import fitted
from tunebench.measure.bench import SearchLimit
from tunebench.pipeline.jobs.context import SEARCH, JobContext
from tunebench.plan.file import Step
from tunebench.runtime.scaled_graph import scaled_graph
from tunebench.tuning.mixing import Steps

WIDTH = 8


def _raced(context: JobContext, boundary: Boundary, math: Math) -> Step:
    spec = replace(context.spec, job=replace(context.spec.job, math=math))
    context = replace(context, ready=replace(context.ready, spec=spec, oracles={}))
    offers = context.offers(context.backends.allowed[0], boundary)
    rows = context.race([fitted(boundary)], offers, SEARCH[context.device.kind], SearchLimit(WIDTH))
    if not (right := [row for row in rows if row.status == "ok"]):
        raise NoKernelError(f"No kernel runs {context.where(boundary.name)} in the mixed plan.")
    best = min(right, key=lambda row: row.median_ms or inf)
    why = "the fastest for the types that it reads and writes in this plan"
    return Step((), best.backend, best.candidate or "", math, best.median_ms, why=why)


def retuned(context: JobContext, mixed: Steps, pure: Iterable[Steps]) -> Steps:
    """Every step of it then names a candidate that was checked on that very work."""

    def boundaries_of(steps: Steps) -> Iterable[tuple[tuple[str, Math], Boundary]]:
        for each in scaled_graph(context.graph, steps, "fp32").boundaries:
            yield (each.signature(), steps[each.name].math), each

    known = {work: plan[each.name] for plan in pure for work, each in boundaries_of(plan)}
    steps = {}
    for work, each in boundaries_of(mixed):
        if work not in known:
            known[work] = _raced(context, each, mixed[each.name].math)
        steps[each.name] = replace(known[work], scale=mixed[each.name].scale)
    return steps
