"""Times the finalists side by side, builds the plans, and checks and times each as a whole."""

import time
from collections.abc import Sequence
from functools import partial
from math import inf

from tunebench.errors import NoKernelError
from tunebench.ir.graph import Boundary
from tunebench.measure.bench import SearchLimit
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.jobs.attempt import run_job
from tunebench.pipeline.jobs.context import JobContext, in_job_context
from tunebench.pipeline.jobs.whole_model import WholeModel
from tunebench.pipeline.run import RunFolder
from tunebench.store.rows import Job, Row
from tunebench.tuning.confirmation import Finalist, Shortlist, kept_row
from tunebench.tuning.in_place_search import InPlaceSearch, Picks
from tunebench.tuning.mixing import Steps
from tunebench.tuning.plan_builder import PlanBuilder
from tunebench.tuning.scaled_steps import scaled_steps
from tunebench.tuning.selection import Interval, Result

FINALIST_RULE = {
    "cuda": StoppingRule(0.003, cap_s=0.015, fewest=9),
    "cpu": StoppingRule(0.02, cap_s=0.15),
}
QUICK_RULE = StoppingRule(precision=inf, cap_s=0, fewest=3)
CAREFUL_RULE = {
    "cuda": StoppingRule(0.001, cap_s=0.008, fewest=9, behind=1.005),
    "cpu": StoppingRule(0.02, cap_s=0.15),
}


def confirm(shortlist: Shortlist, context: JobContext) -> None:
    for group in context.unfinished():
        context.deliver(_race_finalists(context, group, shortlist.finalists.get(group[0].name, [])))

    rows, whole = context.link.progress.rows, WholeModel(context)
    groups, job = context.ready.measured.groups, context.spec.job
    firsts = [group[0] for group in groups]
    results = {
        first.name: Result.of(
            [row for row in rows if row.boundary == first.name],
            context.backends.prefers_own(first.problem(job.batch, job.math)),
        )
        for first in firsts
    }
    slow_to_load = {
        (first.name, (backend, candidate))
        for first in firsts
        for backend in {result.backend for result in results[first.name]}
        for candidate in context.slow_to_load(backend, first)
    }
    firsts_of = {each.name: group[0].name for group in groups for each in group}
    first_of = {each.name: firsts_of[each.name] for each in context.graph.boundaries}

    def by_boundary(picks: Picks) -> Steps:
        steps = {name: picks[first] for name, first in first_of.items()}
        return scaled_steps(context.graph, steps, context.ready.scales)

    def time_plans(plans: Sequence[Picks], careful: bool) -> list[Interval | None]:
        rule = CAREFUL_RULE[context.device.kind] if careful else QUICK_RULE
        return whole.compare([by_boundary(picks) for picks in plans], rule)

    search = InPlaceSearch(
        list(first_of.values()), time_plans, lambda: time.monotonic() > context.deadline
    )
    assembled = PlanBuilder(results, job.math, search, slow_to_load).plans(shortlist)
    plans = {name: by_boundary(picks) for name, picks in assembled.items()}
    timed = whole.time(plans)
    kept = kept_row(timed)
    context.deliver(
        [
            whole.with_deployment_figures(row, plans[row.candidate or ""]) if row is kept else row
            for row in timed
        ]
    )


def _race_finalists(
    context: JobContext, group: list[Boundary], finalists: list[Finalist]
) -> list[Row]:
    rule, first = FINALIST_RULE[context.device.kind], group[0]
    if finalists:
        backends = dict.fromkeys(finalist.backend for finalist in finalists)
        offered = {
            (name, each.name): each for name in backends for _, each in context.offers(name, first)
        }
        entries = [
            (who, offered[key])
            for who in finalists
            if (key := (who.backend, who.candidate)) in offered
        ]
        rows = context.race(group, entries, rule, SearchLimit())
    else:  # Only the library was measured, and it has nothing for this boundary.
        rows = context.race(
            group, context.offers(context.backends.allowed[0], first), rule, SearchLimit(width=1)
        )
    if not any(row.status == "ok" for row in rows):
        why = f" {rows[0].candidate} was rejected: {rows[0].reason}." if rows else ""
        raise NoKernelError(
            f"No kernel runs {context.where(first.name)}.{why} Try another math or backend."
        )
    return rows


def main(folder: RunFolder, key: str) -> None:
    job = Job.from_key(key)
    shortlists = folder.read(folder.output("select", job.host), dict[str, Shortlist])
    shortlist = shortlists.get(key, Shortlist({}, {}, {}))
    run_job(folder, job, partial(in_job_context, partial(confirm, shortlist)))
