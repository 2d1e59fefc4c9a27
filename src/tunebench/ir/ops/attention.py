"""Self-attention, for encoders and decoders."""

from dataclasses import KW_ONLY, dataclass
from math import prod, sqrt
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.precision import Array

MASKED_SCORE = -1e30
"""Finite, so that the spare items of a batch, whose masks are all 0, raise no warning."""


def rotations(frequencies: Array, positions: Array) -> Array:
    """The cosine and sine of each angle, [positions, D / 2, 2] in float64."""
    angles = np.outer(positions, frequencies.astype(np.float64))
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


@dataclass(frozen=True)
class Attention(Op):
    """Self-attention, [T, (heads + 2 groups) D] (queries, keys, values) to [T, heads D].

    An optional second input [T] is zero at the keys to leave out. If it is `packed`, the tokens
    are several sequences, and the second input [T, 2] has where each token's keys start and end.

    With a `length` it is a decoder's. The second input is then the cache [2, groups, capacity, D],
    and in a step of one token a third is the position [1]. Queries and keys are rotated, keys and
    values are written to the cache, and each query sees the cache up to its own place.
    Weights: `frequencies` [D / 2], the radians a token by which elements 2i and 2i + 1 turn.
    """

    heads: int
    _: KW_ONLY
    groups: int | None = None
    """Of heads that share their keys and values. By default each head has its own."""
    length: int | None = None
    """Of the whole sequence, which gives the mean work of a step."""
    packed: bool = False

    @property
    def key_heads(self) -> int:
        return self.groups or self.heads

    def output_shape(self, x: Shape) -> Shape:
        return x[0], self.heads * (x[1] // (self.heads + 2 * self.key_heads))

    def flops(self, x: Shape) -> int:
        return 2 * (self.length + 1 if self.length else 2 * x[0]) * prod(self.output_shape(x))

    def formula(self, weights: Weights, x: Array, *more: Array, queries_at_once: int = 128) -> Any:
        """Few queries at once bound the scores' memory, and spare most that a decoder hides."""
        (batch, count, _), groups = x.shape, self.key_heads
        by_head = x.reshape(batch, count, self.heads + 2 * groups, -1).swapaxes(1, 2)
        y = np.empty((batch, count, groups, self.heads // groups, by_head.shape[-1]), x.dtype)
        for item, heads in enumerate(by_head):
            turning, values = heads[:-groups], heads[-groups:]
            start = int(more[1][item, 0]) if more[1:] else 0
            if self.length:
                turning, new = _rotated(turning, weights, start), slice(start, start + count)
                keys, cached = more[0][item]
                keys[:, new], cached[:, new], values = turning[self.heads :], values, cached
            else:
                keys = turning[self.heads :]
            queries = turning[: self.heads].reshape(groups, -1, *turning.shape[1:])
            for first in range(0, count, queries_at_once):
                end = min(count, first + queries_at_once)
                if self.length:
                    seen = slice(start + end)
                    hidden: Array = ~np.tri(end - first, start + end, start + first, bool)
                elif self.packed:
                    starts, ends = more[0][item, first:end].T[..., None]
                    seen = slice(int(starts.min()), int(ends.max(initial=1)))
                    places = np.arange(count)[seen]
                    hidden = (places < starts) | (places >= ends)
                else:
                    seen, hidden = slice(count), more[0][item] == 0 if more else np.zeros(1, bool)
                mixed = _attend(queries[:, :, first:end], keys[:, seen], values[:, seen], hidden)
                y[item, first:end] = np.moveaxis(mixed, 2, 0)
        return y.reshape(batch, count, -1)


def _rotated(heads: Array, weights: Weights, start: int) -> Any:
    as_complex = np.result_type(heads, np.complex64)
    turns = rotations(weights["frequencies"], start + np.arange(heads.shape[1])).astype(heads.dtype)
    return (heads.view(as_complex) * turns.view(as_complex)[..., 0]).view(heads.dtype)


def _attend(queries: Array, keys: Array, values: Array, hidden: Array) -> Any:
    """Queries [groups, heads of a group, T, D] on [groups, S, D]. `hidden` is [T, S] or [S]."""
    groups, *_, size = queries.shape
    scores = (queries / sqrt(size)).reshape(groups, -1, size) @ keys.swapaxes(1, 2)
    if hidden.any():
        np.copyto(scores.reshape(*queries.shape[:3], -1), MASKED_SCORE, where=hidden)
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    return (scores @ values / scores.sum(-1, keepdims=True)).reshape(queries.shape)
