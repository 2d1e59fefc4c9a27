"""A model's batch sizes, each bound to memory of its own and recorded as one CUDA graph."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tunebench.backends.base import Storage
from tunebench.devices.base import Buffer, Launch
from tunebench.errors import PlanError, PlanWarning
from tunebench.ir.graph import Graph
from tunebench.ir.problem import Layout
from tunebench.plan.file import Step, by_boundary
from tunebench.runtime.batching import ByteBudget
from tunebench.runtime.program import BoundStep, OpenBackends, ProgramBuilder

KEPT_UNTUNED = 8


@dataclass(frozen=True)
class Executable:
    ports: Sequence[tuple[Buffer, Layout]]
    """The inputs, and then the output."""
    run: Launch
    steps: Mapping[str, BoundStep]


@dataclass
class ExecutableCache:
    """Builds executables as they are needed. It keeps the tuned ones, and the latest others."""

    backends: OpenBackends
    storage: Storage
    budget: ByteBudget
    strict: bool = False
    _first_structure: str = ""
    _tuned: dict[int, Executable] = field(default_factory=dict)
    _untuned: dict[tuple[str, int], tuple[Executable, int]] = field(default_factory=dict)

    def tuned(self, graph: Graph, size: int, steps: Sequence[Step]) -> Executable:
        if size not in self._tuned:
            self._tuned[size] = self._build(graph, size, steps)
        return self._tuned[size]

    def untuned(self, graph: Graph, size: int, borrowed: Sequence[Step] = ()) -> Executable:
        """Together they stay within the budget, so room is made before one is built.

        Steps `borrowed` from another size run wherever their candidates exist at this one.
        """
        key, nbytes = (graph.structure, size), size * self.budget.item_bytes(graph)
        if key in self._untuned:
            self._untuned[key] = self._untuned.pop(key)  # The most recently used comes last.
            return self._untuned[key][0]
        while self._untuned and (
            len(self._untuned) >= KEPT_UNTUNED
            or nbytes + sum(held for _, held in self._untuned.values()) > self.budget.nbytes
        ):
            self.backends.device.synchronize()
            del self._untuned[next(iter(self._untuned))]
        self._untuned[key] = self._build(graph, size, borrowed, tuned=False), nbytes
        return self._untuned[key][0]

    def _storage_for(self, graph: Graph) -> Storage:
        """An imported model's constants are folded at its sizes, so others cannot share them."""
        self._first_structure = self._first_structure or graph.structure
        shares = not graph.imported or graph.structure == self._first_structure
        return self.storage if shares else Storage(self.backends.device)

    def _build(
        self, graph: Graph, size: int, steps: Sequence[Step], tuned: bool = True
    ) -> Executable:
        device, math = self.backends.device, self.budget.math
        layouts = [port.tensor.layout(size, math) for port in (*graph.inputs, graph.output)]
        *inputs, output = buffers = [device.allocate(layout.nbytes) for layout in layouts]
        for buffer in inputs:
            device.fill(buffer, 0)
        builder = ProgramBuilder(
            graph, size, math, self.backends, self._storage_for(graph), inputs, output
        )
        program = builder.assemble(by_boundary(steps))
        if tuned and program.gone:
            self._report(program.gone, size)
        if device.kind == "cuda":
            program.launch()  # Libraries finish loading now, which a capture would forbid.
        ports = list(zip(buffers, layouts, strict=True))
        return Executable(ports, program.recorded(), program.steps)

    def _report(self, gone: Mapping[str, str], size: int) -> None:
        names = ", ".join([f"{lost} at {name}" for name, lost in gone.items()][:3])
        problem = (
            f"At batch {size}, {len(gone)} of the plan's candidates no longer exist ({names})."
        )
        if self.strict:
            raise PlanError(f"{problem} Tune again, or drop strict=True.")
        warnings.warn(
            f"{problem} Defaults take their place; tune again for full speed.",
            PlanWarning,
            stacklevel=7,
        )
