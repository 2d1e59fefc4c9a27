"""Builds a mixed plan: each boundary in the fastest precision that the budget allows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tunebench.ir.precision import MATHS, Math
from tunebench.pipeline.jobs.attempt import run_job
from tunebench.pipeline.jobs.context import JobContext, in_job_context
from tunebench.pipeline.jobs.whole_model import WholeModel
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.due import pure_plans
from tunebench.plan.file import Entry, by_boundary
from tunebench.store.rows import MIXED_BACKEND, Job, Row
from tunebench.tuning.confirmation import entry_of
from tunebench.tuning.mixing import MixedSearch, Steps, conversion_times, meets, split_samples


def _search(pure: dict[Math, Steps], context: JobContext, seen: Sequence[int]) -> Steps | None:
    budget, whole = context.spec.run.settings.budget, WholeModel(context)
    edges = conversion_times(context.graph, context.spec.job.batch, pure.values())
    search = MixedSearch(pure, budget, partial(whole.quality_of, items=seen), edges)
    fastest = min(pure.values(), key=search.estimate_ms)
    return None if meets(whole.quality_of(fastest), budget) else search.best()


def mix(entries: Sequence[Entry | None], context: JobContext) -> None:
    """There is no mixed row where the fastest precision meets the budget, or where none does."""
    pure: dict[Math, Steps] = {entry.math: by_boundary(entry.steps) for entry in entries if entry}
    oracle, has_floor = context.ready.on_samples, context.spec.run.settings.budget.has_floor
    seen, unseen = split_samples(len(oracle.samples[0])) if oracle and has_floor else ((), ())
    mixed = _search(pure, context, seen)

    loosest = max([step.math for step in mixed.values()] if mixed else pure, key=MATHS.index)
    plans: dict[str, Steps] = {x: pure[x] for x in pure if MATHS.index(x) <= MATHS.index(loosest)}
    if mixed:
        plans[MIXED_BACKEND] = mixed
    whole = WholeModel(replace(context, checked_as=loosest), judged_on=unseen)

    def completed(row: Row, steps: Steps) -> Row:
        if row.status != "ok":
            return row
        if steps is not mixed:
            return whole.with_quality(row, steps)
        row = whole.with_deployment_figures(row, steps)
        # With no floor the search saw every sample, so these two would prove nothing.
        return row if has_floor else replace(row, top1_agreement=None, least_cosine=None)

    context.deliver(list(map(completed, whole.time(plans), plans.values())))


def main(folder: RunFolder, key: str) -> None:
    job = Job.from_key(key)
    pure = [entry_of(shard) for shard in pure_plans(job, folder.run)]
    run_job(folder, job, partial(in_job_context, partial(mix, pure)))
