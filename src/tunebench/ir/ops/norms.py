"""Norms and softmax."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Op, Weights
from tunebench.ir.ops.functions import Activation, activate
from tunebench.ir.precision import Array


def over_rms(x: Array, eps: float) -> Any:
    """Divided by its root mean square along the last axis."""
    return x / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps)


@dataclass(frozen=True)
class RmsNorm(Op):
    """Over the last axis, and then an optional residual (a second input). Weights: `scale`."""

    eps: float

    flops_per_element = 4

    def formula(self, weights: Weights, x: Array, *residual: Array) -> Any:
        y = over_rms(x, self.eps) * weights["scale"]
        return y + residual[0] if residual else y


@dataclass(frozen=True)
class LayerNorm(Op):
    """Normalises over the last axis. Weights: `scale`, `shift`."""

    eps: float

    flops_per_element = 7

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.eps)
        return normal * weights["scale"] + weights["shift"]


@dataclass(frozen=True)
class InstanceNorm(Op):
    """Normalises each channel over all other axes, then activates. Weights: `scale`, `shift`.

    With `eps` None it only subtracts the mean, and has no weights.
    """

    eps: float | None
    activation: Activation = "none"

    flops_per_element = 7

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        axes = tuple(range(1, x.ndim - 1))
        # NumPy adds naively along outer axes, which over thousands of frames needs float64.
        y = x - x.mean(axes, np.float64, keepdims=True).astype(x.dtype)
        if self.eps is not None:
            variance = np.square(y).mean(axes, np.float64, keepdims=True).astype(x.dtype)
            y = y / np.sqrt(variance + self.eps) * weights["scale"] + weights["shift"]
        return activate(y, self.activation)


@dataclass(frozen=True)
class GroupNorm(Op):
    """Normalises each group of neighbouring channels of [L, C] as a whole, then activates.

    Weights: `scale`, `shift` [C].
    """

    groups: int
    eps: float
    activation: Activation = "none"

    flops_per_element = 7

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        by_group = x.reshape(*x.shape[:2], self.groups, -1)
        y = by_group - by_group.mean((1, 3), np.float64, keepdims=True).astype(x.dtype)
        variance = np.square(y).mean((1, 3), np.float64, keepdims=True).astype(x.dtype)
        y = (y / np.sqrt(variance + self.eps)).reshape(x.shape)
        return activate(y * weights["scale"] + weights["shift"], self.activation)


@dataclass(frozen=True)
class Softmax(Op):
    """Along the first axis of [L, C]."""

    logarithm: bool = False

    flops_per_element = 5

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        with np.errstate(invalid="ignore"):  # A row that is all masked gives NaN.
            logs = activate(x.swapaxes(1, 2), "log_softmax").swapaxes(1, 2)
        return logs if self.logarithm else np.exp(logs)
