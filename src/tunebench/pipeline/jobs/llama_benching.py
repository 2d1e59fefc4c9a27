"""What the worker of a llama-cpp job does. It opens no device itself, and only waits."""

from dataclasses import asdict, replace

from tunebench.devices.sensors import Sensors
from tunebench.engines.llama_cpp import USUAL_REPETITIONS, VARIANTS, Result, find_llama_bench
from tunebench.errors import ExecutionError
from tunebench.frontends.network import Workload
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.measure.statistics import Summary
from tunebench.measure.supervisor import CandidateId, SupervisorLink
from tunebench.pipeline.jobs.preparation import Task
from tunebench.pipeline.jobs.quiet import guard_of
from tunebench.pipeline.scheduling.gguf_jobs import files_by_job, skipped_devices
from tunebench.plan.fingerprint import drop_tf32_overrides
from tunebench.store.rows import LLAMA_CPP, Row


def _timed(row: Row, result: Result, device: str) -> Row:
    row = replace(
        row,
        backend_active=LLAMA_CPP,
        device_active=result.device,
        build=result.build,
        device_name=result.device_name,
    )
    if result.device != device:
        reason = f"llama-bench {result.build} was asked for {device}, and ran on {result.device}"
        return replace(row, status="failed", reason=reason)
    samples = [ns / 1e6 for ns in result.samples_ns]
    summary = Summary.of(samples)
    return replace(
        row,
        **asdict(summary),
        samples_ms=samples,
        warning=summary.warning,
        stopped="count",
        method="llama-bench",
    )


def run_llama_bench(task: Task, link: SupervisorLink) -> None:
    run, model, local = task.run, task.model, task.run.local_host(task.job.host)
    drop_tf32_overrides()
    program = find_llama_bench(run.settings.llama_bench)
    file = files_by_job(model, local)[task.job].path
    workload = Workload.from_label(model.workload)
    repetitions = "-r", str(run.settings.repetitions or USUAL_REPETITIONS)
    with link.awaiting_device() as card:
        sensors = Sensors(card)
    rows = []
    for rank, (name, flags) in enumerate(VARIANTS.items()):
        row = Row(WHOLE_MODEL, LLAMA_CPP, name, rank=rank)
        suspect = CandidateId(WHOLE_MODEL, LLAMA_CPP, name)
        if verdict := link.progress.banned.get(suspect):
            rows.append(replace(row, **verdict._asdict()))
            continue
        link.working_on(suspect)
        try:
            result = program.run(file, workload, card, run.settings.threads, (*flags, *repetitions))
            rows.append(_timed(row, result, local.device))
        except ExecutionError as error:
            rows.append(replace(row, status="crashed", reason=str(error)))
        link.working_on(None)
    if reason := skipped_devices(model, run):
        rows.append(Row(WHOLE_MODEL, LLAMA_CPP, status="skipped", reason=reason))
    guard_of(run).require_no_intruder(sensors)
    link.deliver(rows)
