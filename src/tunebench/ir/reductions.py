"""Reductions and norms of values, along any axes."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np

from tunebench.ir import ops
from tunebench.ir.axes import Along
from tunebench.ir.indexing import padded
from tunebench.ir.ops import Combiner, Reduce
from tunebench.ir.values import Value, apply, sliced

WIDEST_LAYER_NORM = 4096
"""Its kernel holds a row in registers."""
WIDEST_INSTANCE_NORM, MOST_INSTANCES = 1024, 64
TERMS = 12
"""Each round of an elementwise sum adds this many, so that two rounds cover 128 tokens."""
NEUTRAL = {"add": 0, "multiply": 1}


def moved(x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    margins = [(0, 0)] * x.rank
    margins[axis] = before, after
    return padded(x, margins, fill)


def _in_rounds(function: Combiner, x: Value, axis: int) -> Value:
    """By elementwise work, which alone is exact on integers and doubles in every math mode."""
    while (length := x.shape[axis]) > 1:
        left = -(-length // TERMS)
        starts = range(0, length, left)
        if function in NEUTRAL:
            parts = [moved(x, axis, -n, n + left - length, NEUTRAL[function]) for n in starts]
        else:  # The last part may overlap the one before it.
            parts = [sliced(x, {axis: slice(min(n, length - left), n + left)}) for n in starts]
        x = reduce(partial(apply, function), parts)
    return x


def reduced(
    function: Combiner, x: Value, axes: Iterable[int], averaged: bool = False, exactly: bool = False
) -> Value:
    """It keeps the axes. Integers are always summed `exactly`."""
    if x.size and not averaged and (exactly or (x.integral and function == "add")):
        return reduce(partial(_in_rounds, function), axes, x)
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
