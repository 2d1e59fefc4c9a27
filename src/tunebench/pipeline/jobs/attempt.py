"""The steps that hold a device: measure, confirm and mix. Whatever happens, each leaves a shard."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from tunebench.engines import is_peer
from tunebench.errors import DoesNotFitError, HostBusyError, OutOfMemoryError, TunebenchError
from tunebench.files import write_json
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.ir.precision import parse_math
from tunebench.measure.supervisor import SupervisorLink
from tunebench.output import say
from tunebench.pipeline.jobs.confirming import confirm
from tunebench.pipeline.jobs.context import in_job_context
from tunebench.pipeline.jobs.device_slot import DeviceSlot
from tunebench.pipeline.jobs.llama_benching import run_llama_bench
from tunebench.pipeline.jobs.measuring import measure, measure_peer
from tunebench.pipeline.jobs.mixing import mix
from tunebench.pipeline.jobs.preparation import Task
from tunebench.pipeline.run import Receipt, Run, RunFolder
from tunebench.pipeline.scheduling.due import full_fingerprint, pure_plans, why_due
from tunebench.pipeline.scheduling.model_jobs import ModelJobs, read_model_jobs
from tunebench.pipeline.scheduling.recording import add_shard
from tunebench.store.records import Request
from tunebench.store.rows import LLAMA_CPP, MIXED_BACKEND, PLAN_BACKEND, Job, Outcome, Row, Status
from tunebench.tuning.confirmation import Shortlist, entry_of

Work = Callable[[Task, SupervisorLink], None]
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


@dataclass
class Attempt:
    run: Run
    model_jobs: ModelJobs
    request: Request
    too_large: bool = False

    @cached_property
    def _slot(self) -> DeviceSlot:
        job, found = self.request.job, self.model_jobs
        return DeviceSlot(
            self.run, job.host, str(job), found.distinct_boundaries, found.footprints[job.key]
        )

    def _rows(self, work: Work) -> tuple[Outcome, list[Row]]:
        job = self.request.job
        budget = self.run.budget_for(job.host, job.model)
        run = replace(self.run, settings=replace(self.run.settings, budget=budget))
        whole = Row(WHOLE_MODEL, job.backend)
        task = Task(run, job, self.model_jobs.resolved, run.job_seconds)
        timeout = run.settings.timeout * (PEER_PATIENCE if is_peer(job.backend) else 1)
        try:
            rows = self._slot.take(partial(work, task), timeout)
        except TunebenchError as error:
            print(error, file=sys.stderr)  # To the job's log.
            self.too_large = isinstance(error, DoesNotFitError)
            outcome, status = FAILURES.get(type(error), ("failed", "failed"))
            return outcome, [replace(whole, status=status, reason=str(error))]
        decisive = [
            row for row in rows if job.backend != PLAN_BACKEND or row.boundary == WHOLE_MODEL
        ]
        if any(row.status == "ok" for row in decisive):
            return "ok", rows
        tried = [row for row in decisive if row.status != "unsupported"] or decisive
        reason = (
            f"no candidate passed; at {tried[0].boundary}, {tried[0].candidate}: {tried[0].reason}"
        )
        return "failed", [replace(whole, status="failed", reason=reason), *rows]

    def make(self, work: Work, killed_before: Path) -> Receipt:
        run, job = self.run, self.request.job
        fingerprint = full_fingerprint(self.request, run)
        outcome, rows = self._rows(work)
        if run.on_a_cluster and any("SIGKILL" in (row.reason or "") for row in rows):
            _ask_for_more_memory(job, killed_before)
        add_shard(run, self.model_jobs, job, fingerprint, outcome, rows)
        if outcome != "ok":
            return Receipt(
                outcome, rows[0].reason, excused=self.too_large and run.settings.fit_host
            )
        timed = sum(row.status == "ok" for row in rows)
        rejected = sum(row.status not in ("ok", "unsupported", "skipped") for row in rows)
        counts = f"{timed} timed" + f", {rejected} rejected" * bool(rejected)
        return Receipt("ok", f"{counts} in {self._slot.held_s:.1f} s")


def _step(folder: RunFolder, job: Job, work: Work) -> None:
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
        receipt = Attempt(folder.run, found, request).make(work, folder.output("killed", job.key))
    write_json(folder.receipt(job), receipt)
    failure = f"{receipt.outcome}. " * (receipt.outcome in ("skipped", "failed"))
    say(f"[{len(folder.receipts())}/{folder.run.due_jobs}] {job}: {failure}{receipt.reason}")


def measure_step(
    folder: RunFolder, host: str, model: str, backend: str, batch: str, math: str
) -> None:
    work = partial(in_job_context, measure_peer if is_peer(backend) else measure)
    job = Job.of(host, model, backend, int(batch), math)
    _step(folder, job, run_llama_bench if backend == LLAMA_CPP else work)


def confirm_step(folder: RunFolder, host: str, model: str, batch: str, math: str) -> None:
    job = Job(host, model, PLAN_BACKEND, int(batch), parse_math(math))
    shortlists = folder.read(folder.output("select", host), dict[str, Shortlist])
    shortlist = shortlists.get(job.key, Shortlist({}, {}, {}))
    _step(folder, job, partial(in_job_context, partial(confirm, shortlist)))


def mix_step(folder: RunFolder, host: str, model: str, batch: str) -> None:
    job = Job(host, model, MIXED_BACKEND, int(batch), "tf32")
    pure = [entry_of(shard) for shard in pure_plans(job, folder.run)]
    _step(folder, job, partial(in_job_context, partial(mix, pure)))
