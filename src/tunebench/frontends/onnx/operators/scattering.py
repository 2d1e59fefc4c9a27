"""Operators that write updates into a copy of a tensor.

Where their places are known and distinct, that is elementwise work. Otherwise it is a `Scatter`.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebench.frontends.onnx.number_types import reach_of, wide_type
from tunebench.frontends.onnx.operators.arithmetic import FLOATS, type_of, where
from tunebench.frontends.onnx.operators.movement import row_numbers
from tunebench.ir.indexing import gathered, padded
from tunebench.ir.ops import Combiner, Scatter
from tunebench.ir.precision import EXACT_INTEGERS, Array, WideType
from tunebench.ir.values import (
    Computed,
    Constant,
    Declined,
    Value,
    apply,
    broadcast,
    constant,
    reshaped,
    sliced,
    source_of,
)

REDUCTIONS: dict[str, Combiner | None] = {
    "none": None,
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def _joined(function: Combiner | None, x: Value, placed: Value, masks: Sequence[Array]) -> Value:
    """`x`, with the updates that are `placed` wherever every mask is set."""
    y = apply(function, x, placed) if function else placed
    return reduce(lambda y, mask: where(mask, y, x), masks, y)


def _along_each_axis(rows: Array, lengths: Sequence[int]) -> list[Array] | None:
    """The places along each axis, if the rows are all combinations of those, in order."""
    index = np.unravel_index(rows.ravel(), lengths)
    lists = [at[np.sort(np.unique(at, return_index=True)[1])] for at in index]
    if prod(map(len, lists)) != rows.size:
        return None
    return (
        lists
        if np.array_equal(np.ravel_multi_index(np.ix_(*lists), lengths).flat, rows.flat)
        else None
    )


def _taken_from(places: Array, length: int) -> Array:
    """For each row, the number of the update that goes there, or -1."""
    table = np.full(length, -1)
    table[places] = np.arange(len(places))
    return table


def _assigned(
    function: Combiner | None, x: Value, rows: Array, depth: int, updates: Value
) -> Value:
    """`rows` are distinct, and count through the first `depth` axes of `x`."""
    lengths, rest = x.shape[:depth], x.shape[depth:]
    if (lists := _along_each_axis(rows, lengths)) is None:
        table = _taken_from(rows.ravel(), prod(lengths)).reshape(lengths)
        placed = gathered(reshaped(updates, (-1, *rest)), constant(table), 0)
        return _joined(function, x, placed, [(table >= 0).reshape(*lengths, *[1] * len(rest))])

    # A slice needs a table along one axis at most, and none where its step is 1.
    placed, margins, masks = reshaped(updates, (*map(len, lists), *rest)), [(0, 0)] * x.rank, []
    for axis, (places, length) in enumerate(zip(lists, lengths, strict=True)):
        table = _taken_from(places, length)
        if (np.diff(places) == 1).all():
            margins[axis] = int(places[0]), length - 1 - int(places[-1])
        else:
            placed = gathered(placed, constant(table), axis)
        if len(places) < length:
            masks.append((table >= 0).reshape(-1, *[1] * (x.rank - 1 - axis)))
    return _joined(function, x, padded(placed, margins), masks)


def _scattered(
    function: Combiner | None,
    x: Value,
    updates: Value,
    rows: Value,
    form: tuple[int, int, int],
    types: Sequence[int],
) -> Value:
    """`form` is that of `x` as [items, length, width]."""
    (count, length, width), dtype = form, type_of(types)
    if length > EXACT_INTEGERS:
        raise Declined(f"among {length:,} rows")
    total, is_integer = updates.size // (count * width), dtype.kind in "iu"
    reach = max(reach_of(x), reach_of(updates))
    wide: WideType | None
    if is_integer and function in ("add", "multiply"):
        wide, reach = wide_type(dtype) or "int64", 1 << 63
    else:
        wide = wide_type(dtype) if dtype.kind == "f" or reach > EXACT_INTEGERS else None
    if dtype.kind == "b" and function == "add":
        function = "maximum"
    y = Computed(
        shape=x.shape,
        inputs=(x, updates, rows),
        op=Scatter(function, wide),
        forms=(form, (count, total, width), (count, total, rows.size // (count * total))),
        integral=dtype.kind in "biu",
        reach=reach,
        wide=wide,
    )
    return apply("cast", y, element=dtype.name) if wide and dtype.name != wide else y


def _scatter_nd(
    function: Combiner | None,
    x: Value,
    indices: Value,
    updates: Value,
    types: Sequence[int],
    *_: int,
) -> Value:
    depth = indices.shape[-1]
    if updates.shape != (*indices.shape[:-1], *x.shape[depth:]):
        raise ValueError("its updates do not have the shape that its indices call for")
    if not updates.size:
        return x
    rows = row_numbers(indices, x.shape[:depth])
    if isinstance(rows, Constant) and len(np.unique(rows.array)) == rows.size:
        return _assigned(function, x, rows.array, depth, updates)
    form = 1, prod(x.shape[:depth]), prod(x.shape[depth:])
    return _scattered(function, x, updates, rows, form, types)


def _scatter_elements(
    function: Combiner | None,
    x: Value,
    indices: Value,
    updates: Value,
    types: Sequence[int],
    axis: int,
) -> Value:
    axis = range(x.rank)[axis]
    margins = [
        (0, (n - m) * (i != axis))
        for i, (n, m) in enumerate(zip(x.shape, indices.shape, strict=True))
    ]
    if updates.shape != indices.shape or min(after for _, after in margins) < 0:
        raise ValueError("its indices do not fit its updates or its data")
    if not updates.size:
        return x
    if isinstance(indices, Constant):
        index = list(np.indices(indices.shape))
        index[axis] = indices.array
        tuples = constant(np.stack(index, -1))
        return _scatter_nd(function, x, tuples, updates, types)

    inner = range(axis + 1, x.rank)
    if not any(source_of(indices)[1].strides[i] or margins[i][1] for i in inner):
        # Whole rows move together, as a graph's messages do.
        indices = sliced(indices, dict.fromkeys(inner, slice(1)))
    rows = row_numbers(reshaped(indices, (*indices.shape, 1)), (x.shape[axis],))
    form = prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])
    return _scattered(function, x, padded(updates, margins), padded(rows, margins, -1), form, types)


def _with_mean(scatter: Callable[..., Value]) -> Callable[..., Value]:
    def operator(
        x: Value,
        indices: Value,
        updates: Value,
        *,
        types: Sequence[int],
        axis: int = 0,
        reduction: str = "none",
    ) -> Value:
        if reduction != "mean":
            return scatter(REDUCTIONS[reduction], x, indices, updates, types, axis)
        if types[0] not in FLOATS:
            raise Declined("with a mean of integers")
        one, each = (broadcast(constant(1), y.shape) for y in (x, updates))
        counts = scatter("add", one, indices, each, [TensorProto.INT64], axis)
        return scatter("add", x, indices, updates, types, axis) / counts

    return operator


OPERATORS: dict[str, Callable[..., Any]] = {
    "ScatterND": _with_mean(_scatter_nd),
    **dict.fromkeys(("ScatterElements", "Scatter"), _with_mean(_scatter_elements)),
}
