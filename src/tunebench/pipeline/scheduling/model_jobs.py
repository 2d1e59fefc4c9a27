"""Works out a model's jobs, and the fingerprint that each should have."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import msgspec

from tunebench.backends import backend_class, is_plugged
from tunebench.config.settings import Settings
from tunebench.engines import engine_of, is_loadable
from tunebench.engines.base import Plans, Subject
from tunebench.files import digest, expand_user
from tunebench.frontends.network import Network
from tunebench.frontends.sources import is_path
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.lowering.trial_scales import as_measured
from tunebench.measure.quality import check_floors
from tunebench.pipeline.run import LocalHost, Run, RunFolder, RunModel
from tunebench.pipeline.scheduling.asked_jobs import AskedJobs, file_jobs, graph_jobs
from tunebench.pipeline.scheduling.due import has_maths_to_mix
from tunebench.pipeline.scheduling.eight_bit import why_not_in
from tunebench.pipeline.scheduling.footprints import (
    Footprint,
    footprint_of,
    footprint_of_file,
    why_too_large,
)
from tunebench.plan.file import ModelInfo
from tunebench.plan.fingerprint import Fingerprint, kernel_field, source_field
from tunebench.runtime.samples import read_samples
from tunebench.store.origin import path_hash
from tunebench.store.records import Request
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job, is_peer
from tunebench.tuning.confirmation import DRIVER_ONLY

METHOD = "3"
"""Raise this when a change to checking, timing or selection makes earlier shards incomparable."""


@dataclass(frozen=True)
class ModelJobs:
    """The output of `fetch`."""

    model: ModelInfo
    requests: list[Request]
    footprints: dict[str, Footprint]
    """By job key."""
    distinct_boundaries: int
    resolved: RunModel
    """With its source downloaded, so that every job reads the very weights that were checked."""
    why_no_plan: str | None = None
    unjudged: tuple[str, ...] = ()
    """What the budget's floors do not cover, in words."""

    @property
    def stand_in(self) -> str | None:
        """Of a model that we cannot run: the peer of this run that its plan will name."""
        allowed = (x for x in self.requests if x.fingerprint.get("policy") != DRIVER_ONLY)
        backends = (each.job.backend for each in allowed if not each.impossible)
        return next(filter(is_loadable, backends), None) if self.why_no_plan else None

    def request(self, job: Job) -> Request | None:
        return next((request for request in self.requests if request.job == job), None)


def read_model_jobs(folder: RunFolder, model: str) -> ModelJobs | None:
    """What `fetch` found. None if the model is absent and was skipped."""
    found: ModelJobs | None = msgspec.json.decode(
        folder.output("fetch", model).read_bytes(), type=ModelJobs | None
    )
    return found


def fetched_models(folder: RunFolder) -> list[ModelJobs | None]:
    """Of the models that had anything due or amiss."""
    names = (name for name in folder.run.present if folder.output("fetch", name).exists())
    return [read_model_jobs(folder, name) for name in names]


def _has_a_candidate(job: Job, subject: Subject, local: LocalHost, settings: Settings) -> bool:
    assert local.target
    backend = backend_class(job.backend, settings.plugins)
    groups = as_measured(subject.graph, job.math).groups
    problems = (first.problem(job.batch, job.math) for first, *_ in groups)
    return any(list(backend.kernels(problem, local.target, 1)) for problem in problems)


def _jobs_for(subject: Subject, model: RunModel, local: LocalHost, run: Run) -> AskedJobs:
    """`graph_jobs`, once the model is known. A peer that was not named declines in silence."""
    settings, possible = run.settings, set[Math]()
    for job, lacks_math in graph_jobs(model, local, run):
        if job.backend == MIXED_BACKEND and not has_maths_to_mix(job, possible, run):
            continue
        if is_plugged(job.backend) and not _has_a_candidate(job, subject, local, settings):
            continue
        engine = engine_of(job.backend, settings.plugins)
        declined = engine.declines(subject, job.batch)
        if not (declined and is_peer(job.backend) and settings.backends == "auto"):
            why = declined or lacks_math or engine.declines_math(subject, job.math)
            if engine is Plans:
                why = why or why_not_in(job.math, subject.graph, model, run)
            if not (why or engine.reads):  # Such a peer holds the file in its own way.
                why = why_too_large(subject.graph, job.math, local.cards)
            if job.backend == PLAN_BACKEND and not why:
                possible.add(job.math)
            yield job, why


def _requests(
    model: RunModel, subject: Subject, weights: str, local: LocalHost, run: Run
) -> Iterator[Request]:
    graph, settings = subject.graph, run.settings
    shared: Fingerprint = {"model": graph.structure, "method": METHOD, "cache": settings.cache}
    search: Fingerprint = {"candidates": str(settings.candidates)}
    if settings.time_budget:
        search["time_budget"] = f"{settings.time_budget:g} s"
    if local.target is None:
        shared["threads"] = str(settings.threads)
    policy = DRIVER_ONLY if settings.driver_only and local.target else "any backend"

    # A confirmation follows the jobs that it confirms, and takes over their fields.
    whole: Fingerprint = {"weights": weights}
    if local.target and settings.energy_seconds:
        whole["energy"] = f"{settings.energy_seconds:g} s"
    if model.tokens and settings.repetitions:
        whole["repetitions"] = str(settings.repetitions)
    if graph.unsupported and policy == DRIVER_ONLY:  # A peer is timed, but makes no plan.
        whole["policy"] = policy
    of_peers = dict(whole)
    budget = run.budget_for(local.host.name, model.full_name)
    if file := model.settings.samples:
        whole["samples"] = digest(values.data for values in read_samples(file, graph, budget))
    confirmed = whole | {"policy": policy}
    if budget.has_floor:  # An earlier release's confirmation has no figure for it.
        confirmed["quality"] = "measured"

    @cache
    def kernels_of(backend: str, batch: int, math: Math) -> Fingerprint:
        return kernel_field(backend, graph, batch, math, local.target, settings.plugins)

    for job, impossible in _jobs_for(subject, model, local, run):
        if job.backend == PLAN_BACKEND:
            yield Request(job, {} if impossible else dict(confirmed), impossible)
        elif is_peer(job.backend):
            sources = engine_of(job.backend, settings.plugins).sources()
            own = (whole if graph.unchecked else of_peers) | source_field(job.backend, sources)
            yield Request(job, local.environments[job.backend] | shared | own, impossible)
        elif impossible:
            continue
        elif job.backend == MIXED_BACKEND:
            limits = {name: f"{limit:.10g}" for name, limit in budget.accuracy_limits.items()}
            yield Request(job, shared | whole | limits)
        else:
            # Only a GPU's kernels vary with the batch.
            kernels = kernels_of(job.backend, job.batch if local.target else 1, job.math)
            fingerprint = local.environments[job.backend] | shared | search | kernels
            confirmed |= fingerprint
            yield Request(job, fingerprint)


def _check_floors(model: RunModel, graph: Graph, run: Run) -> Iterator[str]:
    """A size that the samples do not fit goes on, and then meets no floor."""
    file = model.settings.samples
    if not file and any(each.settings.samples for each in run.models if each.id == model.id):
        return
    for local in run.local_hosts:
        budget = run.budget_for(local.host.name, model.full_name)
        if budget.has_floor and (local.makes_plans or run.sets_budget(local, model.full_name)):
            count = len(read_samples(file, graph)[0]) if file else 0
            yield from check_floors(budget, model.id, graph, count)


def _file_requests(model: RunModel, structure: str, run: Run) -> Iterator[Request]:
    for job, (file, impossible) in file_jobs(model, run).items():
        local, settings = run.local_host(job.host), run.settings
        own: Fingerprint = {"model": structure, "gguf": file.identity, "cache": "hot"}
        if not local.cards:
            own["threads"] = str(settings.threads)
        if settings.repetitions:
            own["repetitions"] = str(settings.repetitions)
        own |= source_field(job.backend, engine_of(job.backend).sources())
        yield Request(job, local.environments[job.backend] | own, impossible)


def _describe(
    model: RunModel, run: Run, architecture: str, label: str | None, structure: str
) -> ModelInfo:
    """A path is hashed as seen from the home folder, and from the results, which may move too."""
    source = model.source
    bases = (expand_user("~"), run.store.root) if is_path(source.name) else ()
    hashes = tuple(path_hash(os.path.relpath(source.path, x)) for x in bases)
    described = source.public_name, source.file is None, architecture, label
    return ModelInfo(model.id, *described, structure, hashes, model.named_by_size)


def _hash_of_weights(network: Network, graph: Graph) -> str:
    """The hash takes one core, so the others meanwhile look for values that are not finite."""
    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(graph.check_weights, ())
        identity = network.checkpoint.identity
        checking.result()
    return identity


def model_jobs(model: RunModel, run: Run) -> ModelJobs:
    """This reads and checks every tensor."""
    footprints = {
        job.key: footprint_of_file(file, model.settings, bool(run.local_host(job.host).cards))
        for job, (file, _) in file_jobs(model, run).items()
    }
    if model.why_only_peers:
        file = model.gguf_files[0]
        info = _describe(model, run, file.architecture, model.workload, file.structure)
        requests = list(_file_requests(model, file.structure, run))
        return ModelJobs(info, requests, footprints, 1, model, model.why_only_peers)

    network, subject = model.open()
    graph, checkpoint = subject.graph, network.checkpoint
    unjudged = tuple(_check_floors(model, graph, run))
    # To read a model that is too large would take minutes.
    is_read = graph.imported or any(
        not why_too_large(graph, job.math, local.cards)
        for local in run.local_hosts
        for job, _ in graph_jobs(model, local, run)
    )
    weights = _hash_of_weights(network, graph) if is_read else ""
    requests = [
        x for local in run.local_hosts for x in _requests(model, subject, weights, local, run)
    ]
    jobs = [request.job for request in requests if not request.impossible]
    if is_read:
        graph.check_weights(job.math for job in jobs)
    footprints |= {j.key: footprint_of(graph, j, bool(run.local_host(j.host).cards)) for j in jobs}
    for twin in model.gguf_files:
        twin.check_twin_of(model.source.name, checkpoint.config)
    requests += _file_requests(model, graph.structure, run)
    info = _describe(model, run, network.architecture.name, subject.workload.label, graph.structure)
    distinct = len(graph.groups) or 1
    return ModelJobs(info, requests, footprints, distinct, model, subject.why_no_plan, unjudged)
