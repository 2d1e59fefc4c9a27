"""Builds a mixed plan: tf32 wherever the limit on the error allows, else fp32."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tunebench.pipeline.jobs.attempt import run_job
from tunebench.pipeline.jobs.context import JobContext, in_job_context
from tunebench.pipeline.jobs.whole_model import Steps, WholeModel
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.due import pure_plans
from tunebench.plan.file import Entry, by_boundary
from tunebench.store.rows import MIXED_BACKEND, Job
from tunebench.tuning.confirmation import entry_of
from tunebench.tuning.mixing import lowerable
from tunebench.tuning.selection import MARGIN_OVER_DEFAULT


def mix(pure: Sequence[Entry | None], context: JobContext) -> None:
    """There is no mixed row where tf32 alone meets the limit, or where fp32 alone does not."""
    limit, whole = context.spec.run.settings.budget.max_error, WholeModel(context)
    assert limit
    precise, quick = (by_boundary(entry.steps) for entry in pure if entry)

    def with_tf32_at(names: Collection[str]) -> Steps:
        return {name: quick[name] if name in names else step for name, step in precise.items()}

    plans: dict[str, Steps] = {"fp32": precise, "tf32": quick}
    if whole.error_of(precise) <= limit < whole.error_of(quick):
        times = {name: (precise[name].median_ms or 0, quick[name].median_ms or 0) for name in quick}
        gains = {name: a - b for name, (a, b) in times.items() if b < (1 - MARGIN_OVER_DEFAULT) * a}
        if chosen := lowerable(gains, lambda names: whole.error_of(with_tf32_at(names)), limit):
            plans[MIXED_BACKEND] = with_tf32_at(chosen)
    rows = []
    for (name, steps), row in zip(plans.items(), whole.time(plans), strict=True):
        if row.status == "ok" and name == MIXED_BACKEND:
            rows.append(whole.with_deployment_figures(row, steps))
        elif row.status == "ok" and context.ready.on_samples:
            rows.append(replace(row, sample_error=whole.error_of(steps)))
        else:
            rows.append(row)
    context.deliver(rows)


def main(folder: RunFolder, key: str) -> None:
    job = Job.from_key(key)
    pure = [entry_of(shard) for shard in pure_plans(job, folder.run)]
    run_job(folder, job, partial(in_job_context, partial(mix, pure)))
