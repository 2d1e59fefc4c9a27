"""Labels a job's rows, and adds them to the results."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from tunebench.ir.graph import WHOLE_MODEL
from tunebench.ir.precision import EIGHT_BIT
from tunebench.names import id_of
from tunebench.pipeline.run import Run
from tunebench.pipeline.scheduling.model_jobs import ModelJobs
from tunebench.plan.fingerprint import Fingerprint
from tunebench.store.records import Request, read_requests, requests_of, write_requests
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Header, Job, Outcome, Row, is_peer
from tunebench.store.shard import Shard
from tunebench.store.sizes import current_names, has_sizes, write_sizes


def _format(job: Job, fingerprint: Fingerprint) -> int:
    """The oldest that can hold the job's rows."""
    maths = fingerprint.get("measurements") or "" if job.backend == MIXED_BACKEND else job.math
    return 3 if set(maths.split()) & {*EIGHT_BIT} else 2 if job.backend == MIXED_BACKEND else 1


def add_shard(
    run: Run,
    found: ModelJobs,
    job: Job,
    fingerprint: Fingerprint,
    outcome: Outcome,
    rows: list[Row],
) -> None:
    model = found.model
    header = Header(
        run_id=run.id,
        host=job.host,
        model=model.id,
        job_backend=job.backend,
        batch=job.batch,
        math=job.precision,
        device=run.local_host(job.host).device,
        outcome=outcome,
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        fingerprint=json.dumps(fingerprint),
        source=model.source,
        seeded=model.seeded,
        architecture=model.architecture,
        workload=model.workload,
        cache=fingerprint.get("cache") or run.settings.cache,
        threads=run.settings.threads,
        format_version=_format(job, fingerprint),
        why_no_plan=found.why_no_plan,
        model_name=found.resolved.settings.name,
        path_hashes=list(model.path_hashes),
        host_json=msgspec.json.encode(run.local_host(job.host).host).decode(),
        named_by_size=model.named_by_size or None,
        task=found.resolved.settings.task,
        named_architecture=found.resolved.settings.architecture,
    )
    run.store.add(Shard(header, rows))


def _unrecorded_refusals(run: Run, found: ModelJobs) -> list[Request]:
    """The jobs that cannot run, as far as the results do not say so yet."""
    refusals = [request for request in found.requests if request.impossible]
    known = {
        (request.job, request.impossible)
        for host in {request.job.host for request in refusals}
        for request in read_requests(run.store, host)
    }
    return [request for request in refusals if (request.job, request.impossible) not in known]


def _sizes_to_record(run: Run, found: ModelJobs) -> dict[str, set[str]]:
    """The full names of the model's sizes, on each host whose record says otherwise.

    A run of peers alone takes no size from a plan.
    """
    model_id, sizes = found.model.id, {}
    asked = {each.full_name for each in run.models if each.id == model_id and not each.tokens}
    for host in {request.job.host for request in found.requests if asked}:
        kept = (
            set() if run.local_host(host).makes_plans else current_names(run.store, host, model_id)
        )
        if not has_sizes(run.store, host, model_id, asked | kept):
            sizes[host] = asked | kept
    return sizes


def is_recorded(run: Run, found: ModelJobs) -> bool:
    """Whether the results have an intact list of the model's jobs, with those that cannot run."""
    hosts = {request.job.host for request in found.requests}
    intact = all(requests_of(run.store, host, found.model.full_name) for host in hosts)
    return intact and not (_unrecorded_refusals(run, found) or _sizes_to_record(run, found))


def record_requests(run: Run, found: ModelJobs) -> None:
    """A job that a peer declines gets its skipped row at once, and is never due.

    So does a plan that was made before and cannot be now, so that it does not pass for current.
    """
    for request in _unrecorded_refusals(run, found):
        job, why, history = request.job, request.impossible, run.store.history(request.job)
        lost = job.backend == PLAN_BACKEND and history.good
        if (is_peer(job.backend) or lost) and history.failure_reason != f"skipped: {why}":
            row = Row(
                WHOLE_MODEL, job.backend, status="unsupported" if lost else "skipped", reason=why
            )
            add_shard(run, found, job, request.fingerprint, "skipped", [row])
    for host in {request.job.host for request in found.requests}:
        own = [request for request in found.requests if request.job.host == host]
        write_requests(run.store, host, found.model.full_name, own)
    for host, names in _sizes_to_record(run, found).items():
        write_sizes(run.store, host, found.model.id, names)


def absence_shards(run: Run, model_id: str) -> list[Shard]:
    """Skipped rows for a model whose files are gone, so that its times do not pass for current."""
    now, shards = datetime.now(UTC).isoformat(timespec="seconds"), []
    for job in (job for local in run.local_hosts for job in run.store.jobs(local.host.name)):
        if id_of(job.model) == model_id and (job.backend == PLAN_BACKEND or is_peer(job.backend)):
            history = run.store.history(job)
            if history.good and not history.failure:
                row = Row(WHOLE_MODEL, job.backend, status="skipped", reason="its files are absent")
                header = history.good.header
                shards.append(
                    Shard(replace(header, run_id=run.id, outcome="skipped", measured_at=now), [row])
                )
    return shards
