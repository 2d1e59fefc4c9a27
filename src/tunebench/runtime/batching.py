"""Splits any number of items into the batch sizes that a plan has."""

from collections.abc import Mapping
from functools import cache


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
