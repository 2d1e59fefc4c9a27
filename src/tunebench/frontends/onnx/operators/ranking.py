"""Operators that find the largest values, and those that mark one place along an axis."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.arithmetic import equal, where
from tunebench.frontends.onnx.operators.reductions import softmax_axes
from tunebench.ir.axes import Along
from tunebench.ir.indexing import gathered_along
from tunebench.ir.ops import TopK
from tunebench.ir.precision import EXACT_INTEGERS
from tunebench.ir.values import (
    Declined,
    Value,
    apply,
    known,
    rearranged,
    reshaped,
    sliced,
    source_of,
)


def _check_length(length: int) -> None:
    if length > EXACT_INTEGERS:
        raise Declined(f"along {length:,} elements")


def _ranked(x: Value, axis: int, op: TopK) -> Value:
    if not -x.rank <= axis < x.rank or not 0 < op.k <= x.shape[axis]:
        raise ValueError(f"it has no axis {axis} of {op.k} or more elements")
    _check_length(x.shape[axis])
    indices = Along.axes(x, [axis]).through(op, op.k)
    made = source_of(indices)[0]
    indices.integral, made.integral, made.reach = True, True, x.shape[axis] - 1
    return indices


def _arg(
    x: Value, *, largest: bool, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    indices = _ranked(x, axis, TopK(1, largest, bool(select_last_index)))
    return indices if keepdims else rearranged(indices, lambda a: a.squeeze(axis))


def _top_k(
    x: Value,
    given: Value | None = None,
    *,
    axis: int = -1,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> list[Value]:
    """It always sorts. `k` was an attribute until opset 10."""
    indices = _ranked(x, axis, TopK(known(given, "k").item() if given else k, bool(largest)))
    return [gathered_along(x, indices, axis), indices]


def _hardmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    first, *others = softmax_axes(x, axis, opset)
    rows = reshaped(x, (*x.shape[:first], prod(x.shape[first:]))) if others else x
    best = _ranked(rows, first, TopK(1))
    places = np.arange(rows.shape[first]).reshape(-1, *[1] * (rows.rank - 1 - first))
    return reshaped(equal(best, places), x.shape)


def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    length, axis = int(known(depth, "a depth").item()), axis % (indices.rank + 1)
    _check_length(length)
    places = np.arange(length).reshape(-1, *[1] * (indices.rank - axis))
    indices = indices if indices.integral else apply("trunc", indices)
    indices = rearranged(indices, lambda a: np.expand_dims(a, axis))
    off, on = (sliced(values, {0: slice(place, place + 1)}) for place in (0, 1))
    return where(apply("maximum", equal(indices, places), equal(indices, places - length)), on, off)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ArgMax": partial(_arg, largest=True),
    "ArgMin": partial(_arg, largest=False),
    "TopK": _top_k,
    "Hardmax": _hardmax,
    "OneHot": _one_hot,
}
