"""Views that are more than strides: padding, concatenation and look-ups."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tunebench.ir.ops import Access, Pair, Shape
from tunebench.ir.precision import EXACT_INTEGERS
from tunebench.ir.values import (
    Constant,
    Declined,
    Value,
    View,
    broadcast,
    constant,
    memory_order,
    reshaped,
    sliced,
    source_of,
    transposed,
    untransposed,
    view_of,
)


def padded(x: Value, margins: Sequence[Pair], fill: float = 0, as_listed: bool = False) -> Value:
    """`margins` go before and after each axis, and a negative one cuts.

    It keeps the order of `x` in memory, unless its reader wants the axes `as_listed`.
    """
    shape = [n + before + after for (before, after), n in zip(margins, x.shape, strict=True)]
    cuts = [
        slice(max(0, -a), max(0, n + min(0, b))) for (a, b), n in zip(margins, x.shape, strict=True)
    ]
    x, order = sliced(x, dict(enumerate(cuts))), range(x.rank) if as_listed else memory_order(x)
    if not x.size:  # A cut may reach into the padding at the other end.
        return broadcast(constant(fill), tuple(shape))
    margins = [(max(0, before), max(0, after)) for before, after in margins]
    if not any(map(any, margins)):
        return x
    return untransposed(_boxed(transposed(x, order), [margins[i] for i in order], fill), order)


def _boxed(x: Value, margins: Sequence[Pair], fill: float) -> Value:
    if isinstance(x, Constant):
        return constant(np.pad(x.array, margins, constant_values=fill))
    source, access = source_of(x)
    box = tuple((before, before + n) for (before, _), n in zip(margins, x.shape, strict=True))
    shape = tuple(end + after for (_, end), (_, after) in zip(box, margins, strict=True))
    return view_of(source, shape, replace(access, box=box, fill=float(fill)))


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    """The sum of the parts, each padded with zeros to its place."""
    first, *others = [part for part in parts if part.size] or parts
    if not others:
        return first
    order, total = memory_order(first, *others), sum(x.shape[axis] for x in (first, *others))
    start, placed = 0, []
    for part in (first, *others):
        end = start + part.shape[axis]
        margins = [(start, total - end) if i == axis % part.rank else (0, 0) for i in order]
        placed.append(_boxed(transposed(part, order), margins, 0))
        start = end
    return untransposed(sum(placed[1:], placed[0]), order)


def gathered(table: Value, indices: Value, axis: int) -> Value:
    """As `np.take`."""
    axis %= table.rank
    strides = source_of(table)[1].strides
    shape = *table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]
    spread = reshaped(indices, (*indices.shape, *[1] * (table.rank - axis - 1)))
    strides = *strides[:axis], *[0] * indices.rank, *strides[axis + 1 :]
    return _looked_up(table, axis, broadcast(spread, shape), strides)


def gathered_along(table: Value, indices: Value, axis: int) -> Value:
    """As `np.take_along_axis`, where `indices` may be shorter along the other axes too."""
    strides = list(source_of(table)[1].strides)
    for place, (n, most) in enumerate(zip(indices.shape, table.shape, strict=True)):
        if place == axis % table.rank or n == 1:
            strides[place] = 0
        elif n > most:
            raise ValueError(f"its indices are longer than its data along axis {place}")
    return _looked_up(table, axis, indices, tuple(strides))


def _looked_up(table: Value, axis: int, indices: Value, strides: Shape) -> Value:
    (source, access), choices = source_of(table), table.shape[axis]
    if not 0 < choices <= EXACT_INTEGERS:
        raise Declined(f"along {choices:,} elements")
    rows = Access(strides, access.offset, choices=choices, choice_stride=access.strides[axis])
    return view_of(source, indices.shape, rows, indices)


def indices_among(values: Iterable[Value]) -> dict[Value, int]:
    """What `values` look up by, and the fewest rows that each of those chooses from."""
    rows: dict[Value, int] = {}
    for view in (x for x in values if isinstance(x, View) and x.access.choices):
        index, choices = source_of(view.inputs[1])[0], view.access.choices
        rows[index] = min(choices, rows.get(index, choices))
    return rows
