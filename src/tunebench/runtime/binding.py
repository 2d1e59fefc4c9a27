"""All that follows from the shapes and types of a call's arguments, worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from operator import itemgetter
from typing import Any

from tunebench.devices.interop import ArrayLibrary, to_host, type_name
from tunebench.errors import InputError
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array, ElementType
from tunebench.ir.results import decoded
from tunebench.runtime.arguments import Check, Match, checked_out, count_items, value_checks
from tunebench.runtime.packed_calls import Packer
from tunebench.runtime.sizes import Sizes

HALVES: tuple[ElementType, ...] = ("float16", "bfloat16")


@dataclass(frozen=True)
class BoundCall:
    graph: Graph
    workload: Workload
    places: tuple[int, ...]
    """Where each input is among the arguments, which `defaults` follow."""
    defaults: tuple[Any, ...]
    checks: Sequence[tuple[int, Check]]
    casts: Sequence[tuple[int, ElementType]]
    """The device inputs that are of another type than the kernels read."""
    count: int
    batches: Sequence[slice]
    item_bytes: Sequence[int]
    """Of the inputs, and then the output."""
    packer: Packer | None
    """Where the call may run on its real tokens alone. It must if the graph has only ports."""
    token_types: int | None
    """The place of those that the model can take, and that this graph takes to be all 0."""

    @cached_property
    def result_shape(self) -> Shape:
        return self.count * self.graph.output.rows, *self.graph.output.shape

    @cached_property
    def is_one_launch(self) -> bool:
        """Whether device arrays need no look, no cast and no more than one batch."""
        looks = self.checks or self.token_types is not None or self.graph.tail
        return len(self.batches) == 1 and not (looks or self.casts)

    @cached_property
    def _is_the_output(self) -> bool:
        results = self.graph.results
        return not (results[1:] or self.graph.needs_decoding) and all(x.size for x in results)

    @cached_property
    def ports_among(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """Picks the inputs and the output from the arguments, their defaults and the result."""
        return itemgetter(*self.places, -1)

    def in_order(self, arrays: Sequence[Any]) -> list[Any]:
        """An array for each of the graph's inputs."""
        given = *arrays, *self.defaults
        return [given[place] for place in self.places]

    def result_in(self, out: Any, library: ArrayLibrary) -> Any:
        """The caller's `out`, as the library's array."""
        if self.graph.tail:
            raise InputError("The size of this model's output depends on the data. Drop out.")
        if self.graph.results[1:]:
            raise InputError("out takes one array, and this model has several outputs. Drop it.")
        shape, element = self.result_shape, "float32"
        for only in self.graph.results:
            shape, element = (self.count * only.rows, *only.shape), only.element
        return checked_out(out, shape, element, library)

    def check_indices(self, result: Array) -> None:
        """Only on the host, since to look at a device array would stall its stream."""
        if self.graph.index_checks and (place := round(result[:, -1].max(initial=0))):
            raise InputError(
                f"On these inputs, the model's {self.graph.index_checks[place - 1]} meets an "
                "index that is out of range. Check the inputs that it is computed from."
            )

    def arrays_in(self, result: Any, library: ArrayLibrary) -> list[Any]:
        """The model's outputs in their own types, from the float32 that its graph gave."""
        if self._is_the_output:
            return [result]
        by_item = result.reshape(self.count, prod(self.graph.output.tensor.shape))
        return decoded(self.graph.results, by_item, library.dense, library.reinterpreted)

    def outputs(self, result: Any, library: ArrayLibrary) -> Any:
        """The one output of a model, or a dict of its several."""
        if self._is_the_output:
            return library.for_caller(result)
        arrays = list(map(library.for_caller, self.arrays_in(result, library)))
        names = [each.name for each in self.graph.results]
        return dict(zip(names, arrays, strict=True)) if names[1:] else arrays[0]


def bind_call(
    sizes: Sizes,
    graph: Graph,
    workload: Workload,
    found: Match,
    arrays: Sequence[Any],
    library: ArrayLibrary,
    packer: Packer | None,
) -> BoundCall:
    count, defaults = count_items(graph.inputs, found.shapes), found.defaults
    checks = value_checks(graph.inputs, found, arrays, library.on_host)
    batches = sizes.batches(graph, workload, count, library.on_host) if graph.boundaries else []
    if not library.on_host:
        defaults = tuple(library.dense(library.view(each)) for each in defaults)
        for each in defaults:
            to_host(each)  # Waits for it, since later calls may read it on any stream.
    types = [type_name([*arrays, *defaults][place]) for place in found.places]
    if sizes.device.kind == "cuda":
        graph = reading_halves(graph, types)
    casts = [
        (place, element)
        for place, port in enumerate(graph.inputs)
        if (element := port.tensor.element) and element != types[place]
    ]
    item_bytes = sizes.budget.port_bytes(graph)
    token_types = None if sizes.graph.token_types is None else found.unused_types
    arguments = found.places, defaults, checks, casts
    return BoundCall(graph, workload, *arguments, count, batches, item_bytes, packer, token_types)


def reading_halves(graph: Graph, types: Sequence[str]) -> Graph:
    """The graph with its inputs in these half types, where their readers take any type."""
    strict = {
        x.name
        for each in graph.boundaries
        if not isinstance(each.op, ops.ChannelsLast | ops.Map)
        for x in each.inputs
    }
    halves = {
        port.tensor.name: half
        for port, given in zip(graph.inputs, types, strict=True)
        for half in HALVES
        if given == half and port.tensor.element == "float32" and port.tensor.name not in strict
    }
    if not halves:
        return graph

    def swapped(x: Tensor) -> Tensor:
        return replace(x, element=halves.get(x.name, x.element))

    return replace(
        graph,
        inputs=tuple(replace(p, tensor=swapped(p.tensor)) for p in graph.inputs),
        boundaries=tuple(
            replace(b, inputs=tuple(map(swapped, b.inputs))) for b in graph.boundaries
        ),
    )
