"""Matrix products."""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any, Literal

from tunebench.ir.ops.base import Bands, Op, Shape, Weights
from tunebench.ir.ops.functions import Activation, activate
from tunebench.ir.ops.norms import over_rms
from tunebench.ir.precision import Array

Gate = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Linear(Op):
    """Matrix product over the last axis, bias, optional residual (a second input), activation.

    Weights: `weight` [N, K], and `bias` [N] if `biased`.
    """

    channels: int
    activation: Activation = "none"
    _: KW_ONLY
    eps: float | None = None
    """With one, an RMS norm comes first. Its scale is folded into the weight."""
    gated: bool = False
    """N is then twice `channels`, and `gate` of the first half multiplies the second."""
    gate: Gate = "silu"
    biased: bool = True
    quantised: Bands = ()
    """Of `weight`. The formula reads it unpacked."""

    @property
    def columns(self) -> int:
        return self.channels * (1 + self.gated)

    def output_shape(self, x: Shape) -> Shape:
        return *x[:-1], self.channels

    def flops(self, x: Shape) -> int:
        return 2 * prod(x) * self.columns

    def formula(self, weights: Weights, x: Array, *residual: Array, swapped: bool = False) -> Any:
        rows, weight = x.reshape(-1, x.shape[-1]), weights["weight"]
        if self.eps is not None:
            rows = over_rms(rows, self.eps)
        y = (weight @ rows.T).T if swapped else rows @ weight.T
        if self.biased:
            y += weights["bias"]
        if self.gated:
            y = activate(y[:, : self.channels], self.gate) * y[:, self.channels :]
        y = y.reshape(*x.shape[:-1], -1)
        return activate(y + residual[0] if residual else y, self.activation)


@dataclass(frozen=True)
class MatMul(Op):
    """The product of two inputs, [M, K] and [K, columns]."""

    columns: int

    def output_shape(self, x: Shape) -> Shape:
        return x[0], self.columns

    def flops(self, x: Shape) -> int:
        return 2 * prod(x) * self.columns

    def formula(self, weights: Weights, x: Array, *more: Array) -> Any:
        return x @ more[0]
