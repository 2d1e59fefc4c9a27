"""Checks and times a backend's candidates for each boundary, or a peer's variants."""

import time
from dataclasses import asdict, replace
from functools import partial
from math import inf

from tunebench.devices.sensors import Sensors
from tunebench.engines import engine_of, is_self_timed
from tunebench.engines.base import Commission, ReportedTiming, Runner, SelfTimedEngine
from tunebench.errors import ExecutionError
from tunebench.frontends.network import Workload
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.measure.bench import SearchLimit, UnboundCandidate
from tunebench.measure.bound import BoundPeer
from tunebench.measure.statistics import Summary
from tunebench.measure.supervisor import CandidateId, SupervisorLink
from tunebench.pipeline.jobs.attempt import run_job
from tunebench.pipeline.jobs.context import SEARCH, JobContext, in_job_context
from tunebench.pipeline.jobs.end_to_end import with_peer_calls, with_wall_clock
from tunebench.pipeline.jobs.preparation import JobSpec
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.asked_jobs import file_jobs, skipped_devices
from tunebench.plan.fingerprint import drop_tf32_overrides
from tunebench.store.rows import Job, Row, is_peer


def measure_peer(context: JobContext) -> None:
    job, peer, case = context.spec.job, context.ready.peer, context.case(context.oracle(None))
    assert peer
    subject = context.ready.subject
    given = case.inputs, case.output, subject.file, subject.module
    commission = Commission(context.graph, job.batch, job.math, context.device, *given)
    variants = peer.variants(commission)

    runners: dict[str | None, Runner] = {}

    def bind(name: str) -> BoundPeer:
        runner = runners[name] = variants[name]()
        if (runner.backend_active, runner.device_active) != (job.backend, context.device.kind):
            raise ExecutionError(
                f"it ran as {runner.provider or runner.backend_active} on {runner.device_active}, "
                f"and not as {job.backend} on {context.device.kind}"
            )
        return BoundPeer(context.device, runner)

    candidates = [
        UnboundCandidate(
            replace(context.whole_row(), candidate=name, rank=rank), partial(bind, name)
        )
        for rank, name in enumerate(variants)
    ]
    if not candidates:
        raise ExecutionError(f"The {job.backend} backend offers no variant. Give it one.")
    rows = [
        replace(row, provider=runners[row.candidate].provider) if row.candidate in runners else row
        for row in context.bench.measure(case, candidates, context.whole_rule)
    ]
    if context.graph.unchecked:
        rows = [replace(row, rel_error=None, worst_error=None) for row in rows]
    best, *others = sorted(rows, key=lambda row: row.median_ms or inf)
    if best.status == "ok":
        fastest = runners[best.candidate]
        if fastest.stepwise:
            stepwise = replace(fastest, launch=fastest.stepwise, replays_a_graph=False)
            best = with_wall_clock(
                best, partial(BoundPeer, context.device, stepwise), case, context
            )
        try:
            if not context.graph.depth:  # A plan has none to set beside them.
                best = with_peer_calls(best, fastest.calls_on(commission), case)
        except Exception as error:  # Whatever a peer raises here, its timing stands.
            best = replace(best, warning=f"it was not measured end to end: {error}")
        joules = context.joules_per_item(fastest.launch, best.median_ms)
        best = replace(best, joules_per_item=joules)
    context.deliver([best, *others])


def measure_kernels(context: JobContext) -> None:
    backend, start = context.spec.job.backend, time.perf_counter()
    context.backends.backend(backend)
    opening_ms = context.ready.loading_ms + 1e3 * (time.perf_counter() - start)
    groups = context.unfinished()
    for done, group in enumerate(groups):
        first, names = group[0], [boundary.name for boundary in group]
        # Half of a boundary's time goes to admitting candidates, and half to racing them.
        share_s = (context.deadline - time.monotonic()) / (len(groups) - done) / 2
        search_limit = SearchLimit(context.spec.run.settings.candidates, time.monotonic() + share_s)
        try:
            if offers := context.offers(backend, first):
                rows = context.race(group, offers, SEARCH[context.device.kind], search_limit)
            else:
                reason = f"the {backend} backend has no candidate for {type(first.op).__name__}"
                rows = [Row(first.name, backend, None, "unsupported", reason, names)]
        except ExecutionError as error:
            error.where = context.where(first.name)
            raise
        context.deliver([replace(row, backend_setup_ms=opening_ms) for row in rows])


def _reported(row: Row, timing: ReportedTiming, device: str) -> Row:
    row = replace(row, backend_active=row.backend, device_active=timing.device)
    row = replace(row, build=timing.build, device_name=timing.device_name)
    if timing.device != device:
        reason = f"{row.method} {timing.build} was asked for {device}, and ran on {timing.device}"
        return replace(row, status="failed", reason=reason)
    summary = Summary.of(timing.samples_ms)
    row = replace(row, samples_ms=timing.samples_ms, warning=summary.warning, stopped="count")
    return replace(row, **asdict(summary))


def measure_self_timed(spec: JobSpec, link: SupervisorLink) -> None:
    """This worker opens no device and no graph. It only waits for the engine's program."""
    run, job = spec.run, spec.job
    drop_tf32_overrides()
    engine, (file, _) = engine_of(job.backend)(run.settings), file_jobs(spec.model, run)[job]
    assert isinstance(engine, SelfTimedEngine)
    with link.awaiting_device() as card:
        sensors, rows = Sensors(card), []
    variants = engine.variants(file.path, Workload.from_label(spec.model.workload), card)
    for rank, (name, time_it) in enumerate(variants.items()):
        row = Row(WHOLE_MODEL, job.backend, name, rank=rank, method=engine.method)
        row = replace(row, same_file=spec.model.is_gguf and file.path == spec.model.source.path)
        suspect = CandidateId(WHOLE_MODEL, job.backend, name)
        if verdict := link.progress.banned.get(suspect):
            rows.append(replace(row, **verdict._asdict()))
            continue
        link.working_on(suspect)
        try:
            rows.append(_reported(row, time_it(), run.local_host(job.host).device))
        except ExecutionError as error:
            rows.append(replace(row, status="crashed", reason=str(error)))
        link.working_on(None)
    if reason := skipped_devices(spec.model, job.backend, run):
        rows.append(Row(WHOLE_MODEL, job.backend, status="skipped", reason=reason))
    run.guard.require_no_intruder(sensors)
    link.deliver(rows)


def main(folder: RunFolder, key: str) -> None:
    job = Job.from_key(key)
    work = partial(in_job_context, measure_peer if is_peer(job.backend) else measure_kernels)
    run_job(folder, job, measure_self_timed if is_self_timed(job.backend) else work)
