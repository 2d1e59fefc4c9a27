"""The steps that hold a device: measure and confirm. Whatever happens, each leaves a shard."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from tunebench.devices.cards import Card
from tunebench.errors import DoesNotFitError, HostBusyError, OutOfMemoryError, TunebenchError
from tunebench.files import write_json
from tunebench.graph.graph import WHOLE_MODEL
from tunebench.graph.precision import parse_math
from tunebench.host.guards import check_fit, memory_limits
from tunebench.host.lease import lease
from tunebench.host.sensors import Sensors
from tunebench.ledger.records import Request
from tunebench.ledger.rows import PLAN_BACKEND, Header, Job, Outcome, Row, Status
from tunebench.ledger.shard import Shard
from tunebench.measure.supervisor import supervise
from tunebench.pipeline.confirming import confirm
from tunebench.pipeline.measuring import measure
from tunebench.pipeline.progress import progress_bar
from tunebench.pipeline.quiet import guard_of
from tunebench.pipeline.run import Receipt, Run, RunFolder, say
from tunebench.pipeline.survey import Survey, full_fingerprint, read_survey, why_due
from tunebench.pipeline.workshop import Task, Workshop, in_workshop
from tunebench.tuning.confirmation import Shortlist

Work = Callable[[Workshop], None]
SETBACKS: dict[type[Exception], tuple[Outcome, Status]] = {
    HostBusyError: ("skipped", "skipped"),
    DoesNotFitError: ("skipped", "skipped"),
    OutOfMemoryError: ("failed", "out_of_memory"),
}


@dataclass(frozen=True)
class Attempt:
    run: Run
    survey: Survey
    request: Request

    def _guard(self, card: Card | None) -> None:
        sensors, guard = Sensors(card), guard_of(self.run)
        guard.wait(partial(guard.disturbance, sensors), say)
        if self.run.settings.fit_host:
            footprint = self.survey.footprints[self.request.job.key]
            check_fit(footprint.ram_bytes, memory_limits())
            if card:
                check_fit(
                    footprint.gpu_bytes,
                    {"the GPU": card.memory_bytes, "free GPU memory": sensors.free_bytes()},
                )

    def _rows(self, work: Work) -> tuple[Outcome, list[Row]]:
        job = self.request.job
        whole = Row(WHOLE_MODEL, job.backend)
        try:
            waiting = partial(say, f"{job} is waiting for another job to leave the device.")
            with lease(self.run.station(job.host).cards, waiting) as card:
                self._guard(card)
                with progress_bar(str(job), self.survey.distinct_boundaries) as advance:
                    task = partial(in_workshop, work, Task(self.run, job, card, self.survey.local))
                    rows = supervise(task, self.run.settings.timeout, lambda _: advance())
        except TunebenchError as error:
            print(error, file=sys.stderr)  # To the job's log.
            outcome, status = SETBACKS.get(type(error), ("failed", "failed"))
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

    def make(self, work: Work) -> Receipt:
        run, job, model, start = self.run, self.request.job, self.survey.model, time.monotonic()
        fingerprint = full_fingerprint(self.request, run)
        outcome, rows = self._rows(work)
        header = Header(
            run_id=run.id,
            host=job.host,
            model=job.model,
            job_backend=job.backend,
            batch=job.batch,
            math=job.math,
            device="cuda" if run.station(job.host).cards else "cpu",
            outcome=outcome,
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
            fingerprint=json.dumps(fingerprint),
            source=model.source,
            seeded=model.seeded,
            architecture=model.architecture,
            workload=model.workload,
            cache=run.settings.cache,
            threads=run.settings.threads,
        )
        run.store.add(Shard(header, rows))
        if outcome != "ok":
            return Receipt(outcome, rows[0].reason)
        timed = sum(row.status == "ok" for row in rows)
        rejected = sum(row.status not in ("ok", "unsupported") for row in rows)
        counts = f"{timed} timed" + f", {rejected} rejected" * bool(rejected)
        return Receipt("ok", f"{counts} in {time.monotonic() - start:.1f} s")


def _step(folder: RunFolder, job: Job, work: Work) -> None:
    found = read_survey(folder, job.model)
    request = found.request(job) if found else None
    if found is None or request is None:
        receipt = Receipt("current", "its weights are absent")
    elif why_due(request, folder.run) is None:
        receipt = Receipt("current", "up to date")
    elif job.backend == PLAN_BACKEND and not full_fingerprint(request, folder.run)["measurements"]:
        receipt = Receipt("skipped", "there is no measurement to confirm")
    else:
        receipt = Attempt(folder.run, found, request).make(work)
    write_json(folder.receipt(job), receipt)
    setback = f"{receipt.outcome}. " * (receipt.outcome in ("skipped", "failed"))
    say(f"[{len(folder.receipts())}/{folder.run.due_jobs}] {job}: {setback}{receipt.reason}")


def measure_step(
    folder: RunFolder, host: str, model: str, backend: str, batch: str, math: str
) -> None:
    _step(folder, Job(host, model, backend, int(batch), parse_math(math)), measure)


def confirm_step(folder: RunFolder, host: str, model: str, batch: str, math: str) -> None:
    job = Job(host, model, PLAN_BACKEND, int(batch), parse_math(math))
    shortlists = folder.read(folder.output("select", host), dict[str, Shortlist])
    _step(folder, job, partial(confirm, shortlists.get(job.key, Shortlist({}, {}, {}))))
