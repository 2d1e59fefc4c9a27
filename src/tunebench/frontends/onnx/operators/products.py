"""Matrix products."""

from collections.abc import Callable, Sequence
from math import prod
from string import digits
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebench.frontends.onnx.operators.movement import is_exact
from tunebench.ir import ops
from tunebench.ir.ops import MatMul
from tunebench.ir.precision import Array
from tunebench.ir.reductions import reduced, summed
from tunebench.ir.values import (
    Computed,
    Constant,
    Declined,
    Value,
    broadcast,
    computed,
    rearranged,
    reshaped,
    transposed,
)
from tunebench.ir.weights import as_lazy

EXACT_TERMS = 1 << 24
"""Each term of a product of integers or doubles is written to memory."""


def linear(x: Value, weight: Array) -> Value:
    """`weight` is [N, K]."""
    channels, depth = weight.shape
    form, shape = (1, x.size // depth, depth), (*x.shape[:-1], channels)
    return computed(
        ops.Linear(channels), x, form, shape, weight=as_lazy(weight), bias=np.zeros(channels)
    )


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


def _in_their_type(a: Value, b: Value, *, types: Sequence[int]) -> Value:
    """Integers and doubles have no kernel of their own, and are multiplied element by element."""
    if not is_exact(types[0]) or not (a.size and b.size):
        return matmul(a, b)
    rows = reshaped(a, (*a.shape, *[1] * (b.rank > 1)))
    columns = rearranged(b, lambda x: x[..., None, :, :]) if min(a.rank, b.rank) > 1 else b
    terms, depth = rows * columns, -1 - (b.rank > 1)
    if terms.size > EXACT_TERMS:
        raise Declined(f"of integers or doubles, with over {EXACT_TERMS:,} terms")
    return rearranged(reduced("add", terms, [depth], exactly=True), lambda x: x.squeeze(depth))


def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    types: Sequence[int] = (TensorProto.FLOAT,),
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = _swapped(a) if transA and a.rank > 1 else a, _swapped(b) if transB else b
    y = _in_their_type(a, b, types=types)
    y = y if alpha == 1 else y * alpha
    return y + (c if beta == 1 else c * beta) if c and beta else y


def einsum_labels(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """A character for each axis of each operand, and of the result. Digits stand for `...`."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = [
        term.replace("...", digits[: x.rank - len(term) + 3][::-1])
        for term, x in zip(left.split(","), operands, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    unnamed = sorted(set(digits) & set("".join(terms)), reverse=True)
    return terms, result.replace("...", "".join(unnamed))


def _einsum(*operands: Value, equation: str) -> Value:
    """One operand that is transposed or summed, or two that are also multiplied."""
    terms, result = einsum_labels(equation, operands)
    if terms[2:] or any(len(set(term)) < len(term) for term in terms):
        raise Declined(f"with the equation {equation}")
    sizes: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        sizes |= {c: max(n, sizes.get(c, n)) for c, n in zip(term, x.shape, strict=True)}

    def grouped(x: Value, term: str, *groups: str) -> Value:
        """With one axis for each group of labels, and summed over the labels of none."""
        order = [term.index(c) for c in "".join(groups)]
        others = [axis for axis in range(x.rank) if axis not in order]
        x = summed(broadcast(x, tuple(sizes[c] for c in term)), others)
        shape = [prod(sizes[c] for c in group) for group in groups]
        return reshaped(transposed(x, order + others), shape)

    if len(operands) == 1:
        return grouped(operands[0], terms[0], *result)
    (a, b), (left, right) = operands, terms
    stack, depth, rows = (
        "".join(c for c in left if (c in right, c in result) == place)
        for place in ((True, True), (True, False), (False, True))
    )
    columns = "".join(c for c in right if c not in left and c in result)
    y = matmul(grouped(a, left, *stack, rows, depth), grouped(b, right, *stack, depth, columns))
    term = stack + rows + columns
    return grouped(reshaped(y, [sizes[c] for c in term]), term, *result)


OPERATORS: dict[str, Callable[..., Any]] = {
    "MatMul": _in_their_type,
    "Gemm": _gemm,
    "Einsum": _einsum,
}
