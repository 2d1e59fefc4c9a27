"""Quantising, and products of quantised tensors: as ONNX defines them, but computed in floats."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebench.frontends.onnx.operators import convolution, movement
from tunebench.frontends.onnx.operators.arithmetic import equal, where
from tunebench.frontends.onnx.operators.products import matmul
from tunebench.ir.precision import EXACT_INTEGERS
from tunebench.ir.reductions import reduced
from tunebench.ir.values import (
    Computed,
    Constant,
    Declined,
    Value,
    apply,
    constant,
    memory_order,
    reshaped,
    sliced,
    transposed,
)

RANGES: dict[int, tuple[int, int]] = {
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT16: (-32768, 32767),
}
WIDEST_STEP = 255
"""Between a byte and its zero point. Every math mode holds the integers up to here."""
ALIGNMENT = 8

conv = convolution.OPERATORS["Conv"]


def _real(x: Value) -> Value:
    """So that arithmetic on it does not wrap."""
    return constant(x.array.astype(np.float32)) if isinstance(x, Constant) else x * 1.0


def along(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return reshaped(parameter, ())
    if block_size:
        blocks = constant(np.arange(x.shape[axis]) // block_size)
        return movement.gather(parameter, blocks, axis=axis)
    if parameter.rank > 1:
        return parameter
    return reshaped(parameter, (x.shape[axis], *[1] * (x.rank - 1 - axis % x.rank)))


def centred(x: Value, zero: Value | None, axis: int = -1, block_size: int = 0) -> Value:
    return _real(x) - along(zero, x, axis, block_size) if zero else _real(x)


def dequantised(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    return centred(x, zero, axis, block_size) * along(scale, x, axis, block_size)


def quantised(
    x: Value, scale: Value, zero: Value | None, element: int, axis: int = 1, block_size: int = 0
) -> Value:
    if element not in RANGES:
        raise Declined(f"to {TensorProto.DataType.Name(element).lower()}")
    steps, (low, high) = x / along(scale, x, axis, block_size), RANGES[element]
    steps = apply("rint", steps)
    steps = steps + along(zero, x, axis, block_size) if zero else steps
    return apply("minimum", apply("maximum", steps, low), high)


def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    types: Sequence[int],
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    element = types[2] if zero else output_dtype or TensorProto.UINT8
    return quantised(x, scale, zero, element, axis, block_size)


def dynamic_quantize_linear(x: Value) -> list[Value]:
    """Its scale comes from the whole tensor, so the rows of a batch affect each other."""

    def extreme(function: Any) -> Value:
        """Row by row first, which gives a GPU many blocks."""
        in_memory = transposed(x, memory_order(x))
        rows = reduced(function, in_memory, range(min(x.rank - 1, 2), x.rank)) if x.rank else x
        return reshaped(reduced(function, rows, range(x.rank)), ())

    low, high = extreme("minimum"), extreme("maximum")
    span = apply("maximum", high, 0.0) - apply("minimum", low, 0.0)
    scale = where(equal(span, 0), 1.0, span / WIDEST_STEP)
    scale.is_scale = True
    zero = quantised(low * -1, scale, None, TensorProto.UINT8)
    return [quantised(x, scale, zero, TensorProto.UINT8), scale, zero]


def _exactly(
    product: Callable[[Value, Value], Value], a: Value, b: Value, axes: Sequence[int], terms: int
) -> Value:
    """A product of bytes, in parts along the `axes` of `a` and `b` whose sums float32 can hold.

    `terms` is how many axes of `b`, from that one on, are summed over.
    """
    of_a, of_b = axes[0] % a.rank, axes[1] % b.rank
    depth = length = b.shape[of_b]
    sizes = np.abs(b.array) if isinstance(b, Constant) else np.broadcast_to(WIDEST_STEP, b.shape)
    sizes = sizes.sum(tuple(range(of_b + 1, of_b + terms)), float, keepdims=True)
    while (
        WIDEST_STEP * np.add.reduceat(sizes, range(0, depth, length), of_b).max() > EXACT_INTEGERS
    ):
        if length <= ALIGNMENT or a.shape[of_a] != depth:
            raise Declined(f"with sums that may pass {EXACT_INTEGERS:,}")
        length = -(-length // (2 * ALIGNMENT)) * ALIGNMENT

    def part(span: slice) -> Value:
        sums = y = product(sliced(a, {of_a: span}), sliced(b, {of_b: span}))
        while not isinstance(sums, Computed):
            (sums,) = sums.inputs
        sums.integral = True  # It is then written in float32, since fp16 would overflow.
        return apply("rint", y)  # A Winograd convolution is a little off.

    spans = [slice(n, n + length) for n in range(0, depth, length)]
    parts = map(part, spans if length < depth else [slice(None)])
    return reduce(partial(apply, "add", element="int32"), parts)


def _matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return _exactly(matmul, centred(a, a_zero, -2), centred(b, b_zero), (-1, -2), 1)


def _conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Value:
    product = partial(conv, group=group, **window)
    return _exactly(product, centred(x, x_zero), centred(w, w_zero, 0), (1, 1), w.rank - 1)


def _qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
    *,
    types: Sequence[int],
) -> Value:
    a, b = dequantised(a, a_scale, a_zero, axis=-2), dequantised(b, b_scale, b_zero, axis=-1)
    return quantised(matmul(a, b), scale, zero, types[7], axis=-2)


def _qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    types: Sequence[int],
    group: int = 1,
    **window: Any,
) -> Value:
    x, w = dequantised(x, x_scale, x_zero), dequantised(w, w_scale, w_zero, axis=0)
    bias = bias and dequantised(bias, x_scale * w_scale, axis=0)
    return quantised(conv(x, w, bias, group=group, **window), scale, zero, types[7])


OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantised,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "MatMulInteger": _matmul_integer,
    "ConvInteger": _conv_integer,
    "QLinearMatMul": _qlinear_matmul,
    "QLinearConv": _qlinear_conv,
}
