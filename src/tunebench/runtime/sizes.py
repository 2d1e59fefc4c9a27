"""A loaded model at every size: its graphs, its batches and their executables."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from tunebench.backends.base import Storage
from tunebench.errors import ConfigError, InputError, InvalidGeometryError, OutOfMemoryError
from tunebench.frontends.network import Network, Workload
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Math
from tunebench.packs.network import PackNetwork
from tunebench.runtime.batching import ByteBudget, overlapping_size, split_evenly
from tunebench.runtime.executable import Executable, ExecutableCache
from tunebench.runtime.picks import Tuned, borrowed_steps
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.recent import RecentlyUsed

LARGEST_UNTUNED_BATCH = {"cuda": 32, "cpu": 8}


@dataclass(frozen=True)
class LoadedPlan:
    """What runs at one workload, as `load` has decided it."""

    network: Network
    backends: OpenBackends
    math: Math
    """Of the activations and of default steps. A tuned step has its own."""
    workload: Workload = field(default_factory=Workload)
    tuned: Mapping[int, Tuned] = field(default_factory=dict)
    strict: bool = False


class Sizes:
    def __init__(self, plans: Sequence[LoadedPlan], storage: Storage, budget: ByteBudget) -> None:
        """The plans share their network, backends and precision. The first leads."""
        lead = plans[0]
        self.network, self.budget, self.device = lead.network, budget, lead.backends.device
        self.executables = ExecutableCache(lead.backends, storage, budget, lead.strict)
        self.workload = self.network.complete(lead.workload)
        self.graphs: dict[Workload, Graph] = {}
        """Of the plans."""
        self._recent = RecentlyUsed[Graph]()
        self.picks: dict[Workload, dict[int, Tuned]] = {}
        """Those of the batch sizes that are within the budget."""
        self._scaled: dict[Workload, dict[int, Tuned]] = {}
        """Those with scales, at any batch size. Default steps have none, so cannot stand in."""
        for plan in plans:
            workload = self.network.complete(plan.workload)
            graph = self.graphs[workload] = self._checked(self.network.graph(workload))
            most = budget.most_items(graph)
            self.picks[workload] = {size: x for size, x in plan.tuned.items() if size <= most}
            self._scaled[workload] = {size: x for size, x in plan.tuned.items() if x.has_scales}
        self.graph = self.graphs[self.workload]
        if not isinstance(self.network, PackNetwork):  # Those were checked as they were packed.
            steps = (step for each in lead.tuned.values() for step in each.steps)
            self.graph.check_weights({lead.math, *(step.math for step in steps)})

    def _checked(self, graph: Graph) -> Graph:
        graph.require_own(self.network.checkpoint.origin)
        return graph

    def prepare(self, may_fail: bool) -> None:
        """Builds the tuned executables, the largest first so that the others fit in its memory."""
        tuned = [(self.graphs[w], w, size) for w, sizes in self.picks.items() for size in sizes]
        for each in sorted(tuned, key=lambda each: -each[2] * self.budget.item_bytes(each[0])):
            with suppress(*[OutOfMemoryError] * may_fail):  # A call tries again.
                self.executable(*each)

    def graph_at(self, workload: Workload, make: Callable[[], Graph] | None = None) -> Graph:
        """`make` builds it in place of the front end."""
        if workload in self.graphs:
            return self.graphs[workload]
        if not (graph := self._recent.use(workload)):
            graph = make() if make else self._checked(self.network.graph(workload))
            self._recent.add(workload, graph, graph)
        return graph

    def keeps(self, workload: Workload) -> bool:
        return workload in self.graphs or workload in self._recent

    def planned(self, shapes: Sequence[Shape]) -> Workload | None:
        """The plans' workload that takes inputs of these shapes. Shapes alone cannot name some."""
        uneven = self.graph.imported and len({shape[:1] for shape in shapes}) > 1
        for workload, graph in self.graphs.items():
            any_rows = graph.batched and not uneven
            if all(
                shape[1:] == port.shape and (any_rows or shape[:1] == (port.rows,))
                for shape, port in zip(shapes, graph.inputs, strict=True)
            ):
                return workload
        return None

    def fitting(self, shapes: Sequence[Shape]) -> tuple[Graph, Workload]:
        """What inputs of these shapes ask for."""
        empty = [list(shape) for shape in shapes if 0 in shape[1:]]
        if empty and (len(empty) == len(shapes) or not self.graph.imported):
            raise InputError(f"An input of shape {empty[0]} has no elements in an item.")
        try:
            workload = self.planned(shapes) or self.network.workload_of(shapes)
            return self.graph_at(workload), workload
        except (ConfigError, InvalidGeometryError) as error:
            raise InputError(
                f"An input of shape {list(shapes[0])} does not fit. {error}"
            ) from error

    @cached_property
    def largest_batch(self) -> int:
        """Of a graph that was not tuned, if the budget allows."""
        tuned = (size for sizes in self.picks.values() for size in sizes)
        return max([LARGEST_UNTUNED_BATCH[self.device.kind], *tuned])

    def batches(self, graph: Graph, workload: Workload, count: int, from_host: bool) -> list[slice]:
        """As large as is best for each item, and smaller where that hides their transfers."""
        times = {size: each.median_ms for size, each in self.picks.get(workload, {}).items()}
        if not times:
            return split_evenly(count, min(self.budget.require_one(graph), self.largest_batch))
        most = min(times, key=lambda size: times[size] / size)
        if from_host and self.device.kind == "cuda" and 1 < count <= most:
            *inputs, output = self.budget.port_bytes(graph)
            most = overlapping_size(count, times, (sum(inputs), output))
        return split_evenly(count, most)

    def executable(self, graph: Graph, workload: Workload, size: int) -> Executable:
        if found := self.executables.find(graph, size):
            return found
        with self.executables.lock:
            tuned = graph is self.graphs.get(workload) and size in self.picks[workload]
            if tuned:
                steps = self.picks[workload][size].steps
            else:
                lenders = self.picks if any(self.picks.values()) else self._scaled
                steps = borrowed_steps(lenders, self.graphs, graph, workload.extent, size)
            found = self.executables.find(graph, size)  # Another thread may have built it.
            return found or self.executables.build(graph, size, steps, tuned)
