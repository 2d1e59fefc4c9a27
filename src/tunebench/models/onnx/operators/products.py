"""Matrix products."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tunebench.graph import ops
from tunebench.graph.array_ops import MatMul
from tunebench.graph.precision import Array
from tunebench.models.onnx.values import (
    Computed,
    Constant,
    Declined,
    Value,
    broadcast,
    computed,
    rearranged,
    reshaped,
)


def linear(x: Value, weight: Array) -> Value:
    """`weight` is [N, K]."""
    channels, depth = weight.shape
    form, shape = (1, x.size // depth, depth), (*x.shape[:-1], channels)
    weight, bias = weight.astype(np.float32, copy=False), np.zeros(channels)
    return computed(ops.Linear(channels), x, form, shape, weight=weight, bias=bias)


def _swapped(x: Value) -> Value:
    return rearranged(x, lambda a: a.swapaxes(-1, -2))


def matmul(a: Value, b: Value) -> Value:
    if not (a.size and b.size):
        raise Declined("of an empty tensor")
    if b.rank == 1:
        return reshaped(matmul(a, reshaped(b, (-1, 1))), a.shape[:-1])
    if isinstance(b, Constant) and b.rank == 2:
        return linear(a, b.array.T)
    if a.rank == 1:
        return reshaped(matmul(reshaped(a, (1, -1)), b), (*b.shape[:-2], b.shape[-1]))
    if isinstance(a, Constant) and a.rank == 2:
        return _swapped(linear(_swapped(b), a.array))
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Computed(
        shape=(*stack, a.shape[-2], b.shape[-1]),
        inputs=tuple(broadcast(x, (*stack, *x.shape[-2:])) for x in (a, b)),
        op=MatMul(b.shape[-1]),
        forms=tuple((prod(stack), *x.shape[-2:]) for x in (a, b)),
    )


def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = matmul(_swapped(a) if transA and a.rank > 1 else a, _swapped(b) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y + (c if beta == 1 else c * beta) if c and beta else y


OPERATORS: dict[str, Callable[..., Any]] = {"MatMul": matmul, "Gemm": _gemm}
