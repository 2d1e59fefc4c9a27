"""Tells the user what a run cannot do, before it begins."""

from collections.abc import Iterator

from tunebench.backends import is_plugged
from tunebench.engines import is_loadable, readers_of
from tunebench.errors import MathUnsupportedError
from tunebench.ir.precision import EIGHT_BIT
from tunebench.output import say
from tunebench.pipeline.run import Run
from tunebench.pipeline.scheduling.asked_jobs import (
    all_jobs,
    file_jobs,
    graph_jobs,
    skipped_devices,
    why_left_to_peers,
)
from tunebench.pipeline.scheduling.model_jobs import ModelJobs
from tunebench.store.rows import PLAN_BACKEND, is_peer


def check_maths(run: Run) -> None:
    pairs = [
        pair for m in run.models for host in run.local_hosts for pair in graph_jobs(m, host, run)
    ]
    reasons: dict[str, str] = {}
    for job, why in sorted(pairs, key=lambda pair: is_peer(pair[0].backend)):
        if why and f"{job.math} on {job.host}" not in reasons:
            whose = f" for {job.backend}" * is_peer(job.backend)
            reasons[f"{job.math}{whose} on {job.host}"] = why
    skipped = [f"{what}: {why}" for what, why in reasons.items()]
    if pairs and all(why for _, why in pairs) and not any(m.gguf_files for m in run.models):
        raise MathUnsupportedError(
            f"Nothing can run. There is no {'; no '.join(skipped)}. Ask for fp32 instead."
        )
    for reason in skipped:
        say(f"Skipping {reason}.")


def _no_plan(found: ModelJobs) -> str:
    if found.stand_in:
        return f"{found.model.id} will run on {found.stand_in}: {found.why_no_plan}."
    line = f"{found.model.id} gets no plan: {found.why_no_plan}."
    asked = {request.job.backend for request in found.requests}
    able = " or ".join(x for x in readers_of(found.resolved.source.suffix) if x not in asked)
    if able:
        return f"{line} The backend {able} runs it whole: install that, and add it to --backend."
    runs = (each.job.backend for each in found.requests if not each.impossible)
    if peer := next(filter(is_loadable, runs), None):
        return f"{line} A plan could name {peer}, but that loads cuDNN: drop --driver-only."
    return line


def refusals_of(found: ModelJobs, run: Run) -> Iterator[str]:
    """What will not run this model, in words. `check_maths` has told of a lack of math."""
    model = found.resolved
    asked = set(all_jobs(model, run))
    yield from found.unjudged
    if found.why_no_plan:
        yield _no_plan(found)
    for local in (each for each in run.local_hosts if each.makes_plans and not found.why_no_plan):
        if why := why_left_to_peers(model, local, run):
            yield f"{model.id} gets no plan on {local.host.title}: {why}."
    for job in file_jobs(model, run):
        if no_device := skipped_devices(model, job.backend, run):
            yield f"{model.id}: {no_device}."
    for job, why in ((request.job, request.impossible) for request in found.requests):
        if is_peer(job.backend) and why and (job, why) not in asked:
            yield f"{job.backend} skips {model.id}: {why}."
        elif (
            job.backend == PLAN_BACKEND
            and why
            and (job, why) not in asked
            and not found.why_no_plan
        ):
            which = f" in {job.math}" * (job.math in EIGHT_BIT)
            yield f"{found.model.full_name} gets no plan{which}: {why}."
    plugged = {job.backend for job, _ in asked if is_plugged(job.backend)}
    for name in sorted(plugged - {request.job.backend for request in found.requests}):
        yield f"{name} takes no boundary of {model.id}."
