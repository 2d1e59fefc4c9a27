"""Tells the user what a run cannot do, before it begins."""

from collections.abc import Iterator
from pathlib import Path

from tunebench.backends import is_plugged
from tunebench.engines import PEERS, is_peer, peer_class
from tunebench.errors import MathUnsupportedError
from tunebench.output import say
from tunebench.pipeline.run import Run
from tunebench.pipeline.scheduling.gguf_jobs import skipped_devices
from tunebench.pipeline.scheduling.model_jobs import ModelJobs, all_jobs


def check_maths(run: Run) -> None:
    pairs = [pair for model in run.settings.models for pair in all_jobs(model, run)]
    reasons: dict[str, str] = {}
    for job, why in sorted(pairs, key=lambda pair: is_peer(pair[0].backend)):
        if why and f"{job.math} on {job.host}" not in reasons:
            whose = f" for {job.backend}" * is_peer(job.backend)
            reasons[f"{job.math}{whose} on {job.host}"] = why
    skipped = [f"{what}: {why}" for what, why in reasons.items()]
    if pairs and all(why for _, why in pairs) and not any(m.gguf for m in run.settings.models):
        raise MathUnsupportedError(
            f"Nothing can run. There is no {'; no '.join(skipped)}. Ask for fp32 instead."
        )
    for reason in skipped:
        say(f"Skipping {reason}.")


def _no_plan(found: ModelJobs) -> str:
    line = f"{found.model.id} gets no plan: {found.why_no_plan}."
    suffix = Path(found.resolved.source).suffix.lower()
    absent = PEERS.keys() - {request.job.backend for request in found.requests}
    able = " or ".join(name for name in sorted(absent) if suffix in peer_class(name).reads)
    if able and all(request.impossible for request in found.requests):
        return f"{line} The backend {able} runs it whole: install that, and ask for it."
    return line


def refusals_of(found: ModelJobs, run: Run) -> Iterator[str]:
    """What will not run this model, in words. `check_maths` has told of a lack of math."""
    model = run.settings.model(found.model.full_name)
    asked = set(all_jobs(model, run))
    if found.why_no_plan and not (model.gguf_only and found.requests):
        yield _no_plan(found)
    if no_device := skipped_devices(model, run) if model.gguf else None:
        yield f"{model.id}: {no_device}."
    for job, why in ((request.job, request.impossible) for request in found.requests):
        if is_peer(job.backend) and why not in (None, no_device) and (job, why) not in asked:
            yield f"{job.backend} skips {model.id}: {why}."
    plugged = {job.backend for job, _ in asked if is_plugged(job.backend)}
    for name in sorted(plugged - {request.job.backend for request in found.requests}):
        yield f"{name} takes no boundary of {model.id}."
