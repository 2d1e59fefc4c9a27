"""Operations that put rows in order: by their values, or by the places that they are to go to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.ops.functions import COMBINERS, Combiner, converted
from tunebench.ir.precision import Array, WideType


@dataclass(frozen=True)
class TopK(Op):
    """[L, C] to [k, C]: the numbers of the rows with each column's largest values, in order.

    Among equals the earlier row comes first, or the `last`. NaN counts as infinity.
    """

    k: int
    largest: bool = True
    last: bool = False

    def output_shape(self, x: Shape) -> Shape:
        return self.k, x[1]

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        keys = x.swapaxes(1, 2)[..., :: -1 if self.last else 1]
        keys = np.fmin(keys, np.inf) if x.dtype.kind == "f" else keys
        if self.largest:
            keys = -keys if x.dtype.kind == "f" else ~keys
        rows = keys.argmin(-1, keepdims=True) if self.k == 1 else _smallest(keys, self.k)
        return (x.shape[1] - 1 - rows if self.last else rows).swapaxes(1, 2)


def _smallest(keys: Array, k: int) -> Array:
    """The start of a stable argsort, without sorting the rest."""
    cut = np.partition(keys, k - 1)[..., k - 1 : k]
    under, tied = keys < cut, keys == cut
    chosen = under | tied & (tied.cumsum(-1) <= k - under.sum(-1, keepdims=True))
    places = chosen.nonzero()[-1].reshape(*keys.shape[:-1], k)
    order = np.take_along_axis(keys, places, -1).argsort(-1, kind="stable")
    return np.take_along_axis(places, order, -1)


@dataclass(frozen=True)
class Scatter(Op):
    """[L, C], with updates [N, C] and the row [N, C or 1] that each goes to.

    In their order, the updates replace what is there, or join it by `function`. One that names no
    row, counted from 0, is left out.
    """

    function: Combiner | None = None
    element: WideType | None = None
    """What it computes in, if not floats."""

    def formula(self, weights: Weights, x: Array, *more: Array) -> Any:
        (count, length, width), (updates, rows) = x.shape, more
        element = self.element or np.result_type(x, updates, np.float32).name
        y, updates = converted(x, element).flatten(), converted(updates, element)
        named = (rows >= 0) & (rows < length)
        at = np.where(named, rows, 0).astype(np.int64) + length * np.arange(count)[:, None, None]
        named = np.broadcast_to(named, updates.shape)
        at, updates = (at * width + np.arange(width))[named], updates[named]
        if self.function:
            COMBINERS[self.function].at(y, at, updates)
        else:
            y[at] = updates
        return y.reshape(x.shape)
