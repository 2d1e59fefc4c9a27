"""What a job's child process does on its device."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec
from threadpoolctl import threadpool_limits

from tunebench.backends import backends_on
from tunebench.backends.base import Candidate, Site, Storage
from tunebench.devices.base import Device, Launch
from tunebench.devices.cards import Card
from tunebench.devices.opening import open_device
from tunebench.errors import ExecutionError, HostBusyError, NoKernelError
from tunebench.graph.graph import WHOLE_MODEL, Boundary, Graph
from tunebench.graph.precision import ERROR_LIMITS
from tunebench.host.fingerprint import drop_tf32_overrides
from tunebench.host.guards import ADVICE
from tunebench.host.sensors import Sensors
from tunebench.ledger.rows import PLAN_BACKEND, Job, Row
from tunebench.measure.answers import Question
from tunebench.measure.bench import Bench, Entrant
from tunebench.measure.case import Case
from tunebench.measure.inspection import inspector_for
from tunebench.measure.race import StoppingRule
from tunebench.measure.supervisor import Link
from tunebench.pipeline.quiet import guard_of
from tunebench.pipeline.run import Run
from tunebench.pipeline.survey import open_graph
from tunebench.runtime.program import Assembler, Toolbox
from tunebench.tuning.confirmation import Finalist, Shortlist, contending_plans, picks_of
from tunebench.tuning.plan import Step

SEARCH = {"cuda": StoppingRule(0.01, cap_s=0.02), "cpu": StoppingRule(0.03, cap_s=0.05)}
FINAL = {"cuda": StoppingRule(0.003, cap_s=0.05, fewest=12), "cpu": StoppingRule(0.02, cap_s=0.15)}
WHOLE = {"cuda": StoppingRule(0.002, cap_s=0.5, fewest=30), "cpu": StoppingRule(0.02, cap_s=1.5)}


@dataclass(frozen=True)
class Task:
    run: Run
    job: Job
    card: Card | None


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
        _, _, graph = open_graph(settings.model(task.job.model))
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
        return f"boundary {boundary} at batch {self.task.job.batch} in {self.task.job.math}"


def measure(task: Task, link: Link) -> None:
    measure_in(Workshop.open(task, link))


def measure_in(shop: Workshop) -> None:
    backend, start = shop.task.job.backend, time.perf_counter()
    shop.toolbox.backend(backend)
    opening_ms = 1e3 * (time.perf_counter() - start)
    for group in shop.unfinished():
        try:
            field = shop.offers(backend, group[0])
            rows = (
                shop.race(group, field, SEARCH[shop.device.kind], shop.task.run.settings.candidates)
                if field
                else []
            )
        except ExecutionError as error:
            error.where = shop.where(group[0].name)
            raise
        reason = f"the {backend} backend has no candidate for {type(group[0].op).__name__}"
        declined = Row(group[0].name, backend, None, "unsupported", reason, [b.name for b in group])
        shop.deliver([replace(row, backend_setup_ms=opening_ms) for row in rows or [declined]])


def confirm(shortlist: Shortlist, task: Task, link: Link) -> None:
    confirm_in(Workshop.open(task, link), shortlist)


def confirm_in(shop: Workshop, shortlist: Shortlist) -> None:
    for group in shop.unfinished():
        shop.deliver(_final(shop, group, shortlist.finalists.get(group[0].name, [])))
    if not shop.link.has_delivered(WHOLE_MODEL):
        order = [boundary.name for boundary in shop.graph.boundaries]
        shop.deliver(
            _whole_model(
                shop,
                contending_plans(shop.link.progress.rows, order, shop.task.job.math, shortlist),
            )
        )


def _final(shop: Workshop, group: list[Boundary], finalists: list[Finalist]) -> list[Row]:
    rule, field = FINAL[shop.device.kind], []
    for backend in dict.fromkeys(finalist.backend for finalist in finalists):
        offered = {who.candidate: candidate for who, candidate in shop.offers(backend, group[0])}
        field += [
            (who, offered[who.candidate])
            for who in finalists
            if who.backend == backend and who.candidate in offered
        ]
    rows = shop.race(group, field, rule) if field else []
    if not finalists:  # Only the library was measured, and it has nothing for this boundary.
        rows = shop.race(group, shop.offers(shop.toolbox.allowed[0], group[0]), rule, width=1)
    if not any(row.status == "ok" for row in rows):
        why = f" {rows[0].candidate} was rejected: {rows[0].reason}." if rows else ""
        raise NoKernelError(
            f"No kernel runs {shop.where(group[0].name)}.{why} Try another math or backend."
        )
    return rows


def _whole_model(shop: Workshop, plans: dict[str, list[Step]]) -> list[Row]:
    job, graph = shop.task.job, shop.graph
    case = Case(
        Question.of_model(graph), shop.device, job.batch, job.math, ERROR_LIMITS[job.math].model
    )
    assembler = Assembler(graph, job.batch, job.math, shop.toolbox, Storage(shop.device))
    flops = sum(boundary.problem(job.batch, job.math).flops for boundary in graph.boundaries)
    traffic = sum(boundary.traffic(job.batch, job.math) for boundary in graph.boundaries)

    def bind(steps: list[Step]) -> Launch:
        program = assembler.assemble(steps, case.inputs, case.output)
        if program.gone:
            raise NoKernelError(
                f"{program.gone[0].candidate} no longer binds at {program.gone[0].boundaries[0]}."
            )
        return program.launch

    # Plans with the same steps are one program, which is timed once.
    twin = {
        name: next(n for n, other in plans.items() if picks_of(other) == picks_of(steps))
        for name, steps in plans.items()
    }
    entrants = [
        Entrant(
            Row(WHOLE_MODEL, PLAN_BACKEND, name, flops=flops, bytes=traffic),
            partial(bind, plans[name]),
        )
        for name in dict.fromkeys(twin.values())
    ]
    rule = WHOLE[shop.device.kind]
    rows = {row.candidate: row for row in shop.bench.measure(case, entrants, rule)}
    return [
        replace(rows[twin[name]], candidate=name, steps=msgspec.json.encode(steps).decode())
        for name, steps in plans.items()
    ]
