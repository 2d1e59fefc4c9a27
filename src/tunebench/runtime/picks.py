"""The tuned picks of a model, and those that a size which was not tuned borrows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import log

from tunebench.frontends.network import Workload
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


def nearest_steps(picks: Picks, extent: int, batch: int) -> Sequence[Step]:
    """Those tuned for the most similar work. They name kernels, which fit other sizes too."""

    def distance(tuned: tuple[Workload, int]) -> float:
        stretch = tuned[0].extent / extent
        return abs(log(stretch * tuned[1] / batch)) + LENGTH_WEIGHT * abs(log(stretch))

    sizes = [(workload, size) for workload, by_size in picks.items() for size in by_size]
    if not sizes:
        return ()
    workload, size = min(sizes, key=distance)
    return picks[workload][size].steps
