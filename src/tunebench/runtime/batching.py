"""Splits any number of items into the batch sizes that a plan has, within a byte budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from tunebench.errors import DoesNotFitError
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.runtime.memory import block_bytes, place_tensors

PORT_COPIES = 3
"""An input or output is held once for the batch that computes, and once for each in transit."""


def split_batch(items: int, cost_by_size: Mapping[int, float]) -> list[int]:
    """The cheapest sizes that cover `items`, largest first. Only the last may be partly empty."""
    best_value = min(cost_by_size, key=lambda size: cost_by_size[size] / size)
    whole = max(0, items - 2 * max(cost_by_size)) // best_value
    rest = _cheapest(items - whole * best_value, tuple(cost_by_size.items()))
    return sorted([*[best_value] * whole, *rest], reverse=True)


@cache
def _cheapest(items: int, costs: tuple[tuple[int, float], ...]) -> tuple[int, ...]:
    # For each count: its lowest cost, and the size that comes last on the way to it.
    best = [(0.0, 0)]
    for count in range(1, items + 1):
        best.append(min((best[max(0, count - size)][0] + cost, size) for size, cost in costs))
    sizes = []
    while items > 0:
        sizes.append(best[items][1])
        items -= sizes[-1]
    return tuple(sizes)


def split_evenly(items: int, most: int) -> list[int]:
    return [min(most, items - start) for start in range(0, items, most)]


@dataclass
class ByteBudget:
    """The device memory that one batch may take, beside the weights."""

    nbytes: int
    math: Math
    _item_bytes: dict[str, int] = field(default_factory=dict)

    def item_bytes(self, graph: Graph) -> int:
        if graph.structure not in self._item_bytes:
            ports = (port.tensor.layout(1, self.math) for port in (*graph.inputs, graph.output))
            inner = block_bytes(place_tensors(graph, 1, self.math))
            self._item_bytes[graph.structure] = inner + PORT_COPIES * sum(p.nbytes for p in ports)
        return self._item_bytes[graph.structure]

    def most_items(self, graph: Graph) -> int:
        return self.nbytes // self.item_bytes(graph)

    def require_one(self, graph: Graph) -> int:
        """The most items of a batch, which must be at least one."""
        if not (most := self.most_items(graph)):
            raise DoesNotFitError(
                f"One item of shape {list(graph.inputs[0].shape)} needs "
                f"{self.item_bytes(graph):,} bytes, and a batch may take {self.nbytes:,}. Raise "
                "batch_bytes or fill_ratio, free some memory, or pass a smaller input."
            )
        return most
