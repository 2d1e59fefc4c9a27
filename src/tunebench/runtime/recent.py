"""Keeps what was built for the sizes that arrived last, within a bound on its memory."""

from collections.abc import Hashable
from typing import TypeVar

from tunebench.ir.graph import Graph

T = TypeVar("T")

FEWEST_KEPT, KEPT_BYTES = 32, 256 << 20
"""Text arrives at a hundred lengths and more, and to bind one again costs a hundred calls."""
BOUNDARY_BYTES = 16 << 10
"""A generous guess at a boundary's objects, and at its node in a CUDA graph."""


def _own_bytes(graph: Graph) -> int:
    """What no other size shares, such as a bias for each pair of positions."""
    tables = (each.weights.data[name] for each in graph.boundaries for name in each.variants)
    return sum(4 * table.size for table in tables) + BOUNDARY_BYTES * len(graph.boundaries)


class RecentlyUsed(dict[Hashable, T]):
    """The most recently used comes last."""

    def __init__(self) -> None:
        self._bytes: dict[Hashable, int] = {}

    def use(self, key: Hashable) -> T | None:
        if found := self.pop(key, None):
            self[key] = found
        return found

    def add(self, key: Hashable, value: T, graph: Graph) -> None:
        """`value` was built for `graph`. The oldest make room for it."""
        self._bytes = {each: self._bytes[each] for each in self} | {key: _own_bytes(graph)}
        self[key], excess = value, sum(self._bytes.values()) - KEPT_BYTES
        while excess > 0 and len(self) > FEWEST_KEPT:
            del self[oldest := next(iter(self))]
            excess -= self._bytes[oldest]
