"""What a job's child process works with: its device, its model and its bench."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from threadpoolctl import threadpool_limits

from tunebench.backends import backends_on
from tunebench.backends.base import Candidate, Site, Storage
from tunebench.devices.base import Device
from tunebench.devices.cards import Card
from tunebench.devices.opening import open_device
from tunebench.errors import HostBusyError
from tunebench.graph.graph import Boundary, Graph
from tunebench.graph.precision import ERROR_LIMITS
from tunebench.host.fingerprint import drop_tf32_overrides
from tunebench.host.guards import ADVICE
from tunebench.host.sensors import Sensors
from tunebench.ledger.rows import Job, Row
from tunebench.measure.answers import Question
from tunebench.measure.bench import Bench, Entrant
from tunebench.measure.case import Case
from tunebench.measure.inspection import inspector_for
from tunebench.measure.race import StoppingRule
from tunebench.measure.supervisor import Link
from tunebench.models.configured import open_graph
from tunebench.pipeline.quiet import guard_of
from tunebench.pipeline.run import Run
from tunebench.runtime.program import Toolbox
from tunebench.settings import ModelSettings
from tunebench.tuning.confirmation import Finalist


@dataclass(frozen=True)
class Task:
    run: Run
    job: Job
    card: Card | None
    model: ModelSettings


@dataclass
class Workshop:
    """A job's device and model, opened."""

    task: Task
    link: Link
    device: Device
    toolbox: Toolbox
    sensors: Sensors
    graph: Graph

    @classmethod
    def open(cls, task: Task, link: Link) -> "Workshop":
        settings = task.run.settings
        drop_tf32_overrides()
        threadpool_limits(settings.threads)  # Snakemake sets one thread for each of its cores.
        _, _, graph = open_graph(task.model)
        device = open_device(task.card, settings.tier)
        toolbox = Toolbox(device, backends_on(device.kind, settings.driver_only))
        return cls(task, link, device, toolbox, Sensors(task.card), graph)

    @cached_property
    def bench(self) -> Bench:
        cold = self.task.run.settings.cache == "cold"
        return Bench(
            self.device,
            self.link,
            self.sensors,
            inspector_for(self.device).evictor() if cold else None,
        )

    def unfinished(self) -> Iterator[list[Boundary]]:
        return (group for group in self.graph.groups if not self.link.has_delivered(group[0].name))

    def deliver(self, rows: list[Row]) -> None:
        if intruders := guard_of(self.task.run).intruders(self.sensors, own=1):
            raise HostBusyError(f"While measuring, there came {intruders}. {ADVICE}")
        self.link.deliver(rows)

    def race(
        self,
        group: list[Boundary],
        field: Iterable[tuple[Finalist, Candidate]],
        rule: StoppingRule,
        width: int | None = None,
    ) -> list[Row]:
        """Check and time candidates on the first boundary of a group."""
        job, boundary, storage = self.task.job, group[0], Storage(self.device)
        problem = boundary.problem(job.batch, job.math)
        case = Case(
            Question.of_boundary(boundary),
            self.device,
            job.batch,
            job.math,
            ERROR_LIMITS[job.math].boundary,
        )
        traffic, names = boundary.traffic(job.batch, job.math), [each.name for each in group]
        work = Row(boundary.name, job.backend, same_work=names, flops=problem.flops, bytes=traffic)

        def entrant(who: Finalist, candidate: Candidate) -> Entrant:
            row = replace(work, backend=who.backend, candidate=who.candidate, rank=who.rank)
            site = Site(boundary.name, problem, case.inputs, case.output, boundary.weights, storage)
            return Entrant(row, partial(candidate.bind, site))

        return self.bench.measure(case, (entrant(*pair) for pair in field), rule, width)

    def offers(self, backend: str, boundary: Boundary) -> list[tuple[Finalist, Candidate]]:
        candidates = self.toolbox.candidates(
            backend, boundary.problem(self.task.job.batch, self.task.job.math)
        )
        return [(Finalist(backend, each.name, rank), each) for rank, each in enumerate(candidates)]

    def where(self, boundary: str) -> str:
        return self.toolbox.where(boundary, self.task.job.batch, self.task.job.math)


def in_workshop(do: Callable[[Workshop], None], task: Task, link: Link) -> None:
    do(Workshop.open(task, link))
