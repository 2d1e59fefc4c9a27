"""Splits any number of items into batches, within a byte budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from tunebench.errors import DoesNotFitError
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.runtime.memory import block_bytes, place_tensors

PORT_COPIES = 3
"""An input or output has a place beside the activations, and one for each batch in transit."""
BATCH_MS = 0.1
"""What one more batch costs the host."""


def _transfer_ms(nbytes: int) -> float:
    """From or to a NumPy array, on one thread or on several. It only decides whether to split."""
    return min(nbytes / 12e6, 0.5 + nbytes / 30e6)


def overlapping_size(items: int, ms_by_size: Mapping[int, float], nbytes: tuple[int, int]) -> int:
    """The batch size that finishes soonest, if one's transfers overlap another's compute.

    `nbytes` is what an item brings in, and what it takes out.
    """
    sizes = sorted(ms_by_size)

    def total_ms(size: int) -> float:
        compute = float(np.interp(size, sizes, [ms_by_size[each] for each in sizes]))
        transfers = [_transfer_ms(size * each) for each in nbytes]
        later = -(-items // size) - 1
        return compute + sum(transfers) + later * (max(compute, sum(transfers)) + BATCH_MS)

    return min((-(-items // parts) for parts in (1, 2, 4)), key=total_ms)


def split_evenly(items: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, items)) for start in range(0, items, most)]


@dataclass
class ByteBudget:
    """The device memory that one batch may take, beside the weights."""

    nbytes: int
    math: Math
    _item_bytes: WeakKeyDictionary[Graph, int] = field(default_factory=WeakKeyDictionary)

    def port_bytes(self, graph: Graph) -> list[int]:
        """Of one item's inputs, and then its output."""
        return [port.tensor.layout(1, self.math).nbytes for port in (*graph.inputs, graph.output)]

    def item_bytes(self, graph: Graph) -> int:
        if graph not in self._item_bytes:
            inner = block_bytes(place_tensors(graph, 1, self.math))
            self._item_bytes[graph] = inner + PORT_COPIES * sum(self.port_bytes(graph))
        return self._item_bytes[graph]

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
