"""The part of a job that needs no device, and so is done while another job still holds it."""

import importlib
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from tunebench.backends import BACKENDS, backend_class, backends_on, family_of
from tunebench.backends.cuda import own_candidates
from tunebench.devices import interop
from tunebench.devices.cards import visible_cards
from tunebench.devices.sensors import Sensors
from tunebench.engines import engine_of
from tunebench.engines.base import Peer, Subject
from tunebench.errors import LibraryMissingError
from tunebench.frontends.network import Network
from tunebench.ir.graph import WHOLE_MODEL, Graph
from tunebench.ir.precision import EIGHT_BIT, Math
from tunebench.lowering.eight_bit import Scales
from tunebench.lowering.trial_scales import as_measured
from tunebench.measure.calibration import scales_for
from tunebench.measure.oracle import Oracle
from tunebench.measure.simulated import held_out
from tunebench.pipeline.run import Run, RunModel
from tunebench.pipeline.scheduling.due import pure_plans
from tunebench.plan.fingerprint import drop_tf32_overrides
from tunebench.runtime.samples import graph_for, read_samples
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job, is_peer

READY_EXAMPLES_BYTES = 512 << 20


@dataclass(frozen=True)
class JobSpec:
    """What a worker process is given: the run, its job, and that job's model."""

    run: Run
    job: Job
    model: RunModel


@dataclass
class Preparation:
    spec: JobSpec
    network: Network
    subject: Subject
    oracles: dict[str, Oracle] = field(default_factory=dict)
    peer: Peer | None = None
    loading_ms: float = 0
    """What it took to load the libraries."""

    @classmethod
    def of(cls, spec: JobSpec) -> "Preparation":
        job, settings = spec.job, spec.run.settings
        drop_tf32_overrides()
        ready = cls(spec, *spec.model.open())
        if issubclass(engine := engine_of(job.backend, settings.plugins), Peer):
            ready.peer = engine(settings)
            ready.peer.prepare(ready.subject)
        if spec.run.local_host(job.host).cards:
            ready._load_libraries()
            ready._list_candidates()
            ready._compute_examples()
        threadpool_limits(settings.threads)  # Snakemake sets one thread for each of its cores.
        return ready

    @property
    def graph(self) -> Graph:
        return self.subject.graph

    @cached_property
    def measured(self) -> Graph:
        """Its boundaries as the job's math has them."""
        return as_measured(self.graph, self.spec.job.math)

    @cached_property
    def scales(self) -> dict[Math, Scales]:
        """For each 8-bit math in the plans that this job builds."""
        job, maths = self.spec.job, [self.spec.job.math] * (self.spec.job.backend == PLAN_BACKEND)
        if job.backend == MIXED_BACKEND:
            maths = [shard.header.job.math for shard in pure_plans(job, self.spec.run)]
        samples = self.on_samples.samples if set(maths) & {*EIGHT_BIT} and self.on_samples else ()
        return scales_for(graph_for(samples, self.graph), samples, maths)

    def model_oracle(self) -> Oracle:
        """Of random items, or of the user's samples where those have no right output.

        Nor have they beyond a calibrated range, so there it is of samples that were held out.
        """
        job, graph = self.spec.job, self.graph
        if self.scales and (given := self.on_samples):
            return held_out(graph, given.samples, job.batch)
        oracle = Oracle.of_model(graph, for_peer=is_peer(job.backend))
        if (given := self.on_samples) and (graph.unchecked or oracle.is_undefined(job.batch)):
            order = np.arange(len(oracle.items(job.batch))) % len(given.samples[0])
            return Oracle.of_model(graph, [x[order] for x in given.samples], is_peer(job.backend))
        return oracle

    @cached_property
    def on_samples(self) -> Oracle | None:
        if not (file := self.spec.model.settings.samples):
            return None
        samples = read_samples(file, self.graph, self.spec.run.settings.budget)
        return Oracle.of_model(graph_for(samples, self.graph), samples)

    def _load_libraries(self) -> None:
        job, settings = self.spec.job, self.spec.run.settings
        importlib.import_module("tunebench.devices.tensor_maps")
        Sensors(visible_cards()[0])  # Starts the driver and NVML, and opens no context.
        start = time.perf_counter()
        for name in backends_on("cuda", settings.driver_only):
            if job.backend in (name, PLAN_BACKEND, MIXED_BACKEND):
                with suppress(LibraryMissingError):  # It is raised again if it is needed.
                    backend_class(name).versions()
        self.loading_ms = 1e3 * (time.perf_counter() - start)
        if job.backend in (PLAN_BACKEND, MIXED_BACKEND) and not settings.driver_only:
            with suppress(LibraryMissingError):  # It is for `call_ms`, and slow to import.
                interop.cupy()

    def _list_candidates(self) -> None:
        job, target = self.spec.job, self.spec.run.local_host(self.spec.job.host).target
        if target and job.backend in ("cuda", PLAN_BACKEND):
            for first, *_ in self.measured.groups:  # The backend keeps the lists.
                next(own_candidates(first.problem(job.batch, job.math), target), None)

    def _compute_examples(self) -> None:
        job, room = self.spec.job, READY_EXAMPLES_BYTES
        if family_of(job.backend) not in BACKENDS:
            self.oracles[WHOLE_MODEL] = self.model_oracle()
        if family_of(job.backend) in (*BACKENDS, PLAN_BACKEND):
            self.oracles |= {g[0].name: Oracle.of_boundary(g[0]) for g in self.measured.groups}
        on_samples = self.on_samples if job.backend in (PLAN_BACKEND, MIXED_BACKEND) else None
        for oracle in filter(None, [*self.oracles.values(), on_samples]):
            if room > 0:
                room -= oracle.examples(job.batch, job.math).nbytes
