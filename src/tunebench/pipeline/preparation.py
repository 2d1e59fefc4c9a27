"""The part of a job that needs no device, and so is done while another job still holds it."""

import importlib
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from threadpoolctl import threadpool_limits

from tunebench.backends import BACKENDS, backend_class, backends_on, family_of
from tunebench.backends.cuda import own_candidates
from tunebench.devices.cards import visible_cards
from tunebench.errors import LibraryMissingError
from tunebench.graph.graph import WHOLE_MODEL, Graph
from tunebench.host.fingerprint import drop_tf32_overrides
from tunebench.host.sensors import Sensors
from tunebench.ledger.rows import MIXED_BACKEND, PLAN_BACKEND, Job
from tunebench.measure.answers import Question
from tunebench.models.configured import open_graph
from tunebench.models.network import Network, Workload
from tunebench.peers import is_peer, peer_class
from tunebench.peers.base import Peer, Subject
from tunebench.pipeline.run import Run
from tunebench.pipeline.survey import subject_of
from tunebench.runtime.samples import read_samples
from tunebench.settings import ModelSettings

READY_EXAMPLES_BYTES = 512 << 20


@dataclass(frozen=True)
class Task:
    run: Run
    job: Job
    model: ModelSettings
    seconds: float = inf
    """Its share of the time budget."""


@dataclass
class Preparation:
    task: Task
    network: Network
    workload: Workload
    graph: Graph
    questions: dict[str, Question] = field(default_factory=dict)
    peer: Peer | None = None
    loading_ms: float = 0
    """What it took to load the libraries."""

    @classmethod
    def of(cls, task: Task) -> "Preparation":
        job, settings = task.job, task.run.settings
        drop_tf32_overrides()
        ready = cls(task, *open_graph(task.model))
        if is_peer(job.backend):
            ready.peer = peer_class(job.backend, settings.plugins)(settings)
        if task.run.station(job.host).cards:
            ready._load_libraries()
            ready._list_candidates()
            ready._work_examples()
        threadpool_limits(settings.threads)  # Snakemake sets one thread for each of its cores.
        return ready

    @property
    def subject(self) -> Subject:
        return subject_of(self.network, self.workload, self.graph)

    @cached_property
    def on_samples(self) -> Question | None:
        file = self.task.model.samples
        return Question.of_model(self.graph, read_samples(file, self.graph)) if file else None

    def _load_libraries(self) -> None:
        job, settings = self.task.job, self.task.run.settings
        importlib.import_module("tunebench.devices.tensor_maps")
        Sensors(visible_cards()[0])  # Starts the driver and NVML, and opens no context.
        start = time.perf_counter()
        for name in backends_on("cuda", settings.driver_only):
            if job.backend in (name, PLAN_BACKEND, MIXED_BACKEND):
                with suppress(LibraryMissingError):  # It is raised again if it is needed.
                    backend_class(name).versions()
        self.loading_ms = 1e3 * (time.perf_counter() - start)

    def _list_candidates(self) -> None:
        job, target = self.task.job, self.task.run.station(self.task.job.host).target
        if target and job.backend in ("cuda", PLAN_BACKEND):
            for first, *_ in self.graph.groups:  # The backend keeps the lists.
                next(own_candidates(first.problem(job.batch, job.math), target), None)

    def _work_examples(self) -> None:
        job, room = self.task.job, READY_EXAMPLES_BYTES
        if family_of(job.backend) not in BACKENDS:
            self.questions[WHOLE_MODEL] = Question.of_model(self.graph)
        if family_of(job.backend) in (*BACKENDS, PLAN_BACKEND):
            self.questions |= {g[0].name: Question.of_boundary(g[0]) for g in self.graph.groups}
        on_samples = self.on_samples if job.backend in (PLAN_BACKEND, MIXED_BACKEND) else None
        for question in filter(None, [*self.questions.values(), on_samples]):
            if room > 0:
                room -= question.examples(job.batch, job.math).nbytes
