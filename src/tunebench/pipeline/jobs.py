"""The steps that hold a device: measure and confirm. Whatever happens, each leaves a shard."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial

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
from tunebench.peers import PEERS
from tunebench.pipeline.confirming import confirm
from tunebench.pipeline.measuring import measure, measure_peer
from tunebench.pipeline.preparation import Task
from tunebench.pipeline.progress import progress_bar
from tunebench.pipeline.quiet import guard_of
from tunebench.pipeline.run import Receipt, Run, RunFolder, say
from tunebench.pipeline.survey import Footprint, Survey, full_fingerprint, read_survey, why_due
from tunebench.pipeline.workshop import Workshop, in_workshop
from tunebench.tuning.confirmation import Shortlist

Work = Callable[[Workshop], None]
SETBACKS: dict[type[Exception], tuple[Outcome, Status]] = {
    HostBusyError: ("skipped", "skipped"),
    DoesNotFitError: ("skipped", "skipped"),
    OutOfMemoryError: ("failed", "out_of_memory"),
}
PEER_PATIENCE = 10
"""A peer may compile for this many timeouts."""


@dataclass(frozen=True)
class Turn:
    card: Card | None
    advance: Callable[[], None]


@dataclass
class Attempt:
    run: Run
    survey: Survey
    request: Request
    held_s: float = 0

    @property
    def _footprint(self) -> Footprint:
        return self.survey.footprints[self.request.job.key]

    @contextmanager
    def _turn(self) -> Iterator[Turn]:
        """The job's time alone on a quiet device."""
        job, guard = self.request.job, guard_of(self.run)
        cards = self.run.station(job.host).cards
        waiting = partial(say, f"{job} is waiting for another job to leave the device.")
        with lease(cards, waiting) as card:
            sensors, began = Sensors(card), time.monotonic()
            guard.wait(partial(guard.disturbance, sensors), say)
            if card and self.run.settings.fit_host:
                limits = {"the GPU": card.memory_bytes, "free GPU memory": sensors.free_bytes()}
                check_fit(self._footprint.gpu_bytes, limits)
            with progress_bar(str(job), self.survey.distinct_boundaries) as advance:
                yield Turn(card, advance)
            self.held_s = time.monotonic() - began

    def _supervise(self, work: Work) -> list[Row]:
        run, job = self.run, self.request.job
        if run.settings.fit_host:
            check_fit(self._footprint.ram_bytes, memory_limits())
        task = Task(run, job, self.survey.local, run.job_seconds)
        timeout = run.settings.timeout * (PEER_PATIENCE if job.backend in PEERS else 1)
        with ExitStack() as held:
            turn = cache(lambda: held.enter_context(self._turn()))
            if not run.station(job.host).cards:
                turn()  # Even getting ready would disturb another job on the CPU.
            return supervise(
                partial(in_workshop, work, task),
                lambda: turn().card,
                timeout,
                lambda _: turn().advance(),
            )

    def _rows(self, work: Work) -> tuple[Outcome, list[Row]]:
        job = self.request.job
        whole = Row(WHOLE_MODEL, job.backend)
        try:
            rows = self._supervise(work)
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
        run, job, model = self.run, self.request.job, self.survey.model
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
        return Receipt("ok", f"{counts} in {self.held_s:.1f} s")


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
    job = Job(host, model, backend, int(batch), parse_math(math))
    _step(folder, job, measure_peer if backend in PEERS else measure)


def confirm_step(folder: RunFolder, host: str, model: str, batch: str, math: str) -> None:
    job = Job(host, model, PLAN_BACKEND, int(batch), parse_math(math))
    shortlists = folder.read(folder.output("select", host), dict[str, Shortlist])
    _step(folder, job, partial(confirm, shortlists.get(job.key, Shortlist({}, {}, {}))))
