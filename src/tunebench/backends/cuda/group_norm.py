"""Launches kernels/group_norm.cu."""

from collections.abc import Iterator
from functools import partial
from math import lcm

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, vector_width
from tunebench.backends.cuda.two_passes import TwoPasses
from tunebench.devices.launches import Argument, divisor, round_up
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

WIDEST_GRANULE = 2048
"""Of the channels that hold both whole groups and whole vectors. Shared memory bounds it."""


def passes_of(op: ops.GroupNorm, problem: Problem) -> TwoPasses:
    channels = problem.x.shape[-1]
    vector, size = vector_width(problem, channels), channels // op.groups
    if lcm(vector, size) > WIDEST_GRANULE:
        vector = vector_width(problem, size)

    def members(site: Site) -> tuple[Argument, ...]:
        weights = site.weight("scale"), site.weight("shift")
        return site.x, site.output, *weights, divisor(size), float(op.eps)

    def sums(width: int) -> int:
        return round_up(2 * width // size, vector)

    macros = {"VECTOR": vector, "LANES": 32 if size > 16 else 1, "ACTIVATION": op.activation}
    kernel = partial(kernel_for, "group_norm", problem, **macros)
    return TwoPasses(problem, kernel, vector, lcm(vector, size), sums, members)


def candidates(op: ops.GroupNorm, problem: Problem, target: Target) -> Iterator[Candidate]:
    return passes_of(op, problem).candidates(target)
