"""Runs a job that is due in a worker process. Whatever happens, it leaves a shard."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tunebench.errors import DoesNotFitError, HostBusyError, OutOfMemoryError, TunebenchError
from tunebench.files import write_json
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.measure.supervisor import SupervisorLink
from tunebench.output import say
from tunebench.pipeline.jobs.device_slot import DeviceSlot
from tunebench.pipeline.jobs.preparation import JobSpec
from tunebench.pipeline.jobs.progress import time_left
from tunebench.pipeline.run import Receipt, RunFolder
from tunebench.pipeline.scheduling.due import full_fingerprint, why_due
from tunebench.pipeline.scheduling.model_jobs import ModelJobs, read_model_jobs
from tunebench.pipeline.scheduling.recording import add_shard
from tunebench.pipeline.scheduling.schedule import Schedule
from tunebench.store.records import Request
from tunebench.store.rows import PLAN_BACKEND, Job, Outcome, Row, Status, is_peer

Work = Callable[[JobSpec, SupervisorLink], None]
FAILURES: dict[type[Exception], tuple[Outcome, Status]] = {
    HostBusyError: ("skipped", "skipped"),
    DoesNotFitError: ("skipped", "skipped"),
    OutOfMemoryError: ("failed", "out_of_memory"),
}
PEER_PATIENCE = 10
"""A peer may compile for this many timeouts."""


def _ask_for_more_memory(job: Job, marker: Path) -> None:
    """A kill on a cluster is most likely the memory limit, so it gets one more attempt."""
    if not marker.exists():
        write_json(marker, None)
        raise DoesNotFitError(f"A worker of {job} was killed. Run again, or raise max_memory_mb.")


def _judged(job: Job, rows: list[Row]) -> tuple[Outcome, list[Row]]:
    """A job fails if no candidate passed, and a confirmation if no whole plan did."""
    decisive = [row for row in rows if job.backend != PLAN_BACKEND or row.boundary == WHOLE_MODEL]
    if any(row.status == "ok" for row in decisive):
        return "ok", rows
    first = next((row for row in decisive if row.status != "unsupported"), decisive[0])
    reason = f"no candidate passed; at {first.boundary}, {first.candidate}: {first.reason}"
    return "failed", [Row(WHOLE_MODEL, job.backend, status="failed", reason=reason), *rows]


def _attempt(folder: RunFolder, found: ModelJobs, request: Request, work: Work) -> Receipt:
    run, job, excused, began = folder.run, request.job, False, time.time()
    fingerprint = full_fingerprint(request, run)
    settings = replace(run.settings, budget=run.budget_for(job.host, job.model))
    spec = JobSpec(replace(run, settings=settings), job, found.resolved)
    slot = DeviceSlot(run, job.host, str(job), found.distinct_boundaries, found.footprints[job.key])
    timeout = settings.timeout * (PEER_PATIENCE if is_peer(job.backend) else 1)
    try:
        outcome, rows = _judged(job, slot.take(partial(work, spec), timeout))
    except TunebenchError as error:
        print(error, file=sys.stderr)  # To the job's log.
        excused = isinstance(error, DoesNotFitError) and settings.fit_host
        outcome, status = FAILURES.get(type(error), ("failed", "failed"))
        rows = [Row(WHOLE_MODEL, job.backend, status=status, reason=str(error))]
    if run.on_a_cluster and any("SIGKILL" in (row.reason or "") for row in rows):
        _ask_for_more_memory(job, folder.output("killed", job.key))
    add_shard(run, found, job, fingerprint, outcome, rows)
    if outcome != "ok":
        return Receipt(outcome, rows[0].reason, excused)
    timed = sum(row.status == "ok" for row in rows)
    rejected = sum(row.status not in ("ok", "unsupported", "skipped") for row in rows)
    counts = f"{timed} timed" + f", {rejected} rejected" * bool(rejected)
    return Receipt("ok", f"{counts} in {slot.held_s:.1f} s", held_s=slot.held_s, began=began)


def _time_left(folder: RunFolder) -> str:
    due = folder.read(folder.root / "schedule.json", Schedule).due
    ended = {
        job: folder.read(path, Receipt) for job in due if (path := folder.receipt(job)).exists()
    }
    timed = {job: receipt for job, receipt in ended.items() if receipt.held_s}
    elapsed_s = time.time() - min((receipt.began for receipt in timed.values()), default=0)
    held_s = {job: receipt.held_s for job, receipt in timed.items()}
    return time_left(held_s, due.keys() - ended.keys(), elapsed_s)


def run_job(folder: RunFolder, job: Job, work: Work) -> None:
    found = read_model_jobs(folder, job.model)
    request = found.request(job) if found else None
    if found is None:
        receipt = Receipt("current", "its weights are absent")
    elif request is None or request.impossible:  # Which showed only once it was downloaded.
        receipt = Receipt("current", request.impossible if request else "it is not for this model")
    elif why_due(request, folder.run) is None:
        receipt = Receipt("current", "up to date")
    elif full_fingerprint(request, folder.run).get("measurements") == "":
        receipt = Receipt("skipped", "there is no measurement to confirm")
    else:
        receipt = _attempt(folder, found, request, work)
    write_json(folder.receipt(job), receipt)
    failure = f"{receipt.outcome}. " * (receipt.outcome in ("skipped", "failed"))
    count, left = f"{len(folder.receipts())}/{folder.run.due_jobs}", _time_left(folder)
    say(f"[{count}] {job}: {failure}{receipt.reason}" + f" ({left})" * bool(left))
