"""The tuned picks of a model, and those that a size which was not tuned borrows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import log

from tunebench.frontends.network import Workload
from tunebench.ir.graph import Graph
from tunebench.lowering.eight_bit import Readers
from tunebench.plan.file import Step

LENGTH_WEIGHT = 0.25
"""Products care only for the count of rows. Attention and convolutions care for the shape too."""


@dataclass(frozen=True)
class Tuned:
    """A plan's steps for one batch size."""

    steps: Sequence[Step]
    median_ms: float

    @property
    def has_scales(self) -> bool:
        return any(step.scale for step in self.steps)


Picks = Mapping[Workload, Mapping[int, Tuned]]
"""By workload and batch size."""


def _nearest(picks: Picks, extent: int, batch: int) -> tuple[Workload, int] | None:
    def distance(tuned: tuple[Workload, int]) -> float:
        stretch = tuned[0].extent / extent
        return abs(log(stretch * tuned[1] / batch)) + LENGTH_WEIGHT * abs(log(stretch))

    sizes = [(workload, size) for workload, by_size in picks.items() for size in by_size]
    return min(sizes, key=distance, default=None)


def nearest_steps(picks: Picks, extent: int, batch: int) -> Sequence[Step]:
    """Those tuned for the most similar work. They name kernels, which fit other sizes too."""
    found = _nearest(picks, extent, batch)
    return picks[found[0]][found[1]].steps if found else ()


def outgrows(picks: Picks, extent: int, batch: int) -> bool:
    """Whether this is over twice the work that the nearest steps were tuned for."""
    found = _nearest(picks, extent, batch)
    return found is not None and extent * batch > 2 * found[0].extent * found[1]


def borrowed_steps(
    picks: Picks, graphs: Mapping[Workload, Graph], graph: Graph, extent: int, batch: int
) -> Sequence[Step]:
    """The nearest, with only the scales of tensors that `graph` has too. `graphs` are the tuned."""
    if not (found := _nearest(picks, extent, batch)):
        return ()
    workload, size = found
    if not (tuned := picks[workload][size]).has_scales:
        return tuned.steps
    ours, theirs = Readers(graph), Readers(graphs[workload])
    return [
        replace(x, scale=None)
        if x.scale and not ours.is_same_tensor(x.boundaries[0], theirs)
        else x
        for x in tuned.steps
    ]
