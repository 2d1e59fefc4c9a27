"""Pooling the tokens of a sentence into one vector."""

from dataclasses import KW_ONLY, dataclass
from math import sqrt
from typing import Any, Literal

import numpy as np

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.precision import Array

PoolMode = Literal["first", "last", "maximum", "mean", "sum_over_root", "weighted_mean"]


@dataclass(frozen=True)
class PoolTokens(Op):
    """[T, D] to [D], over the tokens at which the second input [T] is not zero. None gives NaN.

    `sum_over_root` divides by the root of their number. `weighted_mean` weighs each token by its
    place, counted from 1 at the first of them.
    """

    mode: PoolMode
    _: KW_ONLY
    sequences: int | None = None
    """If given, the tokens are that many sequences, end to end, and the output is [sequences, D].

    The second input [sequences, 2] then has where each starts and ends. For a `weighted_mean`, a
    third [T] has each token's place in its padded row.
    """

    def output_shape(self, x: Shape) -> Shape:
        return (self.sequences, x[1]) if self.sequences else x[1:]

    def formula(self, weights: Weights, x: Array, *more: Array) -> Any:
        pooled = []
        for tokens, kept, *given in zip(x, *more, strict=True):
            places = given[0] if given else np.arange(len(tokens))
            chosen: list[Any] = [slice(*span) for span in kept] if self.sequences else [kept != 0]
            pooled += [self._pool(tokens[each], places[each]) for each in chosen]
        return np.array(pooled, x.dtype).reshape(len(x), *self.output_shape(x.shape[1:]))

    def _pool(self, tokens: Array, places: Array) -> Any:
        if not len(tokens):
            return np.full(tokens.shape[1], np.nan)
        match self.mode:
            case "first" | "last":
                return tokens[0 if self.mode == "first" else -1]
            case "maximum":
                return tokens.max(0)
            case "mean":
                return tokens.sum(0) / len(tokens)
            case "sum_over_root":
                return tokens.sum(0) / sqrt(len(tokens))
            case "weighted_mean":
                return np.average(tokens, 0, places - places[0] + 1)
