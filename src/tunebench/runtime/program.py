"""Binds a plan's steps to memory, which gives one launch for the whole model."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice

from tunebench.backends import DEFAULT_ORDER, backend_class, prefers_own_kernels
from tunebench.backends.base import Backend, Candidate, MemoryUse, Site, Storage
from tunebench.devices.base import Buffer, Device, Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.errors import ExecutionError, NoKernelError, UnimplementedError
from tunebench.ir.graph import Boundary, Graph, Tensor
from tunebench.ir.ops import Attention
from tunebench.ir.precision import Math
from tunebench.ir.problem import Layout, Problem
from tunebench.plan.file import Step
from tunebench.runtime.conversions import conversions
from tunebench.runtime.memory import Placement, block_bytes, place_tensors
from tunebench.runtime.stepping import EVERY_STEP, State

KEPT_PROBLEMS = 512


def _technique(candidate: str) -> str:
    """A candidate's name, up to its first size."""
    return re.split(r"\d", candidate, maxsplit=1)[0]


@dataclass
class OpenBackends:
    """The backends that may be used on one device. Each is opened when it is first needed."""

    device: Device
    allowed: Sequence[str]
    library_first: bool = False
    """Whether the caller asked for the libraries wherever they have a candidate."""
    has_code: Callable[[Candidate], bool] = lambda _: True
    """False for one whose kernels are not in a pack, on a machine that cannot compile them."""
    refits_products: bool = True
    """False for a pack, which has the tiles of its picks at hand and no others."""
    opened: dict[str, Backend] = field(default_factory=dict)
    _offers: dict[Hashable, list[Candidate]] = field(default_factory=dict)

    def backend(self, name: str) -> Backend:
        if name not in self.opened:
            self.opened[name] = backend_class(name)(self.device)
        return self.opened[name]

    def _kept(self, key: Hashable, make: Callable[[], Iterable[Candidate]]) -> list[Candidate]:
        if key not in self._offers:
            if len(self._offers) >= KEPT_PROBLEMS:
                del self._offers[next(iter(self._offers))]
            self._offers[key] = list(make())
        return self._offers[key]

    def candidates(self, backend: str, problem: Problem) -> list[Candidate]:
        return self._kept((backend, problem), lambda: self.backend(backend).candidates(problem))

    def _named(self, step: Step, problem: Problem) -> list[Candidate]:
        make = partial(self.backend(step.backend).named, problem, step.candidate)
        return self._kept((*step.name, problem), make)

    def borrowed(self, graph: Graph, batch: int, planned: Mapping[str, Step]) -> dict[str, Step]:
        """Steps that were tuned at another size, as they are to run at this one."""
        steps = dict(planned)
        for each in graph.boundaries:
            refits = self.refits_products or isinstance(each.op, Attention)
            if refits and (step := steps.get(each.name)) and step.backend in self.allowed:
                problem = each.problem(batch, step.math)
                name = self.backend(step.backend).refitted(problem, step.candidate)
                steps[each.name] = step if name == step.candidate else replace(step, candidate=name)
        return steps

    def where(self, boundary: str, batch: int, math: Math) -> str:
        """Names a place for an error message."""
        target = getattr(self.device, "target", None)
        tier = f" on tier sm{target.tier}" if target else ""
        return f"boundary {boundary} at batch {batch} in {math}{tier}"

    def prefers_own(self, problem: Problem) -> bool:
        """Whether the default is one of our own kernels, even where a library has a candidate."""
        target = getattr(self.device, "target", None)
        return not self.library_first and prefers_own_kernels(problem, target)

    def options(self, problem: Problem, step: Step | None) -> Iterator[tuple[str, Candidate]]:
        """The best first. Those with no code come last, for the error that names it."""
        put_off = []
        for option in self._ranked(problem, step):
            if self.has_code(option[1]):
                yield option
            else:
                put_off.append(option)
        yield from put_off

    def _ranked(self, problem: Problem, step: Step | None) -> Iterator[tuple[str, Candidate]]:
        """The step's candidate, or else the likest of its backend, and then the defaults."""
        if step and step.backend in self.allowed:
            yield from ((step.backend, x) for x in self._named(step, problem))
            offered = self.candidates(step.backend, problem)
            yield from ((step.backend, x) for x in offered if x.name == step.candidate)
            technique = _technique(step.candidate)
            yield from ((step.backend, x) for x in offered if _technique(x.name) == technique)
        for backend in dict.fromkeys([*["cuda"] * self.prefers_own(problem), *DEFAULT_ORDER]):
            if backend in self.allowed:
                yield from ((backend, each) for each in self.candidates(backend, problem))


@dataclass(frozen=True)
class BoundStep:
    backend: str
    candidate: str
    math: Math
    launch: Launch
    memory: MemoryUse


@dataclass(frozen=True)
class Program:
    """A whole model at one batch size, with every step bound to its memory."""

    one_pass: Launch
    """Each boundary once."""
    state: State
    steps: Mapping[str, BoundStep]
    """What was really bound, by boundary."""
    gone: Mapping[str, str]
    """The planned candidates that no longer exist, by boundary. Defaults run instead."""
    memory_bytes: int
    """What it would hold alone: all but its inputs."""

    @property
    def launch(self) -> Launch:
        return self.state.over(EVERY_STEP, self.one_pass)

    @cached_property
    def constants(self) -> frozenset[Hashable]:
        """The keys of those that it uses in its storage."""
        return frozenset(key for step in self.steps.values() for key in step.memory.constants)

    def recorded(self) -> Launch:
        """The cheapest way to repeat `launch`: on a GPU, one CUDA graph for each step."""
        return self.state.over(EVERY_STEP, self.state.device.record(self.one_pass))


@dataclass
class ProgramBuilder:
    """Makes programs that share their ports, their memory and the steps they have in common."""

    graph: Graph
    batch: int
    math: Math
    """Of the ports and of default steps. No step may store activations in a wider type."""
    backends: OpenBackends
    storage: Storage
    inputs: Sequence[Buffer]
    output: Buffer
    block: Buffer | None = None
    """Memory for the tensors between the ports, if it is not to allocate its own."""
    _bound: dict[Hashable, BoundStep] = field(default_factory=dict)

    @cached_property
    def _placements(self) -> dict[str, Placement]:
        return place_tensors(self.graph, self.batch, self.math)

    @cached_property
    def _buffers(self) -> dict[str, Buffer]:
        block = self.block or self.backends.device.allocate(block_bytes(self._placements))
        ports = zip(
            (*self.graph.inputs, self.graph.output), (*self.inputs, self.output), strict=True
        )
        inner = {name: block.part(at.offset, at.nbytes) for name, at in self._placements.items()}
        return inner | {port.tensor.name: buffer for port, buffer in ports}

    @cached_property
    def _state(self) -> State:
        return State.of(self.graph, self.batch, self.backends.device, self._buffers)

    def compile_ahead(self, planned: Mapping[str, Step]) -> None:
        """The kernels that `assemble` will try first."""
        kernels: list[Kernel] = []
        for each in self.graph.boundaries:
            step = planned.get(each.name)
            problem = each.problem(self.batch, step.math if step else self.math)
            with suppress(ExecutionError):  # Binding it says where that is.
                for _, candidate in islice(self.backends.options(problem, step), 1):
                    kernels += candidate.kernels
        self.backends.device.compile_ahead(kernels)

    def assemble(self, planned: Mapping[str, Step], scaled: Graph | None = None) -> Program:
        """`planned` is by boundary. One with no step gets its default.

        `scaled` runs in the graph's place. None of its tensors may need more room.
        """
        boundaries = (scaled or self.graph).boundaries
        twins = {each.name for each in boundaries if each.output.twin}
        bound = [self._bind(each, planned, twins) for each in boundaries]

        # Some kernels hold only raw addresses, so the launch keeps all of the memory alive.
        def one_pass(_memory: ProgramBuilder = self) -> None:
            for each in bound:
                each.launch()

        steps = {each.name: step for each, step in zip(self.graph.boundaries, bound, strict=True)}
        gone = {
            name: asked.candidate
            for name, step in steps.items()
            if (asked := planned.get(name))
            and (asked.backend, asked.candidate) != (step.backend, step.candidate)
        }
        tensors = block_bytes(self._placements) + self.output.nbytes
        memory_bytes = tensors + MemoryUse.total(each.memory for each in bound)
        return Program(one_pass, self._state, steps, gone, memory_bytes)

    def _buffer(self, twins: Set[str], x: Tensor, layout: Layout) -> Buffer:
        """An inner tensor of a narrower type than its place's takes the start. A twin follows."""
        buffer = self._buffers[x.name]
        if x.name in twins and layout.element_bytes == 1:
            return buffer.part(layout.of("float16").nbytes, layout.nbytes)
        is_narrower = layout.nbytes < buffer.nbytes and x.name in self._placements
        return buffer.part(0, layout.nbytes) if is_narrower else buffer

    def _site(
        self, boundary: Boundary, problem: Problem, copies: Mapping[int, Problem], twins: Set[str]
    ) -> tuple[Site, list[Launch]]:
        """With the launches that first convert inputs into scratch memory."""
        layouts = [copies[n].x if n in copies else x for n, x in enumerate(problem.inputs)]
        tensors = *boundary.inputs, boundary.output
        *inputs, output = map(partial(self._buffer, twins), tensors, (*layouts, problem.output))
        memory, launches = MemoryUse(scratch=[each.output.nbytes for each in copies.values()]), []
        for slot, (place, copy) in enumerate(copies.items()):
            written, inputs[place] = inputs[place], self.storage.scratch(slot, copy.output.nbytes)
            site = Site(boundary.name, copy, (written,), inputs[place], {}, self.storage)
            launches.append(next(self.backends.options(copy, None))[1].bind(site))
        weights = boundary.weights, self.storage, boundary.variants
        return Site(boundary.name, problem, tuple(inputs), output, *weights, memory), launches

    def _bind(self, boundary: Boundary, planned: Mapping[str, Step], twins: Set[str]) -> BoundStep:
        step = planned.get(boundary.name)
        copies = conversions(boundary, planned, self.batch, self.math)
        read_twins = (x.name in twins for x in boundary.inputs)
        place = boundary.output, *copies.items(), *boundary.variants.values(), *read_twins
        if step and (key := (place, *step.name, step.math)) in self._bound:
            return self._bound[key]
        problem, declined = boundary.problem(self.batch, step.math if step else self.math), ""
        where = self.backends.where(boundary.name, self.batch, problem.math)
        try:
            for backend, candidate in self.backends.options(problem, step):
                if (key := (place, backend, candidate.name, problem.math)) in self._bound:
                    return self._bound[key]
                try:
                    site, launches = self._site(boundary, problem, copies, twins)
                    launch = candidate.bind(site)
                    launch = in_order([*launches, launch]) if launches else launch
                    self._bound[key] = BoundStep(*key[1:], launch, site.memory)
                    return self._bound[key]
                except UnimplementedError as error:
                    declined = f" The last to decline: {error}."
        except ExecutionError as error:
            error.where = where
            raise
        raise NoKernelError(
            f"No kernel of {' or '.join(self.backends.allowed)} runs {where}: {boundary.op} on "
            f"{list(problem.x.shape)}.{declined} Try another math or the cpu backend."
        )
