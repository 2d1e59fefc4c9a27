"""Binds a plan's steps to memory, which gives one launch for the whole model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tunebench.backends import DEFAULT_ORDER, backend_class
from tunebench.backends.base import Backend, Candidate, Site, Storage
from tunebench.devices.base import Buffer, Device, Launch, in_order
from tunebench.errors import ExecutionError, NoKernelError, UnimplementedError
from tunebench.graph.graph import Boundary, Graph
from tunebench.graph.precision import Math
from tunebench.graph.problem import Problem
from tunebench.runtime.memory import block_bytes, place_tensors
from tunebench.tuning.plan import Step


@dataclass
class Toolbox:
    """The backends that may be used on one device. Each is opened when it is first needed."""

    device: Device
    allowed: Sequence[str]
    opened: dict[str, Backend] = field(default_factory=dict)
    _offers: dict[tuple[str, Problem], list[Candidate]] = field(default_factory=dict)

    def backend(self, name: str) -> Backend:
        if name not in self.opened:
            self.opened[name] = backend_class(name)(self.device)
        return self.opened[name]

    def candidates(self, backend: str, problem: Problem) -> list[Candidate]:
        if (backend, problem) not in self._offers:
            self._offers[backend, problem] = list(self.backend(backend).candidates(problem))
        return self._offers[backend, problem]

    def options(self, problem: Problem, step: Step | None) -> Iterator[tuple[str, Candidate]]:
        """The step's candidate if it still exists, then the defaults in their order."""
        if step and step.backend in self.allowed:
            offered = self.candidates(step.backend, problem)
            yield from ((step.backend, each) for each in offered if each.name == step.candidate)
        for backend in DEFAULT_ORDER:
            if backend in self.allowed:
                yield from ((backend, each) for each in self.candidates(backend, problem))


@dataclass(frozen=True)
class Program:
    launch: Launch
    steps: tuple[Step, ...]
    """What was really bound."""
    gone: tuple[Step, ...]
    """The steps whose candidates no longer exist, and which run on defaults instead."""


@dataclass(frozen=True)
class Assembler:
    graph: Graph
    batch: int
    math: Math
    toolbox: Toolbox
    storage: Storage

    def assemble(self, steps: Sequence[Step], inputs: Sequence[Buffer], output: Buffer) -> Program:
        """Boundaries with no step get their default."""
        placements = place_tensors(self.graph, self.batch, self.math)
        block = self.toolbox.device.allocate(block_bytes(placements))
        buffers = {name: block.part(at.offset, at.nbytes) for name, at in placements.items()}
        buffers |= {port.tensor.name: x for port, x in zip(self.graph.inputs, inputs, strict=True)}
        buffers[self.graph.output.tensor.name] = output

        planned = {name: step for step in steps for name in step.boundaries}
        bound = [
            self._bind(each, planned.get(each.name), buffers) for each in self.graph.boundaries
        ]
        taken = {step.boundaries[0]: step for step, _ in bound}
        gone = [step for name, step in planned.items() if name in taken and taken[name] is not step]
        launch = in_order(launch for _, launch in bound)
        return Program(
            _Holding(launch, (buffers, self.storage)), tuple(taken.values()), tuple(gone)
        )

    def _bind(
        self, boundary: Boundary, step: Step | None, buffers: Mapping[str, Buffer]
    ) -> tuple[Step, Launch]:
        problem = boundary.problem(self.batch, step.math if step else self.math)
        inputs = tuple(buffers[x.name] for x in boundary.inputs)
        where = f"boundary {boundary.name} at batch {self.batch} in {problem.math}"
        if target := getattr(self.toolbox.device, "target", None):
            where += f" on tier sm{target.tier}"
        declined = ""
        try:
            for backend, candidate in self.toolbox.options(problem, step):
                site = Site(
                    boundary.name,
                    problem,
                    inputs,
                    buffers[boundary.name],
                    boundary.weights,
                    self.storage,
                )
                try:
                    launch = candidate.bind(site)
                except UnimplementedError as error:
                    declined = f" The last to decline: {error}."
                    continue
                if step and (step.backend, step.candidate) == (backend, candidate.name):
                    return step, launch
                return Step(
                    (boundary.name,), backend, candidate.name, problem.math, why="default"
                ), launch
        except ExecutionError as error:
            error.where = where
            raise
        raise NoKernelError(
            f"No kernel among {', '.join(self.toolbox.allowed)} runs {where}: {boundary.op} on "
            f"{list(problem.x.shape)}.{declined} Try another math or the cpu backend."
        )


@dataclass(frozen=True)
class _Holding:
    """A launch, and the memory that must outlive it: some kernels hold only raw addresses."""

    launch: Launch
    memory: object

    def __call__(self) -> None:
        self.launch()
