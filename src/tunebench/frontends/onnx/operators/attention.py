"""Attention and rotary embeddings, spelled out. The lowering fuses plain self-attention again."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from tunebench.frontends.onnx.operators import arithmetic, movement
from tunebench.frontends.onnx.operators.arithmetic import less, where
from tunebench.frontends.onnx.operators.products import matmul
from tunebench.ir.axes import Along
from tunebench.ir.indexing import concatenated, padded
from tunebench.ir.ops import Softmax
from tunebench.ir.values import (
    Constant,
    Value,
    apply,
    broadcast,
    constant,
    reshaped,
    sliced,
    transposed,
)


class Attended(NamedTuple):
    output: Value
    stages: list[Value]
    """The scores, then capped, then masked, and then their softmax."""


def split_heads(x: Value, heads: int) -> Value:
    """[B, T, heads D] to [B, heads, T, D]. One with four axes is so already."""
    return x if x.rank == 4 else transposed(reshaped(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def join_heads(x: Value) -> Value:
    return reshaped(transposed(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def attend(
    q: Value,
    k: Value,
    v: Value,
    biases: Sequence[Value] = (),
    scale: float | None = None,
    softcap: float = 0,
) -> Attended:
    """Queries [B, heads, T, D] on [B, groups, S, D]. One that sees no key gives zeros."""
    (count, heads, length, size), (_, groups, keys, _) = q.shape, k.shape
    if heads % groups:
        raise ValueError(f"its {heads} heads do not make {groups} groups")
    q = q * (1 / sqrt(size) if scale is None else scale)
    scores = matmul(reshaped(q, (count, groups, -1, size)), transposed(k, (0, 1, 3, 2)))
    scores = reshaped(scores, (count, heads, length, keys))
    capped = apply("tanh", scores / softcap) * softcap if softcap > 0 else scores
    bias = reduce(partial(apply, "add"), biases) if biases else None
    masked = capped + broadcast(bias, scores.shape) if bias else capped
    shares = Along.axes(masked, [-1]).through(Softmax())
    if bias and not (isinstance(bias, Constant) and np.isfinite(bias.array).any(-1).all()):
        shares = where(arithmetic.OPERATORS["IsNaN"](shares), 0.0, shares)
    mixed = matmul(reshaped(shares, (count, groups, -1, keys)), v)
    return Attended(reshaped(mixed, (count, heads, length, -1)), [scores, capped, masked, shares])


def hiding(shown: Value, by: float = -inf) -> Value:
    """A boolean mask as a bias."""
    return where(shown, 0.0, by)


def band(length: int, keys: int, first: Value | int, before: int, after: int) -> list[Value]:
    """Biases that keep each query to the keys around it. A negative reach is no limit.

    `first` is the first query's place among the keys.
    """
    ahead = constant(np.arange(keys) - np.arange(length)[:, None])
    limits = [less(ahead - after - 1, first)] if after >= 0 else []
    return list(map(hiding, limits + ([less(first, ahead + before + 1)] if before >= 0 else [])))


def keys_before(ends: Value, keys: int) -> Value:
    """A mask [B, 1, 1, keys] from where each row's keys end."""
    return less(np.arange(keys), reshaped(ends, (-1, 1, 1, 1)))


def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    types: Sequence[int],
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
) -> list[Value]:
    q = split_heads(query, q_num_heads)
    k, v = (split_heads(x, kv_num_heads) for x in (key, value))
    length, first = q.shape[2], constant(0)
    if past_key and past_value:
        k, v = concatenated([past_key, k], 2), concatenated([past_value, v], 2)
        first = constant(past_key.shape[2])
    elif lengths:
        first = reshaped(lengths, (-1, 1, 1, 1)) - length
    keys = k.shape[2]
    biases = band(length, keys, first, left_window_size, 0 if is_causal else right_window_size)
    if mask:
        bias = hiding(mask) if types[3] == TensorProto.BOOL else mask
        margins = [(0, 0)] * (mask.rank - 1) + [(0, keys - mask.shape[-1])]
        biases.append(padded(bias, margins, -inf))
    if lengths:
        biases.append(hiding(keys_before(lengths, keys)))
    y, stages = attend(q, k, v, biases, scale, softcap)
    return [y if query.rank == 4 else join_heads(y), k, v, stages[qk_matmul_output_mode]]


def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    if positions:
        cos, sin = (movement.gather(table, positions) for table in (cos, sin))

    def paired(x: Value, outer: Sequence[int], members: int) -> Value:
        """With a new axis along which the two members of each turning pair lie."""
        return reshaped(x, (*outer, *(members, width // 2)[:: -1 if interleaved else 1]))

    pairs = paired(sliced(heads, {3: slice(width)}), heads.shape[:3], 2)
    cos, sin = (paired(table, (table.shape[0], 1, -1), 1) for table in (cos, sin))
    signs = np.array([-1, 1], np.float32).reshape((2,) if interleaved else (2, 1))
    partners = sliced(pairs, {4 if interleaved else 3: slice(None, None, -1)})
    turned = reshaped(pairs * cos + partners * (sin * signs), (*heads.shape[:3], width))
    y = concatenated([turned, sliced(heads, {3: slice(width, None)})], 3)
    return y if x.rank == 4 else join_heads(y)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": _attention,
    "RotaryEmbedding": rotary_embedding,
}
