"""What a run was asked for, and has no plan for when it ends."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunebench.engines.base import Plans
from tunebench.errors import IncompleteError
from tunebench.pipeline.run import LocalHost, Receipt, Run, RunFolder
from tunebench.pipeline.scheduling.eight_bit import BORROWS_STEPS
from tunebench.pipeline.scheduling.footprints import TOO_LARGE
from tunebench.pipeline.scheduling.model_jobs import ModelJobs
from tunebench.plan.fingerprint import changes
from tunebench.store.records import Request
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job, is_peer

MOST_NAMED = 10
SAME_MODEL = "model", "weights", "gguf"
"""Fingerprint fields. If only others differ, an earlier plan is stale, and still a plan."""


@dataclass(frozen=True)
class Gap:
    """Something that was asked for and has no plan."""

    what: str
    reason: str
    lacking_math: str | None = None
    """The host lacks this math. That is no gap if another host of the run has it."""


def foreseen_gaps(run: Run, found: ModelJobs) -> Iterator[Gap]:
    """The gaps that no job could fill. `auto` asks only for the maths that a host can run."""
    model = found.resolved.settings
    plans = [request for request in found.requests if request.job.backend == PLAN_BACKEND]
    if found.why_no_plan:
        # None is asked of peers, nor of a GGUF file that only a peer runs.
        if (plans or not found.requests) and not found.stand_in:
            yield Gap(model.id, found.why_no_plan)
        return
    named = model.math or run.settings.math != "auto"
    planned = {request.job.host for request in plans if not request.impossible}
    for job, why in ((request.job, request.impossible) for request in plans):
        if not why or why == BORROWS_STEPS or not (named or job.host not in planned):
            continue
        if job.math in Plans.missing_math(run.local_host(job.host).target):
            yield Gap(f"{model.id} in {job.math} on {job.host}", why, job.math)
        elif not (run.settings.fit_host and why.startswith(TOO_LARGE)):
            yield Gap(f"{found.model.full_name} in {job.math} on {job.host}", why)


def _is_met(run: Run, request: Request) -> bool:
    history, job = run.store.history(request.job), request.job
    if history.good is None or changes(history.fingerprint, request.fingerprint, SAME_MODEL):
        return False
    return run.store.latest_structure(job.host, job.model) == request.fingerprint["model"]


def gaps_left(folder: RunFolder, found: ModelJobs) -> Iterator[Gap]:
    """Where only peers were asked for, any peer's measurement stands in for the plan."""
    run, cases = folder.run, defaultdict[tuple[str, int, str], list[Request]](list)
    yield from foreseen_gaps(run, found)
    planned = any(request.job.backend == PLAN_BACKEND for request in found.requests)
    planner = found.stand_in or PLAN_BACKEND
    for request in found.requests:
        if not request.impossible and request.job.backend != MIXED_BACKEND:
            cases[request.job.host, request.job.batch, request.job.precision].append(request)
    for (host, batch, math), requests in cases.items():
        decisive = [each for each in requests if each.job.backend == planner or not planned]
        if not decisive or any(_is_met(run, each) for each in decisive):
            continue
        failures = _failures(
            folder, [each.job for each in requests], planned and planner == PLAN_BACKEND
        )
        if not (failures and failures[0].excused):
            reason = next((each.reason for each in failures if each.reason), "it was not measured")
            yield Gap(f"{found.model.full_name} at batch {batch} in {math} on {host}", reason)


def _failures(folder: RunFolder, jobs: Sequence[Job], planned: bool) -> list[Receipt]:
    """The likeliest cause first: a failure, and else the earliest job that was skipped."""
    paths = (folder.receipt(job) for job in jobs if not (planned and is_peer(job.backend)))
    receipts = [folder.read(path, Receipt) for path in paths if path.exists()]
    return [each for kind in ("failed", "skipped") for each in receipts if each.outcome == kind]


def unfilled(gaps: Sequence[Gap], local_hosts: Sequence[LocalHost]) -> list[Gap]:
    """Leaves out a lacking math that another of these hosts has."""
    lacking = [Plans.missing_math(each.target) for each in local_hosts if each.makes_plans]
    return [
        gap
        for gap in dict.fromkeys(gaps)
        if gap.lacking_math is None or all(gap.lacking_math in maths for maths in lacking)
    ]


def require_no_gaps(gaps: Sequence[Gap], local_hosts: Sequence[LocalHost]) -> None:
    if lines := [f"  {gap.what}: {gap.reason}" for gap in unfilled(gaps, local_hosts)]:
        more = [f"  and {len(lines) - MOST_NAMED} more"] * (len(lines) > MOST_NAMED)
        advice = "The rest is done. Mend the cause and run again, or leave these out of the run."
        raise IncompleteError(
            "\n".join(["There is no plan for:", *lines[:MOST_NAMED], *more, advice])
        )
