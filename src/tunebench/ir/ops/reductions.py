"""Operations that combine the rows of a tensor."""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.ops.functions import COMBINERS, Combiner
from tunebench.ir.precision import Array


@dataclass(frozen=True)
class MeanPool(Op):
    """[H, W, C] to [C]."""

    def output_shape(self, x: Shape) -> Shape:
        return x[-1:]

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        return x.mean(axis=(1, 2))


@dataclass(frozen=True)
class Reduce(Op):
    """[L, C] to [C]."""

    function: Combiner
    averaged: bool = False

    def output_shape(self, x: Shape) -> Shape:
        return x[1:]

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        # NumPy adds naively along outer axes, which over thousands of rows needs float64.
        total = COMBINERS[self.function].reduce(x, axis=1, dtype=np.float64)
        return (total / x.shape[1] if self.averaged else total).astype(x.dtype)


@dataclass(frozen=True)
class Resample(Op):
    """[L, C] to [length, C]: each row combines `taps` rows of the input, each times a share.

    A share of 0 gives 0, even of an infinity.
    It pools, resizes and reflects. Weights: `places`, `shares` [length, taps].
    """

    has_float32_weights = True  # Its places may be beyond fp16.

    length: int
    taps: int
    function: Combiner = "add"

    def output_shape(self, x: Shape) -> Shape:
        return self.length, x[1]

    def flops(self, x: Shape) -> int:
        return 2 * self.taps * prod(self.output_shape(x))

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        places, shares = weights["places"].astype(np.int64), weights["shares"]

        def tap(number: int) -> Any:
            rows = x[:, places[:, number]]
            rows[:, shares[:, number] == 0] = 0  # It may be infinite.
            return rows * shares[:, number, None]

        with np.errstate(invalid="ignore"):  # Infinities of both signs give NaN.
            return reduce(COMBINERS[self.function], map(tap, range(self.taps)))
