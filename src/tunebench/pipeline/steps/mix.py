"""Builds a mixed plan: each boundary in the fastest precision that the budget allows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tunebench.ir.precision import EIGHT_BIT, MATHS, Math
from tunebench.measure.calibration import split_samples
from tunebench.pipeline.jobs.attempt import run_job
from tunebench.pipeline.jobs.context import JobContext, in_job_context
from tunebench.pipeline.jobs.retuning import retuned
from tunebench.pipeline.jobs.whole_model import WholeModel
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.due import pure_plans
from tunebench.plan.file import Entry, by_boundary
from tunebench.store.rows import MIXED_BACKEND, Job, Row
from tunebench.tuning.confirmation import entry_of
from tunebench.tuning.mixing import MixedSearch, Steps, conversion_times, meets
from tunebench.tuning.scaled_steps import scaled_steps


def _search(pure: dict[Math, Steps], context: JobContext, seen: Sequence[int]) -> Steps | None:
    budget, whole = context.spec.run.settings.budget, WholeModel(context)
    edges = conversion_times(context.graph, context.spec.job.batch, pure.values())
    scaled = partial(scaled_steps, context.graph, available=context.ready.scales)
    search = MixedSearch(pure, budget, lambda x: whole.quality_of(scaled(x), seen), edges)
    fastest = min(pure.values(), key=search.estimate_ms)
    judged_on = whole.judged_on if any(step.scale for step in fastest.values()) else ()
    if meets(whole.quality_of(fastest, judged_on), budget) or not (mixed := search.best()):
        return None
    if not context.ready.scales:
        return mixed
    mixed = retuned(context, scaled(mixed), pure.values())
    return mixed if len({step.math for step in mixed.values()}) > 1 else None


def mix(entries: Sequence[Entry | None], context: JobContext) -> None:
    """There is no mixed row where the fastest precision meets the budget, or where none does."""
    oracle, scales = context.ready.on_samples, context.ready.scales
    pure: dict[Math, Steps] = {
        entry.math: scaled_steps(context.graph, by_boundary(entry.steps), scales)
        for entry in entries
        if entry and (entry.math in scales or entry.math not in EIGHT_BIT)
    }
    holds_out = context.spec.run.settings.budget.has_floor or bool(scales)
    seen, unseen = split_samples(len(oracle.samples[0])) if oracle and holds_out else ((), ())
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
        # Where the search saw every sample, these two would prove nothing.
        return row if holds_out else replace(row, top1_agreement=None, least_cosine=None)

    context.deliver(list(map(completed, whole.time(plans), plans.values())))


def main(folder: RunFolder, key: str) -> None:
    job = Job.from_key(key)
    pure = [entry_of(shard) for shard in pure_plans(job, folder.run)]
    run_job(folder, job, partial(in_job_context, partial(mix, pure)))
