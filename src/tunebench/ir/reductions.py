"""Reductions and norms of values, along any axes."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np

from tunebench.ir import ops
from tunebench.ir.axes import Along
from tunebench.ir.indexing import padded
from tunebench.ir.ops import Combiner, Reduce
from tunebench.ir.values import Value, apply

WIDEST_LAYER_NORM = 4096
"""Its kernel holds a row in registers."""
WIDEST_INSTANCE_NORM, MOST_INSTANCES = 1024, 64
TERMS = 12
"""Each round of an elementwise sum adds this many, so that two rounds cover 128 tokens."""


def moved(x: Value, axis: int, before: int, after: int) -> Value:
    margins = [(0, 0)] * x.rank
    margins[axis] = before, after
    return padded(x, margins)


def _counted(x: Value, axis: int) -> Value:
    """A sum of integers, which stay exact in every math mode only in elementwise work."""
    while (length := x.shape[axis]) > 1:
        left = -(-length // TERMS)
        first, *others = (moved(x, axis, -n, n + left - length) for n in range(0, length, left))
        x = sum(others, first)
    return x


def reduced(function: Combiner, x: Value, axes: Iterable[int], averaged: bool = False) -> Value:
    """It keeps the axes."""
    if x.integral and x.size and (function, averaged) == ("add", False):
        return reduce(_counted, axes, x)
    along = Along.axes(x, axes)
    return x if along.form[1] == 1 else along.through(Reduce(function, averaged), length=1)


summed = partial(reduced, "add")
averaged = partial(summed, averaged=True)


def normalised(x: Value, axes: Sequence[int], eps: float) -> Value:
    along = Along.axes(x, axes)
    outer, length, inner = along.form
    if inner == 1 and length <= WIDEST_LAYER_NORM:
        rows = Along(along.value, along.order, 0, along.start)  # The row is its last axis.
        return rows.through(ops.LayerNorm(eps), scale=np.ones(length), shift=np.zeros(length))
    if inner <= WIDEST_INSTANCE_NORM and outer <= MOST_INSTANCES:
        return along.through(ops.InstanceNorm(eps), scale=np.ones(inner), shift=np.zeros(inner))
    centred = x - averaged(x, axes)
    return centred / rms(centred, axes, eps)


def rms(x: Value, axes: Sequence[int], eps: float) -> Value:
    return apply("sqrt", averaged(x * x, axes) + eps)
