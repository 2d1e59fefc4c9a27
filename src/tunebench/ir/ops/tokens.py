"""Operations that look tokens up, add one, or keep one."""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Bands, Op, Shape, Weights
from tunebench.ir.precision import Array


@dataclass(frozen=True)
class TokenEmbedding(Op):
    """Token ids [T] to [T, channels]. Weights: `words`, and `positions` if `positioned`.

    With a `padding_id`, positions count the other tokens from `padding_id + 1`, as in RoBERTa.
    """

    vocabulary: int
    channels: int
    padding_id: int | None = None
    _: KW_ONLY
    positioned: bool = True
    step: bool = False
    """Whether it looks up only the token at a decoder's position, which is the second input."""
    quantised: Bands = ()
    """Of `words`. The formula reads them unpacked."""

    def output_shape(self, x: Shape) -> Shape:
        return 1 if self.step else x[0], self.channels

    def flops(self, x: Shape) -> int:
        return self.positioned * prod(self.output_shape(x))

    def formula(self, weights: Weights, x: Array, *position: Array) -> Any:
        places = position[0] if self.step else np.arange(x.shape[1])[None]
        ids = np.take_along_axis(x, places, 1)
        if self.padding_id is not None:
            real = ids != self.padding_id
            places = real.cumsum(1) * real + self.padding_id
        words = weights["words"][ids]
        return words + weights["positions"][places] if self.positioned else words


@dataclass(frozen=True)
class ClassToken(Op):
    """Patches [H, W, D] to tokens [1 + HW, D]: a zero token goes first; adds `positions`."""

    def output_shape(self, x: Shape) -> Shape:
        return 1 + x[0] * x[1], x[2]

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        tokens = x.reshape(len(x), -1, x.shape[-1])
        return np.pad(tokens, ((0, 0), (1, 0), (0, 0))) + weights["positions"]


@dataclass(frozen=True)
class FirstToken(Op):
    """[T, D] to [D]."""

    flops_per_element = 0

    def output_shape(self, x: Shape) -> Shape:
        return x[-1:]

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        return x[:, 0]


@dataclass(frozen=True)
class LastToken(Op):
    """[T, D] to [1, D]."""

    flops_per_element = 0

    def output_shape(self, x: Shape) -> Shape:
        return 1, x[1]

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        return x[:, -1:]
