"""What the operations of a decoder mean, as plain NumPy in the precision of their arguments."""

from collections.abc import Callable
from math import sqrt
from typing import Any

import numpy as np

from tunebench.ir.decoder_ops import CausalAttention, LastToken, Projection, WordEmbedding
from tunebench.ir.graph import Weights
from tunebench.ir.precision import Array

QUERIES_AT_ONCE = 128
"""Bounds the memory of the scores, and spares most of those that the mask would hide."""


def rotations(frequencies: Array, positions: Array) -> Array:
    """The cosine and sine of each angle, [positions, D / 2, 2] in float64."""
    angles = np.outer(positions, frequencies.astype(np.float64))
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def word_embedding(op: WordEmbedding, weights: Weights, ids: Array, *position: Array) -> Any:
    return weights["words"][np.take_along_axis(ids, position[0], 1) if op.step else ids]


def project(
    op: Projection,
    weights: Weights,
    x: Array,
    *residual: Array,
    product: Callable[[Array, Array], Array] = lambda rows, weight: rows @ weight.T,
) -> Any:
    rows = x.reshape(-1, x.shape[-1])
    if op.eps is not None:
        rows = rows / np.sqrt(np.vecdot(rows, rows)[:, None] / x.shape[-1] + op.eps)
    y = product(rows, weights["weight"])
    if op.biased:
        y += weights["bias"]
    if op.gated:
        half = 0.5 * y[:, : op.channels]
        y = (half + half * np.tanh(half)) * y[:, op.channels :]  # SiLU, with no overflow.
    y = y.reshape(*x.shape[:-1], -1)
    return y + residual[0] if residual else y


def _attend(queries: Array, keys: Array, values: Array) -> Any:
    """Queries [groups, heads of a group, T, D] are those of the last T of [groups, S, D]."""
    groups, sharing, count, size = queries.shape
    scores = (queries / sqrt(size)).reshape(groups, -1, size) @ keys.swapaxes(1, 2)
    if count > 1:
        later = np.tile(~np.tri(count, dtype=bool), (sharing, 1))
        np.copyto(scores[:, :, -count:], -np.inf, where=later)
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    return (scores @ values / scores.sum(-1, keepdims=True)).reshape(queries.shape)


def causal_attention(
    op: CausalAttention,
    weights: Weights,
    x: Array,
    cache: Array,
    *position: Array,
    queries_at_once: int = QUERIES_AT_ONCE,
) -> Any:
    (batch, count, _), size = x.shape, cache.shape[-1]
    y = np.empty((batch, count, op.groups, op.heads // op.groups, size), x.dtype)
    as_complex = np.result_type(x.dtype, np.complex64)
    for item, (keys, values) in enumerate(cache):
        start = int(position[0][item, 0]) if position else 0
        new, heads = slice(start, start + count), x[item].reshape(count, -1, size).swapaxes(0, 1)
        turns = rotations(weights["frequencies"], np.arange(start, start + count))
        turned = (
            heads[: -op.groups].view(as_complex) * turns.astype(x.dtype).view(as_complex)[..., 0]
        )
        turned = turned.view(x.dtype)
        keys[:, new], values[:, new] = turned[op.heads :], heads[-op.groups :]
        queries = turned[: op.heads].reshape(op.groups, -1, count, size)
        for first in range(0, count, queries_at_once):
            end = min(count, first + queries_at_once)
            seen = keys[:, : start + end], values[:, : start + end]
            y[item, first:end] = np.moveaxis(_attend(queries[:, :, first:end], *seen), 2, 0)
    return y.reshape(batch, count, -1)


def last_token(op: LastToken, weights: Weights, x: Array) -> Any:
    return x[:, -1:]


FORMULAS: dict[type, Callable[..., Any]] = {
    WordEmbedding: word_embedding,
    Projection: project,
    CausalAttention: causal_attention,
    LastToken: last_token,
}
