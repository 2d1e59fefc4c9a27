"""Convolution and max-pooling, which slide a window over an image."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tunebench.errors import InvalidGeometryError
from tunebench.ir.ops.base import Op, Pair, Shape, Weights
from tunebench.ir.ops.functions import Activation, activate
from tunebench.ir.precision import Array


def _slide(op: "Conv | MaxPool", x: Shape, span: Sequence[int]) -> Pair:
    height, width = ((x[i] + 2 * op.padding[i] - span[i]) // op.stride[i] + 1 for i in range(2))
    if min(height, width) < 1:
        raise InvalidGeometryError(f"{op} has no output for an input of shape {x}.")
    return height, width


def _windows(op: "Conv | MaxPool", x: Array, span: Sequence[int], fill: float) -> Array:
    """A view [B, P, Q, R, S, C] of the input under each position of the window."""
    (top, left), (down, across) = op.padding, op.stride
    if top or left:
        x = np.pad(x, ((0, 0), (top, top), (left, left), (0, 0)), constant_values=fill)
    view = sliding_window_view(x, tuple(span), axis=(1, 2))
    return np.moveaxis(view[:, ::down, ::across], 3, 5)


@dataclass(frozen=True)
class Conv(Op):
    """Convolution, bias, optional residual (a second input), activation, max-pool along W.

    Weights: `weight` [K, R, S, C / groups], `bias` [K].
    """

    channels: int
    window: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    activation: Activation = "none"
    pool: int = 1
    _: KW_ONLY
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def _span(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.window, self.dilation, strict=True)]

    def output_shape(self, x: Shape) -> Shape:
        height, width = _slide(self, x, self._span)
        return height, width // self.pool, self.channels

    def flops(self, x: Shape) -> int:
        return 2 * prod(self.output_shape(x)) * self.pool * prod(self.window) * x[-1] // self.groups

    def patches(self, x: Array) -> Array:
        return _windows(self, x, self._span, 0)[:, :, :, :: self.dilation[0], :: self.dilation[1]]

    def formula(self, weights: Weights, x: Array, *residual: Array) -> Any:
        patches, weight = self.patches(x), weights["weight"]
        y = np.zeros((*patches.shape[:3], self.channels), np.result_type(x, weight))
        for row in range(self.window[0]) if self.groups == 1 else ():
            y += np.tensordot(patches[:, :, :, row], weight[:, row], axes=((3, 4), (1, 2)))
        for row, column in np.ndindex(self.window) if self.groups > 1 else ():
            under, tap = patches[:, :, :, row, column], weight[:, row, column]
            if self.groups == self.channels == x.shape[-1]:
                y += under * tap[:, 0]
            else:
                by_group = under.reshape(-1, self.groups, tap.shape[1]).swapaxes(0, 1)
                mixed = by_group @ tap.reshape(self.groups, -1, tap.shape[1]).swapaxes(1, 2)
                y += mixed.swapaxes(0, 1).reshape(y.shape)
        return self.epilogue(y, weights, *residual)

    def epilogue(self, y: Array, weights: Weights, *residual: Array) -> Any:
        y += weights["bias"]
        if residual:
            y += residual[0]
        y = activate(y, self.activation)
        kept = y.shape[2] // self.pool * self.pool
        return reduce(np.maximum, (y[:, :, i : kept : self.pool] for i in range(self.pool)))


@dataclass(frozen=True)
class MaxPool(Op):
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)

    def output_shape(self, x: Shape) -> Shape:
        return *_slide(self, x, self.window), x[2]

    def flops(self, x: Shape) -> int:
        return prod(self.output_shape(x)) * prod(self.window)

    def patches(self, x: Array) -> Array:
        return _windows(self, x, self.window, -np.inf)

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        return self.patches(x).max(axis=(3, 4))
