"""What the worker of a `mix` job does: tf32 wherever the limit on the error allows, else fp32."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tunebench.pipeline.jobs.context import JobContext
from tunebench.pipeline.jobs.whole_model import Steps, WholeModel
from tunebench.plan.file import Entry, by_boundary
from tunebench.store.rows import MIXED_BACKEND
from tunebench.tuning.mixing import lowerable
from tunebench.tuning.selection import MARGIN_OVER_DEFAULT


def mix(pure: Sequence[Entry | None], context: JobContext) -> None:
    """There is no mixed row where tf32 alone meets the limit, or where fp32 alone does not."""
    limit, whole = context.task.run.settings.budget.max_error, WholeModel(context)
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
            rows.append(whole.served(row, steps))
        elif row.status == "ok" and context.ready.on_samples:
            rows.append(replace(row, sample_error=whole.error_of(steps)))
        else:
            rows.append(row)
    context.deliver(rows)
