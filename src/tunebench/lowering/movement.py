"""Rules that join the steps which only move elements, or move them past a norm or a map."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tunebench.ir import ops
from tunebench.ir.ops import Access, Shape, with_fewest_axes
from tunebench.ir.precision import EXACT_INTEGERS, Array
from tunebench.ir.values import (
    Apply,
    Computed,
    Constant,
    Value,
    View,
    computed,
    constant,
    in_order,
    reshaped,
    source_of,
    unreshaped,
    view_of,
)
from tunebench.lowering.attention import made_by
from tunebench.lowering.epilogues import ReadOnce
from tunebench.lowering.lines import as_strides
from tunebench.lowering.storing import reads_runs

MOST_TRACED = 1 << 24
"""Moves are followed element by element, and so only of values up to this size."""
MOST_MOVES = 32
MOST_TAPS = 9
NARROWEST_RESAMPLED = 16
"""With fewer channels, the table of a resampling of two axes weighs as much as its result."""


def _traced(moves: Sequence[Value], numbers: Array) -> Array:
    """What the last of `moves` holds if the first holds `numbers`. Each is a view or a sum."""
    held = {moves[0]: numbers}
    for x in moves[1:]:
        if isinstance(x, View):
            moved = ops.strided(held[x.inputs[0]][None], x.access, x.shape, numbers.dtype)
            held[x] = np.ascontiguousarray(moved).ravel()
        else:
            held[x] = np.add(*(held[each] for each in x.inputs))
    return held[moves[-1]]


def composed(value: Value, read_once: ReadOnce) -> Value | None:
    """A view of a view, with a reshape between them that no strides can follow, becomes one."""
    chain = [value]
    while isinstance(x := chain[0], View) and x.is_strided and (x is value or read_once(x)):
        chain.insert(0, x.inputs[0])
    moving = [x for x in chain[1:] if unreshaped(x) is x]
    if len(moving) < 2 or value not in moving or max(x.size for x in chain) > MOST_TRACED:
        return None
    if value.wide or not (found := as_strides(_traced(chain, np.arange(chain[0].size))[None])):
        return None
    shape, (access,) = found
    return reshaped(view_of(chain[0], shape, access), value.shape)


def _moves_behind(value: Value) -> list[Value]:
    """In order, from the values that are not moved from others. Sums may join padded parts."""

    def moved_from(x: Value) -> Sequence[Value]:
        joins = isinstance(x, Apply) and x.function == "add" and not x.element
        joins = joins and all(isinstance(each, View | Apply) for each in x.inputs)
        views = isinstance(x, View) and not x.access.choices and not x.access.fill
        return x.inputs if joins or views else ()

    moves = in_order(value, moved_from)
    return moves if all(map(moved_from, moves[1:])) else []


def _norm_last(value: Value, read_once: ReadOnce) -> Value | None:
    """`value` as a layer norm of moved rows, if it is the moved rows of a layer norm."""
    moves = _moves_behind(value)
    if not 1 < len(moves) <= MOST_MOVES or max(x.size for x in moves) > MOST_TRACED:
        return None
    norm = made_by(moves[0], ops.LayerNorm)
    if not norm or unreshaped(value) is norm:
        return None
    if not (value.size == norm.size or (value.size < norm.size and read_once(norm))):
        return None
    width = norm.forms[0][-1]
    if value.size % width or (_traced(moves, np.ones(norm.size, np.int32)) != 1).any():
        return None
    places = _traced(moves, np.arange(norm.size, dtype=np.int32)).reshape(-1, width)
    if (places[:, 0] % width).any() or (np.diff(places) != 1).any():
        return None
    now = {moves[0]: reshaped(norm.inputs[0], norm.shape)}
    for x in moves[1:]:
        now[x] = replace(x, inputs=tuple(now[each] for each in x.inputs))
    form = 1, len(places), width
    return replace(norm, shape=value.shape, inputs=(now[value],), forms=(form,))


def before_a_norm(value: Value, read_once: ReadOnce) -> Value | None:
    """Rows are moved before their norm, which can read them in any order, and not after it."""
    if not isinstance(value, Computed):
        return None
    inputs = tuple(_norm_last(x, read_once) or x for x in value.inputs)
    return None if inputs == value.inputs else replace(value, inputs=inputs)


def _through(view: View, access: Access, shape: Shape) -> Access | None:
    """Where the elements of `view` lie, if its source has this shape and lies at `access`.

    None if a step along the view would carry from one axis of the source into another.
    """
    shape, (access,) = with_fewest_axes(shape, [access])
    first = np.array(np.unravel_index(view.access.offset, shape))
    moves = np.array(np.unravel_index(view.access.strides, shape))
    if (first + moves @ (np.array(view.shape) - 1) >= shape).any():
        return None
    strides = np.array(access.strides)
    return Access(tuple((strides @ moves).tolist()), int(access.offset + strides @ first))


def _as_viewed(x: Value, view: View) -> Value | None:
    """What `view` would be of `x`, which has the shape of its source, as one load."""
    if x.wide or (isinstance(x, View) and not x.is_strided):
        return None
    if isinstance(x, Constant):
        if not (in_bytes := _through(view, Access(x.array.strides), x.shape)):
            return None
        first = (slice(n, None) for n in np.unravel_index(view.access.offset, x.shape))
        return constant(as_strided(x.array[*first], view.shape, in_bytes.strides))
    source, access = source_of(x)
    moved = _through(view, access, x.shape)
    return view_of(source, view.shape, moved) if moved else None


def before_a_map(value: Value, read_once: ReadOnce) -> Value | None:
    """A map transposes its operands as it loads them. Its result would take a second pass."""

    def operands(x: Value) -> Sequence[Value]:
        return x.inputs if isinstance(x, Apply) and read_once(x) else ()

    if not (isinstance(value, View) and value.is_strided and operands(result := value.inputs[0])):
        return None
    if not 1 < value.size <= result.size or min(value.access.strides) < 0 or reads_runs(value):
        return None
    steps, now = in_order(result, operands), dict[Value, Value]()
    inner = [x for step in steps for x in operands(step) if isinstance(x, Apply)]
    if len(set(inner)) < len(inner):  # It would now be stored, in a type that may not hold it.
        return None
    for x in steps:
        if operands(x):
            now[x] = replace(x, shape=value.shape, inputs=tuple(now[each] for each in x.inputs))
        elif loaded := _as_viewed(x, value):
            now[x] = loaded
        else:
            return None
    return now[result]


def _of_both_axes(down: Computed, across: Computed, source: Value, shape: Shape) -> Value | None:
    """One resampling of `source` for those of its height and of its width, in either order."""
    first, second = down.op, across.op
    assert isinstance(first, ops.Resample) and isinstance(second, ops.Resample)
    (count, height, _), (_, width, channels) = down.forms[0], across.forms[0]
    length, taps = first.length * second.length, first.taps * second.taps
    if height * width > EXACT_INTEGERS or channels < NARROWEST_RESAMPLED or taps > MOST_TAPS:
        return None

    def paired(name: str) -> tuple[Array, Array]:
        a, b = (np.asarray(x.weights[name]) for x in (down, across))
        return a[:, None, :, None], b[:, None]

    (rows, columns), (a, b) = paired("places"), paired("shares")
    commute = first.function == "add" or ((a == 1).all() and (b == 1).all())
    if first.function != second.function or first.function == "multiply" or not commute:
        return None
    places, shares = (x.reshape(length, taps) for x in (rows * width + columns, a * b))
    op, form = ops.Resample(length, taps, first.function), (count, height * width, channels)
    return computed(op, source, form, shape, places=places, shares=shares)


def resampled_at_once(value: Value, read_once: ReadOnce) -> Value | None:
    """A pool or a resize along two neighbouring axes becomes one pass."""
    if not (isinstance(value, Computed) and isinstance(value.op, ops.Resample)):
        return None
    if not (read_once(value.inputs[0]) and (first := made_by(value.inputs[0], ops.Resample))):
        return None
    (count, _, inner), (later_count, length, later_inner) = first.forms[0], value.forms[0]
    if inner == length * later_inner:
        return _of_both_axes(first, value, first.inputs[0], value.shape)
    if count == later_count * length:
        return _of_both_axes(value, first, first.inputs[0], value.shape)
    return None
