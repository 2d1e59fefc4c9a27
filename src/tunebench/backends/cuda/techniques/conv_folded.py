"""Sees several narrow pixels of a row as one wide pixel, and asks the other techniques again.

No memory moves. An image of a few channels then has pixels that the copy engine and the tensor
cores take whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import gcd

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import techniques
from tunebench.backends.cuda.patches import VECTOR_BYTES
from tunebench.backends.cuda.tiling import Product, Proposal, Wanted
from tunebench.devices.base import Launch
from tunebench.devices.launches import ceil_div
from tunebench.ir import ops
from tunebench.ir.precision import zero_padded
from tunebench.ir.problem import Problem


@dataclass(frozen=True)
class Folding:
    problem: Problem
    """The same sums over the same memory, with a stride of 1 along the rows."""
    zeros: tuple[tuple[int, int], ...]
    """For each output pixel that joins a wide one, those before and after its filter rows."""

    @classmethod
    def of(cls, op: ops.Conv, problem: Problem) -> "Folding | None":
        (batch, height, width, channels), (down, across) = problem.x.shape, op.stride
        outputs = VECTOR_BYTES // gcd(VECTOR_BYTES, across * channels * problem.x.element_bytes)
        inputs, out_width = outputs * across, problem.output.shape[2]
        left = ceil_div(op.padding[1], inputs)
        # Both sides have the same padding, so the window takes up whatever that leaves over.
        window = width // inputs + 2 * left - out_width // outputs + 1
        starts = (left * inputs - op.padding[1] + n * across for n in range(outputs))
        zeros = tuple((start, window * inputs - start - op.window[1]) for start in starts)
        if width % inputs or out_width % outputs or zeros[-1][1] < 0 or left >= window:
            return None
        if op.window[0] == down and op.padding[0] == height % down == 0:
            batch, height, down = batch * height // down, down, 1  # A row of patches is an item.
        geometry = (op.window[0], window), (down, 1), (op.padding[0], left)
        wide = ops.Conv(outputs * op.channels, *geometry, op.activation)
        x = replace(problem.x, shape=(batch, height, width // inputs, inputs * channels))
        return cls(Problem.derive(wide, (x,), problem.output.element, problem.math), zeros)

    def bind(self, candidate: Candidate, site: Site) -> Launch:
        weight, bias = site.weights["weight"], site.weights["bias"]
        shifted = [zero_padded(weight, ((0, 0), (0, 0), each, (0, 0))) for each in self.zeros]
        weights = {"weight": np.concatenate(shifted), "bias": np.tile(bias, len(shifted))}
        return candidate.bind(site.part("folded", self.problem, site.inputs, site.output, weights))


def propose(product: Product) -> Iterator[Proposal]:
    op, problem = product.problem.op, product.problem
    if (
        not isinstance(op, ops.Conv)
        or not product.wanted.may_start("folded_")
        or not problem.precision.tensor_cores
        or problem.x.shape[-1] * problem.x.element_bytes >= VECTOR_BYTES
        or op.pool > 1
        or problem.inputs[1:]
        or not (folding := Folding.of(op, problem))
    ):
        return
    wanted = Wanted(product.wanted.name.removeprefix("folded_"))
    for technique in techniques.MODULES:
        for proposal in technique.propose(Product(folding.problem, product.target, wanted)):
            inner = proposal.candidate
            outer = replace(inner, name=f"folded_{inner.name}", bind=partial(folding.bind, inner))
            yield replace(proposal, candidate=outer)
