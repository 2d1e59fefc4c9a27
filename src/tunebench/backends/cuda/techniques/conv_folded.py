"""Sees several pixels of a row as one wide pixel, and asks the other techniques again.

No memory moves. An input or an output of a few channels, or of an odd number of them, then has
pixels that the copy engine and the tensor cores take whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, lcm, prod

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

WIDEST_FOLDED = 256
"""Channels on the narrower side. Only small layers can spare the arithmetic that it adds."""


def _to_whole_vectors(nbytes: int) -> int:
    return VECTOR_BYTES // gcd(VECTOR_BYTES, nbytes)


@dataclass(frozen=True)
class Folding:
    problem: Problem
    """The same sums over the same memory, with a stride of 1 along the rows."""
    zeros: tuple[tuple[int, int], ...]
    """For each output pixel that joins a wide one, those before and after its filter rows."""

    @classmethod
    def of(cls, op: ops.Conv, product: Product) -> "Folding | None":
        problem, (down, across) = product.problem, op.stride
        (batch, height, width, channels), (_, out_width) = product.shape, product.out_size
        pixel_bytes = channels * product.element_bytes
        out_bytes = op.channels * min(product.element_bytes, problem.output.element_bytes)
        if not (pixel_bytes % VECTOR_BYTES or out_bytes % VECTOR_BYTES):
            return None
        outputs = lcm(_to_whole_vectors(across * pixel_bytes), _to_whole_vectors(out_bytes))
        # A wide pixel must not span two items, or an infinity in one would spoil the other.
        spans_items = prod(problem.output.shape[1:3]) % outputs
        if spans_items or outputs * min(channels, op.channels) > WIDEST_FOLDED:
            return None
        inputs = outputs * across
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
        y_shape = batch, *wide.output_shape(x.shape[1:])
        residuals = (replace(each, shape=y_shape) for each in problem.inputs[1:])
        folded = Problem.derive(wide, (x, *residuals), problem.output.element, problem.math)
        return cls(folded, zeros)

    def bind(self, candidate: Candidate, site: Site) -> Launch:
        weight, bias = site.weights["weight"], site.weights["bias"]
        shifted = [zero_padded(weight, ((0, 0), (0, 0), each, (0, 0))) for each in self.zeros]
        weights = {"weight": np.concatenate(shifted), "bias": np.tile(bias, len(shifted))}
        label = f"folded as {self.zeros}"
        return candidate.bind(site.part(label, self.problem, site.inputs, site.output, weights))


def propose(product: Product) -> Iterator[Proposal]:
    op, problem = product.problem.op, product.problem
    if (
        not isinstance(op, ops.Conv)
        or not product.wanted.may_start("folded_")
        or not problem.precision.tensor_cores
        or op.pool > 1
        or not (folding := Folding.of(op, product))
    ):
        return
    wanted = Wanted(product.wanted.name.removeprefix("folded_"))
    for technique in techniques.MODULES:
        for proposal in technique.propose(Product(folding.problem, product.target, wanted)):
            inner = proposal.candidate
            outer = replace(inner, name=f"folded_{inner.name}", bind=partial(folding.bind, inner))
            yield replace(proposal, candidate=outer)
