"""What a job's child process works with: its device, its model and its bench."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf

from tunebench.backends import backend_class, backends_on, is_plugged
from tunebench.backends.base import Candidate, Site, Storage
from tunebench.devices.base import Device, Launch
from tunebench.devices.opening import open_device
from tunebench.devices.sensors import Sensors
from tunebench.ir.graph import WHOLE_MODEL, Boundary, Graph
from tunebench.ir.near_ties import is_judged_by_result
from tunebench.ir.precision import EIGHT_BIT, PRECISIONS, Math
from tunebench.measure.bench import Bench, SearchLimit, UnboundCandidate
from tunebench.measure.case import Case, UncheckedCase
from tunebench.measure.energy import joules_per_launch
from tunebench.measure.inspection import inspector_for
from tunebench.measure.limits import model_limit
from tunebench.measure.oracle import Oracle
from tunebench.measure.race import StoppingRule
from tunebench.measure.simulated import rounding_allowance
from tunebench.measure.supervisor import SupervisorLink
from tunebench.pipeline.jobs.preparation import JobSpec, Preparation
from tunebench.runtime.plugged import add_backend
from tunebench.runtime.program import OpenBackends
from tunebench.store.rows import Row, is_peer
from tunebench.tuning.confirmation import Finalist

SEARCH = {"cuda": StoppingRule(0.01, cap_s=0.02), "cpu": StoppingRule(0.03, cap_s=0.05)}
WHOLE = {
    "cuda": StoppingRule(0.002, cap_s=0.1, fewest=15, behind=inf, outclassed=inf),
    "cpu": StoppingRule(0.02, cap_s=1.5, behind=inf, outclassed=inf),
}


@dataclass
class JobContext:
    """The open device and loaded model that one job works with."""

    ready: Preparation
    link: SupervisorLink
    device: Device
    backends: OpenBackends
    sensors: Sensors
    deadline: float = inf
    checked_as: Math | None = None
    """The precision whose limit a whole model must meet, if not the job's."""
    _slow: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    @classmethod
    def open(cls, spec: JobSpec, link: SupervisorLink) -> "JobContext":
        settings, ready = spec.run.settings, Preparation.of(spec)
        with link.awaiting_device() as card:
            device = open_device(card, settings.tier)
        deadline = time.monotonic() + spec.run.job_seconds
        backends = OpenBackends(device, backends_on(device.kind, settings.driver_only))
        for name in filter(is_plugged, spec.run.local_host(spec.job.host).environments):
            add_backend(backends, backend_class(name, settings.plugins))
        return cls(ready, link, device, backends, Sensors(card), deadline)

    @property
    def spec(self) -> JobSpec:
        return self.ready.spec

    @property
    def graph(self) -> Graph:
        return self.ready.graph

    def oracle(self, boundary: Boundary | None) -> Oracle:
        """The reference answers of one boundary, or with None of the whole model."""
        ready = self.ready.oracles.pop(boundary.name if boundary else WHOLE_MODEL, None)
        return ready or (Oracle.of_boundary(boundary) if boundary else self.ready.model_oracle())

    @cached_property
    def model_limit(self) -> float:
        job, graph = self.spec.job, self.graph
        math = self.checked_as or job.math
        if math not in EIGHT_BIT or is_judged_by_result(graph):
            return model_limit(graph, math, is_peer(job.backend))
        exact, usual = self.ready.model_oracle(), model_limit(graph, "fp16")
        scaled = self.ready.scales.items() if exact.samples else ()
        return usual + max((rounding_allowance(graph, *each, exact) for each in scaled), default=0)

    def case(self, oracle: Oracle, whole: bool = True) -> Case:
        job = self.spec.job
        limit = self.model_limit if whole else PRECISIONS[job.math].boundary_error
        kind = UncheckedCase if self.graph.unchecked else Case
        return kind(oracle, self.device, job.batch, job.math, limit)

    def joules_per_item(self, launch: Launch, launch_ms: float | None) -> float | None:
        """In a pass of its own, after all timing."""
        seconds, wait = self.spec.run.settings.energy_seconds, self.device.synchronize
        if not seconds or not launch_ms:
            return None
        joules = joules_per_launch(launch, launch_ms, wait, self.sensors.joules, seconds)
        return joules and joules / self.spec.job.batch

    @property
    def whole_rule(self) -> StoppingRule:
        """When to stop timing a whole model, whichever engine runs it."""
        count = self.spec.model.tokens and self.spec.run.settings.repetitions
        return StoppingRule.exactly(count) if count else WHOLE[self.device.kind]

    def whole_row(self) -> Row:
        """What is known of the whole model before it runs."""
        job, boundaries, steps = self.spec.job, self.ready.measured.boundaries, self.graph.steps
        flops = sum(each.problem(job.batch, job.math).flops for each in boundaries)
        traffic = sum(each.traffic(job.batch, job.math) for each in boundaries)
        work = Row(WHOLE_MODEL, job.backend, flops=steps * flops, bytes=steps * traffic)
        return replace(work, reason=self._caveat())

    def _caveat(self) -> str | None:
        """What reports must say beside a time of the whole model."""
        if self.graph.unchecked:
            return f"unchecked, since {self.graph.unchecked}"
        if self.graph.tail and not is_peer(self.spec.job.backend):
            return (
                f"its tail, from {self.graph.tail.cause} on, runs on the CPU and is outside the "
                "plan's device time; whole calls include it"
            )
        return None

    @cached_property
    def bench(self) -> Bench:
        cold = self.spec.run.settings.cache == "cold"
        return Bench(
            self.device,
            self.link,
            self.sensors,
            inspector_for(self.device).evictor() if cold else None,
        )

    def unfinished(self) -> list[list[Boundary]]:
        groups = self.ready.measured.groups
        return [group for group in groups if not self.link.has_delivered(group[0].name)]

    def deliver(self, rows: list[Row]) -> None:
        self.spec.run.guard.require_no_intruder(self.sensors)
        self.link.deliver(rows)

    def race(
        self,
        group: list[Boundary],
        offers: Iterable[tuple[Finalist, Candidate]],
        rule: StoppingRule,
        search_limit: SearchLimit,
    ) -> list[Row]:
        """Check and time candidates on the first boundary of a group."""
        job, boundary, storage = self.spec.job, group[0], Storage(self.device)
        problem = boundary.problem(job.batch, job.math)
        case = self.case(self.oracle(boundary), whole=False)
        traffic, names = boundary.traffic(job.batch, job.math), [each.name for each in group]
        work = Row(boundary.name, job.backend, same_work=names, flops=problem.flops, bytes=traffic)

        def unbound(who: Finalist, candidate: Candidate) -> UnboundCandidate:
            row = replace(work, backend=who.backend, candidate=who.candidate, rank=who.rank)
            site = Site(boundary.name, problem, case.inputs, case.output, boundary.weights, storage)
            return UnboundCandidate(row, partial(candidate.bind, site), candidate.effort)

        return self.bench.measure(case, (unbound(*pair) for pair in offers), rule, search_limit)

    def offers(self, backend: str, boundary: Boundary) -> list[tuple[Finalist, Candidate]]:
        problem = boundary.problem(self.spec.job.batch, self.spec.job.math)
        candidates = list(self.backends.candidates(backend, problem))
        self._slow[backend, boundary.name] = [each.name for each in candidates if each.effort > 1]
        return [(Finalist(backend, each.name, rank), each) for rank, each in enumerate(candidates)]

    def slow_to_load(self, backend: str, boundary: Boundary) -> list[str]:
        """The candidates that compile at every load. A restarted worker must list them again."""
        if (backend, boundary.name) not in self._slow:
            self.offers(backend, boundary)
        return self._slow[backend, boundary.name]

    def where(self, boundary: str) -> str:
        return self.backends.where(boundary, self.spec.job.batch, self.spec.job.math)


def in_job_context(do: Callable[[JobContext], None], spec: JobSpec, link: SupervisorLink) -> None:
    do(JobContext.open(spec, link))
