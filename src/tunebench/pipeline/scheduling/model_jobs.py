"""Works out a model's jobs, and the fingerprint that each should have."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import msgspec

from tunebench.backends import backend_class, is_plugged
from tunebench.config.settings import ModelSettings, Settings
from tunebench.devices.tiers import missing_math
from tunebench.engines import is_peer, peer_class
from tunebench.engines.base import Subject
from tunebench.errors import ConfigError, SourceError, SourceMissingError
from tunebench.files import digest, expand_user
from tunebench.frontends.network import Network, Workload
from tunebench.frontends.sources import is_path, public_name
from tunebench.ir.graph import Graph
from tunebench.ir.precision import PRECISIONS, Math
from tunebench.pipeline.run import LocalHost, Run, RunFolder
from tunebench.pipeline.scheduling.configured import open_graph
from tunebench.pipeline.scheduling.due import PURE_MATHS, pure_plans
from tunebench.pipeline.scheduling.footprints import Footprint, footprint_of
from tunebench.pipeline.scheduling.gguf_jobs import (
    WHY_NO_PLAN,
    gguf_files,
    gguf_footprints,
    gguf_requests,
    is_gguf,
)
from tunebench.plan.file import ModelInfo
from tunebench.plan.fingerprint import Fingerprint, kernel_field, source_field
from tunebench.runtime.samples import read_samples
from tunebench.store.records import Request
from tunebench.store.rows import LLAMA_CPP, MIXED_BACKEND, PLAN_BACKEND, Job

METHOD = "2"
"""Raise this when a change to checking, timing or selection makes earlier shards incomparable."""
GPU_BATCHES, CPU_BATCHES = (1, 8, 32), (1,)
GPU_MATHS = tuple(math for math, each in PRECISIONS.items() if each.automatic)


@dataclass(frozen=True)
class ModelJobs:
    model: ModelInfo
    requests: list[Request]
    footprints: dict[str, Footprint]
    """By job key."""
    distinct_boundaries: int
    resolved: ModelSettings
    """With the source as a file, so that every job reads the very weights that were checked."""
    why_no_plan: str | None = None

    def request(self, job: Job) -> Request | None:
        return next((request for request in self.requests if request.job == job), None)


def read_model_jobs(folder: RunFolder, model: str) -> ModelJobs | None:
    """What `fetch` found. None if the model is absent and was skipped."""
    found: ModelJobs | None = msgspec.json.decode(
        folder.output("fetch", model).read_bytes(), type=ModelJobs | None
    )
    return found


def _maths(model: ModelSettings, local: LocalHost, settings: Settings) -> tuple[Math, ...]:
    if model.math:
        return model.math
    if settings.math != "auto":
        return settings.math
    if local.target is None or model.usual_math in missing_math(local.target.tier):
        return ("fp32",)
    return (model.usual_math,) if model.usual_math else GPU_MATHS


def jobs_of(model: ModelSettings, local: LocalHost, run: Run) -> Iterator[tuple[Job, str | None]]:
    """Each job, with the reason if its backend lacks its math on this host."""
    if model.gguf_only:
        return
    settings, host = run.settings, local.host.name
    backends = [name for name in local.environments if not (name == LLAMA_CPP and model.gguf)]
    lacking = missing_math(local.target.tier if local.target else None)
    usual = GPU_BATCHES if local.target else CPU_BATCHES
    maths = _maths(model, local, settings)
    pure = set(PURE_MATHS) & set(maths) - lacking.keys()
    mixes = local.confirms and pure and run.budget_for(host, model.full_name).max_error
    confirms = [PLAN_BACKEND] if local.confirms else []
    for batch in model.batches or (usual if settings.batches == "auto" else settings.batches):
        for math in maths:
            for backend in (*backends, *confirms):
                own = (
                    peer_class(backend, settings.plugins).missing_math(local.target)
                    if is_peer(backend)
                    else lacking
                )
                yield Job(host, model.full_name, backend, batch, math), own.get(math)
        # A run of one of the two maths would otherwise outdate the mixed plan, and leave none.
        mixed = Job(host, model.full_name, MIXED_BACKEND, batch, "tf32")
        if mixes and (pure == set(PURE_MATHS) or pure_plans(mixed, run)):
            yield mixed, None


def all_jobs(model: ModelSettings, run: Run) -> Iterator[tuple[Job, str | None]]:
    """`jobs_of` every host."""
    for local in run.local_hosts:
        yield from jobs_of(model, local, run)


def subject_of(network: Network, workload: Workload, graph: Graph) -> Subject:
    checkpoint = network.checkpoint
    file = None if checkpoint.seeded else Path(checkpoint.origin)
    return Subject(graph, workload, file)


def _has_a_candidate(job: Job, subject: Subject, local: LocalHost, settings: Settings) -> bool:
    assert local.target
    backend = backend_class(job.backend, settings.plugins)
    problems = (first.problem(job.batch, job.math) for first, *_ in subject.graph.groups)
    return any(list(backend.kernels(problem, local.target, 1)) for problem in problems)


def _jobs_for(
    subject: Subject, model: ModelSettings, local: LocalHost, run: Run
) -> Iterator[tuple[Job, str | None]]:
    """`jobs_of`, once the model is known. A peer that was not asked for declines in silence."""
    settings = run.settings
    for job, lacks_math in jobs_of(model, local, run):
        if is_plugged(job.backend) and not _has_a_candidate(job, subject, local, settings):
            continue
        if not is_peer(job.backend):
            yield job, subject.why_no_plan or lacks_math
            continue
        peer = peer_class(job.backend, settings.plugins)
        if not (declined := peer.declines(subject, job.batch)):
            yield job, lacks_math or peer.declines_math(subject, job.math)
        elif settings.backends != "auto":
            yield job, declined


def _requests(
    model: ModelSettings, subject: Subject, weights: str, local: LocalHost, run: Run
) -> Iterator[Request]:
    graph, settings = subject.graph, run.settings
    shared: Fingerprint = {"model": graph.structure, "method": METHOD, "cache": settings.cache}
    search: Fingerprint = {"candidates": str(settings.candidates)}
    if settings.time_budget:
        search["time_budget"] = f"{settings.time_budget:g} s"
    if local.target is None:
        shared["threads"] = str(settings.threads)
    policy = "driver-only" if settings.driver_only and local.target else "any backend"

    # A confirmation follows the jobs that it confirms, and takes over their fields.
    whole: Fingerprint = {"weights": weights}
    if local.target and settings.energy_seconds:
        whole["energy"] = f"{settings.energy_seconds:g} s"
    if model.workload and settings.repetitions:
        whole["repetitions"] = str(settings.repetitions)
    rivalled = dict(whole)
    if model.samples:
        whole["samples"] = digest(values.data for values in read_samples(model.samples, graph))
    confirmed = whole | {"policy": policy}

    @cache
    def kernels_of(backend: str, batch: int, math: Math) -> Fingerprint:
        return kernel_field(backend, graph, batch, math, local.target, settings.plugins)

    for job, impossible in _jobs_for(subject, model, local, run):
        if job.backend == PLAN_BACKEND:
            yield Request(job, {} if impossible else dict(confirmed), impossible)
        elif is_peer(job.backend):
            sources = peer_class(job.backend, settings.plugins).sources()
            own = rivalled | source_field(job.backend, sources)
            yield Request(job, local.environments[job.backend] | shared | own, impossible)
        elif impossible:
            continue
        elif job.backend == MIXED_BACKEND:
            limit = run.budget_for(job.host, job.model).max_error
            yield Request(job, shared | whole | {"max_error": f"{limit:g}"})
        else:
            # Only a GPU's kernels vary with the batch.
            kernels = kernels_of(job.backend, job.batch if local.target else 1, job.math)
            fingerprint = local.environments[job.backend] | shared | search | kernels
            confirmed |= fingerprint
            yield Request(job, fingerprint)


def _path_hashes(model: ModelSettings, file: str, run: Run) -> tuple[str, ...]:
    """Of its path from the home folder, and from the results, which may move along with it."""
    bases = (expand_user("~"), run.store.root) if is_path(model.source) else ()
    return tuple(digest([os.fsencode(os.path.relpath(file, base))])[:8] for base in bases)


def _jobs_of_gguf(model: ModelSettings, run: Run) -> ModelJobs:
    file = gguf_files(model)[0]
    source, structure = public_name(model.source), file.structure
    hashes = _path_hashes(model, model.gguf[0], run)
    info = ModelInfo(model.id, source, False, file.architecture, model.workload, structure, hashes)
    requests = list(gguf_requests(model, structure, run))
    resolved = replace(model, source=model.gguf[0])
    return ModelJobs(info, requests, gguf_footprints(model, run), 1, resolved, WHY_NO_PLAN)


def model_jobs(model: ModelSettings, run: Run, download: bool) -> ModelJobs:
    """This reads and checks every tensor."""
    if model.gguf_only:
        return _jobs_of_gguf(model, run)
    unforeseen = ConfigError(f"Only its download showed {model.source} to be a decoder. Run again.")
    try:
        network, workload, graph = open_graph(model, download)
    except SourceError as error:
        if not isinstance(error, SourceMissingError) and is_gguf(model.source):
            raise unforeseen from error
        raise
    if workload.tokens and not model.workload:
        raise unforeseen
    checkpoint, subject = network.checkpoint, subject_of(network, workload, graph)
    requests = [
        request
        for local in run.local_hosts
        for request in _requests(model, subject, checkpoint.identity, local, run)
    ]
    jobs = [request.job for request in requests if not request.impossible]
    graph.check_range(job.math for job in jobs)
    info = ModelInfo(
        id=model.id,
        source=public_name(model.source),
        seeded=checkpoint.seeded,
        architecture=network.architecture.name,
        workload=workload.label,
        structure=graph.structure,
        path_hashes=_path_hashes(model, checkpoint.origin, run),
    )
    footprints = {j.key: footprint_of(graph, j, bool(run.local_host(j.host).cards)) for j in jobs}
    for twin in gguf_files(model):
        twin.check_twin_of(model.source, checkpoint.config)
    requests += gguf_requests(model, graph.structure, run)
    footprints |= gguf_footprints(model, run)
    resolved = replace(model, source=checkpoint.origin)
    return ModelJobs(
        info, requests, footprints, len(graph.groups) or 1, resolved, subject.why_no_plan
    )
