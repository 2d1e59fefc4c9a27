"""Products, norms and embeddings with their neighbours fused in. The lowering fuses them anew."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators import (
    arithmetic,
    convolution,
    products,
    reductions,
)
from tunebench.frontends.onnx.operators.arithmetic import equal
from tunebench.frontends.onnx.operators.movement import gather
from tunebench.ir.reductions import averaged, rms, summed
from tunebench.ir.values import Declined, Value, constant, reshaped, transposed

ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Those that may follow a product, with their parameters in order."""
EPSILON = 1e-12

gelu = arithmetic.OPERATORS["Gelu"]
layer_norm = reductions.OPERATORS["LayerNormalization"]


def plus(x: Value, *others: Value | None) -> Value:
    return sum(filter(None, others), x)


def _activated(x: Value, name: str, parameters: Sequence[float | None]) -> Value:
    if name and name not in ACTIVATIONS:
        raise Declined(f"with activation {name}")
    pairs = zip(ACTIVATIONS.get(name, ()), parameters, strict=False)
    given = {key: number for key, number in pairs if number is not None}
    return arithmetic.OPERATORS[name](x, **given) if name else x


def _conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **window: Any,
) -> Value:
    y = convolution.OPERATORS["Conv"](x, weight, bias, group=group, **window)
    return _activated(plus(y, residual), activation, activation_params)


def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = products.OPERATORS["Gemm"](a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, (activation_alpha, second))


def operand_axes(rank: int, swapped: int, batch_moved: int) -> list[int]:
    """How FusedMatMul transposes an operand."""
    axes = [*range(1, rank - 1), 0, rank - 1] if batch_moved and rank > 2 else list(range(rank))
    return axes[:-2] + axes[-2:][::-1] if swapped else axes


def _matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a = transposed(a, operand_axes(a.rank, transA, transBatchA))
    y = products.matmul(a, transposed(b, operand_axes(b.rank, transB, transBatchB)))
    return y if alpha == 1 else y * alpha


def _skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Value]:
    total = plus(x, bias, skip)
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


def _skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = EPSILON
) -> list[Value]:
    total = plus(x, bias, skip)
    size = rms(total, [-1], epsilon)
    return [total / size * scale, averaged(total, [-1]), constant(1.0) / size, total]


def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    """Its second output counts each row's tokens."""
    count, length = ids.shape
    total = gather(words, ids) + gather(positions, position_ids or constant(np.arange(length)))
    if segments and segment_ids:
        total = total + gather(segments, segment_ids)
    counts = summed(equal(mask, 1), [1]) if mask else constant(np.zeros(count, int))
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], reshaped(counts, [count]), total]


def _fast_gelu(x: Value, bias: Value | None = None) -> Any:
    return gelu(plus(x, bias), approximate="tanh")


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gelu": gelu,
    "BiasGelu": lambda x, bias: gelu(x + bias),
    "FastGelu": _fast_gelu,
    "QuickGelu": partial(arithmetic.OPERATORS["Swish"], alpha=1.702),
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": embed_layer_norm,
}
