"""ONNX Runtime's quantised operators: each dequantises, computes in floats, and may quantise."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebench.frontends.onnx.operators import arithmetic, pooling, products, reductions
from tunebench.frontends.onnx.operators.microsoft.attention import MASKED, self_attention
from tunebench.frontends.onnx.operators.microsoft.fused import (
    EPSILON,
    embed_layer_norm,
    plus,
)
from tunebench.frontends.onnx.operators.movement import gather
from tunebench.frontends.onnx.operators.products import linear, matmul
from tunebench.frontends.onnx.operators.quantised import (
    dequantised,
    dynamic_quantize_linear,
    quantised,
    quantize_linear,
)
from tunebench.ir.indexing import concatenated
from tunebench.ir.precision import Array
from tunebench.ir.values import Declined, Value, apply, constant, known, transposed

Types = Sequence[int]


def _threes(inputs: Sequence[Any]) -> list[Value]:
    """Dequantises tensors that are each followed by their scale and zero point."""
    if len(inputs) % 3 or not all((*inputs[::3], *inputs[1::3])):
        raise ValueError("a tensor or its scale is left out")
    return [dequantised(*inputs[n : n + 3]) for n in range(0, len(inputs), 3)]


def _between(function: Callable[..., Value], inputs: Sequence[Any], types: Types) -> Value:
    """`inputs` end in the result's scale and zero point, of which the second may be left off."""
    inputs = [*inputs, None] if len(inputs) % 3 == 1 else inputs
    *operands, scale, zero = inputs
    return quantised(function(*_threes(operands)), scale, zero, types[0])


def _plain(name: str) -> Callable[..., Value]:
    return lambda *inputs, types: _between(arithmetic.OPERATORS[name], inputs, types)


def _leaky_relu(*inputs: Any, types: Types, alpha: float = 0.01) -> Value:
    return _between(partial(arithmetic.OPERATORS["LeakyRelu"], alpha=alpha), inputs, types)


def _softmax(*inputs: Any, types: Types, opset: int, axis: int = -1) -> Value:
    """It has an attribute called opset."""
    softmax = partial(reductions.OPERATORS["Softmax"], opset=opset, axis=axis)
    return _between(softmax, inputs, types)


def _pooled(pool: Callable[[Value], Value], channels_last: int, x: Value) -> Value:
    if not channels_last:
        return pool(x)
    y = pool(transposed(x, (0, x.rank - 1, *range(1, x.rank - 1))))
    return transposed(y, (0, *range(2, x.rank), 1))


def _global_average_pool(*inputs: Any, types: Types, channels_last: int = 0) -> Value:
    pool = reductions.OPERATORS["GlobalAveragePool"]
    return _between(partial(_pooled, pool, channels_last), inputs, types)


def _average_pool(
    *inputs: Any,
    types: Types,
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Any,
) -> Value:
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, **window}
    pool = partial(pooling.OPERATORS["AveragePool"], **options)
    return _between(partial(_pooled, pool, channels_last), inputs, types)


def _concat(scale: Value, zero: Value, *parts: Any, types: Types, axis: int) -> Value:
    return quantised(concatenated(_threes(parts), axis), scale, zero, types[1])


def _where(condition: Value, *inputs: Any, types: Types) -> Value:
    return _between(partial(apply, "where", condition), inputs, types[1:])


def _gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    types: Types,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = dequantised(a, a_scale, a_zero), dequantised(b, b_scale, b_zero, axis=1 - transB)
    bias = bias and dequantised(bias, a_scale * b_scale, axis=-1)
    gemm = partial(products.OPERATORS["Gemm"], transA=transA, transB=transB)
    y = gemm(a, b, bias, alpha=alpha, beta=alpha)
    return quantised(y, scale, zero, types[8]) if scale and zero else y


def _matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Its fusion may have put the two scales either way round."""
    if a_scale.size > 1 and a_scale.shape[-1] > 1:
        a_scale, b_scale = b_scale, a_scale
    a, b = dequantised(a, a_scale, a_zero, axis=-2), dequantised(b, b_scale, b_zero, axis=-1)
    return plus(matmul(a, b), bias)


def _dynamic_matmul(
    x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize_linear(x)
    return _matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    x, weight = dequantised(x, x_scale, x_zero), dequantised(weight, weight_scale, weight_zero)
    return self_attention(
        *(x, weight, bias, mask, past),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def _embed_layer_norm(
    ids: Value, segment_ids: Value | None, *inputs: Any, epsilon: float = EPSILON
) -> list[Value]:
    """Five tables, the mask, and then the tables' scales and their zero points."""
    triples = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    words, positions, segments, scale, shift = (each[0] and dequantised(*each) for each in triples)
    tables = words, positions, segments
    return embed_layer_norm(ids, segment_ids, *tables, scale, shift, inputs[5], epsilon=epsilon)


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, from the low bits of each byte up."""
    if bits not in (2, 4, 8):
        raise Declined(f"with {bits} bits")
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.reshape(fields, (*packed.shape[:-1], -1))


def _matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Value:
    if groups:
        raise Declined("with g_idx")
    weight = constant(_unpacked(known(packed, "weights").reshape(N, -1), bits)[:, :K])
    zero = known(zeros, "zero points").reshape(N, -1) if zeros else np.array(1 << bits - 1)
    zero = _unpacked(zero, bits) if zero.dtype == np.uint8 else zero
    scale = constant(known(scales, "scales").reshape(N, -1))
    weight = dequantised(weight, scale, constant(zero), block_size=block_size)
    return plus(linear(x, known(weight, "weights")), bias)


def _gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    types: Types,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    if types[0] == TensorProto.UINT8:
        table = constant(_unpacked(known(table, "a table"), bits))
        zeros = constant(_unpacked(known(zeros, "zero points"), bits) if zeros else 1 << bits - 1)
    table = dequantised(table, scales, zeros, axis=quantize_axis, block_size=block_size)
    return gather(table, indices, axis=gather_axis)


OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantised,
    **{f"QLinear{name}": _plain(name) for name in ("Add", "Mul", "Sigmoid")},
    "QLinearLeakyRelu": _leaky_relu,
    "QLinearSoftmax": _softmax,
    "QLinearGlobalAveragePool": _global_average_pool,
    "QLinearAveragePool": _average_pool,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QGemm": _gemm,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embed_layer_norm,
    "MatMulIntegerToFloat": _matmul_to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulNBits": _matmul_n_bits,
    "GatherBlockQuantized": _gather_blocks,
}
