"""A model at each size that arrives, bound to memory and recorded as one CUDA graph."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from operator import or_

import numpy as np

from tunebench.backends.base import Storage
from tunebench.devices.base import ALIGNMENT, Addresses, Buffer, Mark, Queue, Recording
from tunebench.devices.collection import collector_paused
from tunebench.devices.launches import round_up
from tunebench.errors import PlanError, PlanWarning
from tunebench.ir.graph import Graph
from tunebench.ir.precision import numpy_type
from tunebench.ir.problem import Layout
from tunebench.plan.file import Step, by_boundary
from tunebench.runtime.batching import ByteBudget
from tunebench.runtime.call_lock import CallLock
from tunebench.runtime.memory import block_bytes, place_tensors
from tunebench.runtime.program import OpenBackends, Program, ProgramBuilder
from tunebench.runtime.recent import RecentlyUsed
from tunebench.runtime.scaled_graph import scaled_graph

VECTOR_BYTES = 16
"""Our kernels read and write this many at once, at addresses that are multiples of it."""


@dataclass(frozen=True)
class Executable:
    layouts: Sequence[Layout]
    """Of the ports: the inputs, and then the output."""
    homes: Sequence[Buffer]
    """Where a port is copied through, if the kernels cannot use the caller's memory for it."""
    program: Program
    recording: Recording
    lock: CallLock
    done: Mark
    """Follows the model's latest work. Its executables share their memory, so they take turns."""

    @cached_property
    def offsets(self) -> list[int]:
        """Where each port starts, if they lie one after another."""
        return [home.address - self.homes[0].address for home in self.homes]

    @cached_property
    def input_types(self) -> list[np.dtype]:
        return [numpy_type(layout.element) for layout in self.layouts[:-1]]

    @cached_property
    def _runs_in_place(self) -> bool:
        return len(self.recording.movable) == len(self.homes) and not self.program.state.position

    def run(self, queue: Queue, addresses: Addresses, starting: Mark | None = None) -> None:
        """On the ports at these addresses. `starting` is set once its turn has come."""
        with self.lock.bare:
            queue.wait_for(self.done)
            if starting:
                queue.set(starting)
            if self._runs_in_place and not reduce(or_, addresses) % VECTOR_BYTES:
                self.recording.move(addresses)
                queue.launch(self.recording)
            else:
                self._run_with_copies(queue, addresses)
            queue.set(self.done)

    def _run_with_copies(self, queue: Queue, addresses: Addresses) -> None:
        found_at, copied, state = list(addresses), {}, self.program.state
        for port, (address, home) in enumerate(zip(addresses, self.homes, strict=True)):
            if port not in self.recording.movable or address % VECTOR_BYTES:
                found_at[port], copied[port] = home.address, Buffer(address, home.nbytes, None)
        output = copied.pop(len(addresses) - 1, None)
        self.recording.move(tuple(found_at))
        for port, theirs in copied.items():
            queue.copy(self.homes[port], theirs)
        if state.position:
            for place in state.places:
                queue.copy(state.position, place)
                queue.launch(self.recording)
        else:
            queue.launch(self.recording)
        if output:
            queue.copy(output, self.homes[-1])


class ExecutableCache:
    """Builds executables as they are needed. It keeps the tuned ones, and the latest others.

    They share the weights, and one block of memory for their activations.
    """

    def __init__(
        self, backends: OpenBackends, storage: Storage, budget: ByteBudget, strict: bool = False
    ) -> None:
        self.backends, self.storage, self.budget, self._strict = backends, storage, budget, strict
        self.lock = CallLock(survives_fork=backends.device.kind == "cpu")
        self.done = backends.device.main_queue().new_mark(timed=False)
        self._block: Buffer | None = None
        self._tuned: dict[tuple[str, int], Executable] = {}
        self._untuned = RecentlyUsed[Executable]()

    def find(self, graph: Graph, size: int) -> Executable | None:
        key = graph.identity, size
        if found := self._tuned.get(key):
            return found
        with self.lock.bare:
            return self._untuned.use(key)

    def build(self, graph: Graph, size: int, steps: Sequence[Step], tuned: bool) -> Executable:
        """Steps that were not `tuned` at this size run wherever their candidates exist at it."""
        with self.lock, collector_paused():
            self.done.synchronize()
            before = {key: each.program.constants for key, each in self._untuned.items()}
            try:
                built = self._bind(graph, size, steps, tuned)
            finally:
                self.backends.device.main_queue().set(self.done)
            if tuned and built.program.gone:
                self._report(built.program.gone, size)
            if tuned:
                self._tuned[graph.identity, size] = built
            else:
                self._untuned.add((graph.identity, size), built, graph)
            if gone := before.keys() - self._untuned.keys():
                self._free_unused(frozenset().union(*map(before.__getitem__, gone)))
        return built

    def _free_unused(self, constants: frozenset[Hashable]) -> None:
        """Those that only executables which are gone used, such as a table for one length."""
        for each in (*self._tuned.values(), *self._untuned.values()):
            constants -= each.program.constants
        for key in constants:
            self.storage.constants.pop(key, None)

    def _room(self, nbytes: int, most: int) -> Buffer:
        """The block at least doubles as it grows, since the untuned executables go with it."""
        held = self._block.nbytes if self._block else 0
        if self._block is None or held < nbytes:
            self._untuned.clear()
            self._block = None
            self._block = self.backends.device.allocate(max(nbytes, min(2 * held, most)))
        return self._block

    def _bind(self, graph: Graph, size: int, steps: Sequence[Step], tuned: bool) -> Executable:
        device, math, planned = self.backends.device, self.budget.math, by_boundary(steps)
        graph = scaled_graph(graph, planned, math)
        planned = planned if tuned else self.backends.borrowed(graph, size, planned)
        ports = [port.tensor for port in (*graph.inputs, graph.output)]
        layouts = [tensor.layout(size, math) for tensor in ports]
        placements = place_tensors(graph, size, math)
        *starts, end = accumulate(
            (round_up(layout.nbytes, ALIGNMENT) for layout in layouts),
            initial=block_bytes(placements),
        )
        block = self._room(end, 0 if tuned else end * self.budget.most_items(graph) // size)
        *inputs, output = homes = [
            block.part(start, layout.nbytes) for start, layout in zip(starts, layouts, strict=True)
        ]
        tools = self.backends, self.storage
        builder = ProgramBuilder(graph, size, math, *tools, inputs, output, block)
        builder.compile_ahead(planned)
        program = builder.assemble(planned)
        foreign = {
            tensor.name
            for each in graph.boundaries
            if program.steps[each.name].backend != "cuda"
            for tensor in (*each.inputs, each.output)
        }
        if foreign and device.kind == "cuda":
            for buffer in inputs:
                device.fill(buffer, 0)
            program.launch()  # Libraries finish loading now, which a capture would forbid.
        own = {port: homes[port] for port, x in enumerate(ports) if x.name not in foreign}
        recording = device.record_movable(program.one_pass, own)
        return Executable(layouts, homes, program, recording, self.lock, self.done)

    def _report(self, gone: Mapping[str, str], size: int) -> None:
        names = ", ".join([f"{lost} at {name}" for name, lost in gone.items()][:3])
        problem = (
            f"At batch {size}, {len(gone)} of the plan's candidates no longer exist ({names})."
        )
        if self._strict:
            raise PlanError(f"{problem} Tune again, or drop strict=True.")
        warnings.warn(
            f"{problem} Defaults take their place; tune again for full speed.",
            PlanWarning,
            stacklevel=6,
        )
