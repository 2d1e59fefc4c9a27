"""Attention: an encoder's or a decoder's, and that of any other layout and score."""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.ops.elementwise import Access, Load, Map, MapStep, strided
from tunebench.ir.ops.norms import over_rms
from tunebench.ir.precision import Array

MASKED_SCORE = -1e30
"""Finite, so that the spare items of a batch, whose masks are all 0, raise no warning."""


@dataclass(frozen=True)
class Attention(Op):
    """Self-attention, [T, (heads + 2 groups) D] (queries, keys, values) to [T, heads D].

    An optional second input [T] is zero at the keys to leave out. If it is `packed`, the tokens
    are several sequences, and the second input [T, 2] has where each token's keys start and end.

    With a `length` it is a decoder's. The second input is then the cache [2, groups, capacity, D],
    and in a step of one token a third is the position [1]. Queries and keys are rotated, keys and
    values are written to the cache, and each query sees the cache up to its own place.
    Weights: `frequencies` [D / 2], the radians a token by which elements 2i and 2i + 1 turn, and
    optional `amplitudes` [D / 2], which multiply them.
    """

    heads: int
    _: KW_ONLY
    groups: int | None = None
    """Of heads that share their keys and values. By default each head has its own."""
    length: int | None = None
    """Of the whole sequence, which gives the mean work of a step."""
    depth: int = 0
    """The tokens of that length which are in the cache before the prompt or the first step."""
    packed: bool = False
    window: int | None = None
    """A query sees only keys fewer than this many places away, and its own even if masked."""
    scale: float | None = None
    """Of the scores, if not 1 / sqrt(D)."""
    cap: float | None = None
    """With one, a score s becomes cap tanh(s / cap)."""
    eps: float | None = None
    """With one, a decoder RMS-norms each query and key, by the weight `gains` [2, D]."""
    short_context: int | None = None
    """With a cache of more tokens than this, `long_frequencies` stand for `frequencies`."""

    @property
    def key_heads(self) -> int:
        return self.groups or self.heads

    def score_scale(self, head: int) -> float:
        return self.scale or head**-0.5

    def output_shape(self, x: Shape) -> Shape:
        return x[0], self.heads * (x[1] // (self.heads + 2 * self.key_heads))

    def flops(self, x: Shape) -> int:
        twice_the_keys = self.depth + self.length + 1 if self.length else 2 * x[0]
        if self.window:
            twice_the_keys = min(twice_the_keys, (2 if self.length else 4) * self.window)
        return 2 * twice_the_keys * prod(self.output_shape(x))

    def rotations(self, weights: Weights, capacity: int, positions: Array) -> Array:
        """The cosine and sine of each angle, [positions, D / 2, 2] in float64."""
        is_long = capacity > (self.short_context or capacity)
        frequencies = weights["long_frequencies" if is_long else "frequencies"]
        angles = np.outer(positions, frequencies.astype(np.float64))
        turns = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        return turns * weights["amplitudes"][:, None] if "amplitudes" in weights else turns

    def formula(self, weights: Weights, x: Array, *more: Array, queries_at_once: int = 128) -> Any:
        """Few queries at once bound the scores' memory, and spare most that a decoder hides."""
        (batch, count, _), groups = x.shape, self.key_heads
        by_head = x.reshape(batch, count, self.heads + 2 * groups, -1).swapaxes(1, 2)
        y = np.empty((batch, count, groups, self.heads // groups, by_head.shape[-1]), x.dtype)
        for item, heads in enumerate(by_head):
            turning, values = heads[:-groups], heads[-groups:]
            start = int(more[1][item, 0]) if more[1:] else self.depth
            second = [a[item] for a in more[:1]]
            if self.length:
                (keys, cached), new = second[0], slice(start, start + count)
                turning = self._rotated(turning, weights, keys.shape[1], start)
                keys[:, new], cached[:, new], values = turning[self.heads :], values, cached
            else:
                keys = turning[self.heads :]
            queries = turning[: self.heads].reshape(groups, -1, *turning.shape[1:])
            for first in range(0, count, queries_at_once):
                rows = slice(first, min(count, first + queries_at_once))
                seen, hidden = self._sight(start + np.arange(count)[rows], count, *second)
                mixed = self._attend(queries[:, :, rows], keys[:, seen], values[:, seen], hidden)
                y[item, rows] = np.moveaxis(mixed, 2, 0)
        return y.reshape(batch, count, -1)

    def _rotated(self, heads: Array, weights: Weights, capacity: int, start: int) -> Any:
        if self.eps is not None:
            gains = weights["gains"].repeat((self.heads, self.key_heads), 0)
            heads = np.ascontiguousarray(over_rms(heads, self.eps) * gains[:, None])
        as_complex = np.result_type(heads, np.complex64)
        turns = self.rotations(weights, capacity, start + np.arange(heads.shape[1]))
        pairs = turns.astype(heads.dtype).view(as_complex)[..., 0]
        return (heads.view(as_complex) * pairs).view(heads.dtype)

    def _sight(self, queries: Array, count: int, *second: Array) -> tuple[slice, Array]:
        """The keys that any query at these places sees, and those of them that each does not."""
        own = queries[:, None]
        if self.packed:
            starts, ends = second[0][queries].T[..., None]
        else:
            starts, ends = np.zeros(1, int), own + 1 if self.length else np.full(1, count)
        if self.window:
            starts = np.maximum(starts, own - self.window + 1)
            ends = np.minimum(ends, own + self.window)
        seen = slice(int(starts.min()), int(ends.max(initial=1)))
        keys = np.arange(seen.start, seen.stop)
        hidden = (keys < starts) | (keys >= ends)
        if second and not (self.length or self.packed):
            masked = second[0][seen] == 0
            hidden = hidden | (masked & (keys != own) if self.window else masked)
        return seen, hidden

    def _attend(self, queries: Array, keys: Array, values: Array, hidden: Array) -> Any:
        """Queries [groups, heads of a group, T, D] on [groups, S, D]. `hidden` is [T, S] or [S]."""
        groups, *_, size = queries.shape
        scores = (queries * self.score_scale(size)).reshape(groups, -1, size) @ keys.swapaxes(1, 2)
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        if hidden.any():
            np.copyto(scores.reshape(*queries.shape[:3], -1), MASKED_SCORE, where=hidden)
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        return (scores @ values / scores.sum(-1, keepdims=True)).reshape(queries.shape)


@dataclass(frozen=True)
class StridedAttention(Op):
    """softmax(score(q kᵀ)) v, on operands that are read where they lie. Its tensors are flat.

    Each query, key and value is contiguous. The queries along the last of `axes` share their keys.
    Weights: the constants that `score` loads, such as a position bias.
    """

    has_float32_weights = True

    axes: Shape
    """Of the queries, such as windows, heads and tokens."""
    keys: int
    key_size: int
    value_size: int
    operands: tuple[Load, Load, Load]
    """Queries [*axes, key_size]. Keys and values have `keys` in place of the last of `axes`."""
    written: Access
    """Where [*axes, value_size] lies in the output, which it fills."""
    score: tuple[MapStep, ...] = ()
    """As a `Map`'s steps over [*axes, keys], but numbered from 1. Step 0 is the product."""
    zero_if_undefined: bool = False
    """Whether a query gives zeros where its softmax is NaN, as when every score is -inf."""

    @property
    def terms(self) -> list[Load]:
        return [step for step in self.score if isinstance(step, Load)]

    def is_term(self, number: int) -> bool:
        """Whether that input is read by `score`, and so may be of any type."""
        return any(term.source == number for term in self.terms)

    def output_shape(self, x: Shape) -> Shape:
        return (prod(self.axes) * self.value_size,)

    def flops(self, x: Shape) -> int:
        return 2 * prod(self.axes) * self.keys * (self.key_size + self.value_size)

    def formula(self, weights: Weights, x: Array, *more: Array) -> Any:
        """An item at a time, since no memory is set aside for the scores."""
        y = np.empty((len(x), *self.output_shape(x.shape)), np.result_type(x, np.float32))
        target = strided(y, self.written, (*self.axes, self.value_size))
        for item in range(len(x)):
            inputs = [np.ascontiguousarray(a[item], y.dtype).reshape(1, -1) for a in (x, *more)]
            target[item] = self._attend(weights, inputs)[0]
        return y

    def _attend(self, weights: Weights, inputs: list[Array]) -> Any:
        *outer, length = self.axes
        sizes = (length, self.key_size), (self.keys, self.key_size), (self.keys, self.value_size)
        q, k, v = (
            strided(inputs[load.input_number], load.access, (*outer, *size))
            for load, size in zip(self.operands, sizes, strict=True)
        )
        shape = *self.axes, self.keys
        whole = Access(tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))
        scoring = Map(shape, (Load(len(inputs), whole), *self.score))
        scores = scoring.formula(weights, *inputs, q @ k.swapaxes(-1, -2))
        with np.errstate(invalid="ignore", over="ignore"):
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            total = shares.sum(-1, keepdims=True)
            mixed = shares @ v / total
        return np.where(np.isnan(total), 0, mixed) if self.zero_if_undefined else mixed
