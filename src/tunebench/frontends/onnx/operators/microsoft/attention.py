"""ONNX Runtime's own attention and rotary embedding, in terms of ONNX's."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.arithmetic import less
from tunebench.frontends.onnx.operators.attention import (
    attend,
    band,
    hiding,
    join_heads,
    keys_before,
    rotary_embedding,
    split_heads,
)
from tunebench.frontends.onnx.operators.microsoft.fused import plus
from tunebench.frontends.onnx.operators.products import matmul
from tunebench.ir.indexing import concatenated
from tunebench.ir.values import Declined, Value, apply, reshaped, sliced

MASKED = -10000.0


def _parts(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"an axis of {x.shape[axis]} does not split into {list(sizes)}")
    spans = zip(sizes, accumulate(sizes), strict=True)
    return [sliced(x, {axis: slice(end - n, end)}) for n, end in spans]


def _shown(mask: Value, count: int, keys: int) -> Value:
    """From where each row's keys end, and perhaps start; or from 1s and 0s."""
    if mask.shape == (count,):
        shown = apply("cast", less(np.arange(keys), reshaped(mask, (count, 1))), element="int64")
        shown.wide = "int64"  # As a fused attention reads it.
        return reshaped(shown, (count, 1, 1, keys))
    if mask.shape == (2 * count,):
        ends, starts = _parts(mask, [count, count], 0)
        return less(keys_before(starts, keys), keys_before(ends, keys))
    if mask.rank not in (2, 3):
        raise Declined(f"with a mask of shape {list(mask.shape)}")
    return less(0, reshaped(mask, (mask.shape[0], 1, -1, mask.shape[-1])))


def _multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    added: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *buffered: Value | None,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    if not (key and value and query.rank == 3) or any(buffered):
        raise Declined("with a shared buffer" if any(buffered) else "with packed inputs")
    if bias:
        width = query.shape[2]
        shifts = _parts(bias, [width, width, bias.size - 2 * width], 0)
        query = query + shifts[0]
        if key.rank == 3:  # Keys that come split into heads have their bias already.
            key, value = key + shifts[1], value + shifts[2]
    q, k, v = (split_heads(x, num_heads) for x in (query, key, value))
    first = 0
    if past_key and past_value:
        first = past_key.shape[2]
        k, v = concatenated([past_key, k], 2), concatenated([past_value, v], 2)
    (count, length, _), keys = query.shape, k.shape[2]
    biases = band(length, keys, first, -1, 0) if unidirectional and length > 1 else []
    biases += [hiding(_shown(mask, count, keys), mask_filter_value)] if mask else []
    biases += [added] if added else []
    return [join_heads(attend(q, k, v, biases, scale or None).output), k, v]


def self_attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    added: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise Declined("with do_rotary" if do_rotary else "with a shared buffer")
    sizes = qkv_hidden_sizes or [weight.shape[1] // 3] * 3
    query, key, value = _parts(plus(matmul(x, weight), bias), sizes, 2)
    cache = [reshaped(each, past.shape[1:]) for each in _parts(past, [1, 1], 0)] if past else []
    y, k, v = _multi_head_attention(
        query,
        *(key, value, None, mask, added, *cache),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    if k.shape != v.shape:
        return [y]
    return [y, concatenated([reshaped(each, (1, *each.shape)) for each in (k, v)], 0)]


def _rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    if is_packed_batching or scale != 1:
        raise Declined("with is_packed_batching" if is_packed_batching else "with a scale")
    width = rotary_embedding_dim or 2 * cos.shape[1]
    if positions.rank < 2:  # It is the first token's.
        positions = reshaped(positions, (1, 1)) + np.arange(x.shape[-2])
    cos, sin = (sliced(table, {1: slice(width // 2)}) for table in (cos, sin))
    return rotary_embedding(
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // width,
        rotary_embedding_dim=width,
    )


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": self_attention,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _rotary_embedding,
}
