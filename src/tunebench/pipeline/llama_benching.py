"""What the worker of a llama-cpp job does. It opens no device itself, and only waits."""

from dataclasses import asdict, replace

from tunebench.errors import ExecutionError
from tunebench.graph.graph import WHOLE_MODEL
from tunebench.host.fingerprint import drop_tf32_overrides
from tunebench.host.sensors import Sensors
from tunebench.ledger.rows import LLAMA_CPP, Row
from tunebench.measure.statistics import Summary
from tunebench.measure.supervisor import Link, Suspect
from tunebench.models.network import Workload
from tunebench.peers.llama_cpp import USUAL_REPETITIONS, VARIANTS, Result, find_llama_bench
from tunebench.pipeline.gguf_jobs import files_by_job, skipped_devices
from tunebench.pipeline.preparation import Task
from tunebench.pipeline.quiet import guard_of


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


def run_llama_bench(task: Task, link: Link) -> None:
    run, model, station = task.run, task.model, task.run.station(task.job.host)
    drop_tf32_overrides()
    program = find_llama_bench(run.settings.llama_bench)
    file = files_by_job(model, station)[task.job].path
    workload = Workload.from_label(model.workload)
    repetitions = "-r", str(run.settings.repetitions or USUAL_REPETITIONS)
    with link.awaiting_turn() as card:
        sensors = Sensors(card)
    rows = []
    for rank, (name, flags) in enumerate(VARIANTS.items()):
        row = Row(WHOLE_MODEL, LLAMA_CPP, name, rank=rank)
        suspect = Suspect(WHOLE_MODEL, LLAMA_CPP, name)
        if verdict := link.progress.banned.get(suspect):
            rows.append(replace(row, **verdict._asdict()))
            continue
        link.working_on(suspect)
        try:
            result = program.run(file, workload, card, run.settings.threads, (*flags, *repetitions))
            rows.append(_timed(row, result, station.device))
        except ExecutionError as error:
            rows.append(replace(row, status="crashed", reason=str(error)))
        link.working_on(None)
    if reason := skipped_devices(model, run):
        rows.append(Row(WHOLE_MODEL, LLAMA_CPP, status="skipped", reason=reason))
    guard_of(run).require_no_intruder(sensors)
    link.deliver(rows)
