"""Squeeze-and-excitation, which scales an image's channels by a function of their means."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.ops.elementwise import Access, Call, Load, Map
from tunebench.ir.ops.functions import Activation, activate
from tunebench.ir.precision import Array

Function = tuple[Call | float, ...]
"""Of one number, as a map's steps. The number is step 0, and these count from 1."""


def through(function: Function, x: Array) -> Any:
    return Map(x.shape[1:], (Load(0, Access((1,))), *function)).formula({}, x)


@dataclass(frozen=True)
class SqueezeExcite(Op):
    """[L, C] times gate(excite(between(squeeze(its mean row)))), optional residual, activation.

    Weights: `squeeze` [hidden, C] and `excite` [C, hidden], with `squeeze_bias` and `excite_bias`.
    """

    hidden: int
    between: Function
    gate: Function
    activation: Activation = "none"

    def flops(self, x: Shape) -> int:
        return 2 * prod(x) + 4 * x[-1] * self.hidden

    def formula(self, weights: Weights, x: Array, *residual: Array) -> Any:
        # NumPy adds naively along outer axes, which over thousands of rows needs float64.
        means = x.mean(1, np.float64).astype(x.dtype)
        hidden = through(self.between, means @ weights["squeeze"].T + weights["squeeze_bias"])
        gains = through(self.gate, hidden @ weights["excite"].T + weights["excite_bias"])
        y = x * gains[:, None]
        return activate(y + residual[0] if residual else y, self.activation)
