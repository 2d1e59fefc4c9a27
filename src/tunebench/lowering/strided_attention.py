"""Finds attention by its structure: a product, elementwise steps, a softmax and another product.

It follows rows and columns through whatever views lie between, so no layout is assumed.
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from tunebench.ir.ops import Access, Linear, Load, MapStep, MatMul, Shape, Softmax, StridedAttention
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Apply,
    Computed,
    Constant,
    SideBySide,
    Value,
    View,
    rearranged,
    unreshaped,
)
from tunebench.lowering.attention import made_by, without_nan_guard
from tunebench.lowering.epilogues import ReadOnce
from tunebench.lowering.idioms import factors
from tunebench.lowering.lines import Lines, as_strides
from tunebench.lowering.products import as_one
from tunebench.lowering.scores import Score, past_views, score_of

LARGEST_HEAD = 128
"""A wider one no longer fits a thread's registers, and is left to separate products."""
MOST_TERMS = 6
BLOCK_QUERIES = 64


class _Operand(NamedTuple):
    """Queries, keys or values, as contiguous lines."""

    lines: Lines
    group: int
    """How many in turn must be evenly spaced."""
    factor: float = 1
    unshared: bool = True
    """Whether attention alone reads them."""

    @property
    def fits(self) -> bool:
        found = as_strides(self.lines.starts[None]) if self.lines.is_contiguous else None
        return bool(found and prod(found[0][-1:]) % self.group == 0)


class _Found(NamedTuple):
    operands: list[_Operand]
    score: Score
    starts: list[Array]
    """For each query: where it lies, and where its first key and its first value do."""
    name: str

    def written_at(self, places: Array, shape: Shape) -> Computed | None:
        """With each query's result at its place. None if no strides describe it all."""
        (q, k, v), terms = (x.lines for x in self.operands), self.score.terms
        found = as_strides(np.stack([*self.starts, places, *(x.starts for x in terms)]))
        if not found:
            return None
        axes, accesses = found
        if not axes or accesses[1].strides[-1] or accesses[2].strides[-1]:  # Keys are not shared.
            axes, accesses = (*axes, 1), [_extended(each, 0) for each in accesses]

        def by_key(access: Access, lines: Lines) -> Access:
            apart = int(lines.starts[1] - lines.starts[0]) if self.score.products.length > 1 else 0
            return replace(access, strides=(*access.strides[:-1], apart, 1))

        inputs = list(dict.fromkeys(x.value for x in (q, k, v)))
        read = _extended(accesses[0], 1), by_key(accesses[1], k), by_key(accesses[2], v)
        first, second, third = map(Load, (inputs.index(x.value) for x in (q, k, v)), read)
        weights, loads = dict[str, Array](), dict[Lines, Load]()
        for term, access in zip(terms, accesses[4:], strict=True):
            if isinstance(term.value, Constant):
                source: int | str = f"w{len(weights)}"
                weights[str(source)] = term.value.array.reshape(-1)
            else:
                source, inputs = len(inputs), [*inputs, term.value]
            loads[term] = Load(source, _extended(access, term.step))
        steps: list[MapStep] = [loads[x] if isinstance(x, Lines) else x for x in self.score.steps]
        op = StridedAttention(
            *(axes, self.score.products.length, q.length, v.length),
            operands=(first, second, third),
            written=_extended(accesses[3], 1),
            score=tuple(steps),
            zero_if_undefined=self.score.guarded,
        )
        forms = tuple((1, x.size) for x in inputs)
        return Computed(
            shape=shape, inputs=tuple(inputs), op=op, forms=forms, weights=weights, name=self.name
        )


def _extended(access: Access, stride: int) -> Access:
    return replace(access, strides=(*access.strides, stride))


def _lines_of(product: Computed, side: int, by_rows: bool) -> Lines:
    x, (_, height, width) = product.inputs[side], product.forms[side]
    return Lines.rows(x, width) if by_rows else Lines.columns(x, height, width)


def _swapped(x: Value) -> Value:
    return rearranged(x, lambda a: a.swapaxes(-1, -2))


def _operand(lines: Lines, group: int, read_once: ReadOnce, scaled: bool) -> _Operand:
    """As far back as they can be read in place, through views and, if `scaled`, through factors."""
    now = _Operand(lines, group)
    best = now if now.fits else now._replace(lines=Lines.rows(_swapped(lines.value), lines.length))
    while True:
        value = now.lines.value
        now = now._replace(unshared=now.unshared and read_once(value))
        best = now if now.fits else best
        factor, others = factors(value, depth=1)
        if inner := now.lines.in_source():
            now = now._replace(lines=inner)
        elif scaled and isinstance(value, Apply) and others[0] is not value and not others[1:]:
            if value.element or value.wide or value.integral or others[0].wide:
                return best
            now = now._replace(lines=now.lines.of(others[0]), factor=now.factor * factor)
        else:
            return best


def _joined(operands: list[_Operand]) -> list[_Operand] | None:
    """The same from one product, where each is from a linear of its own on one input."""
    parts = [x.lines.value for x in operands]
    linears = [x for x in parts if isinstance(x, Computed) and isinstance(x.op, Linear)]
    if len(set(linears)) < len(parts) or not all(x.unshared for x in operands):
        return None
    if len({tuple(map(unreshaped, x.inputs)) for x in linears}) > 1:
        return None
    first, widths = linears[0], [x.op.output_shape(x.forms[0])[-1] for x in linears]
    whole = SideBySide(shape=(first.size // widths[0], sum(widths)), name=first.name)
    if not (linear := as_one([replace(x, inputs=first.inputs) for x in linears], whole)):
        return None
    moved = []
    for n, each in enumerate(operands):
        row, column = np.divmod(each.lines.starts, widths[n])
        if column.max() + each.lines.length > widths[n]:
            return None
        starts = row * sum(widths) + sum(widths[:n]) + column
        moved.append(each._replace(lines=replace(each.lines, value=linear, starts=starts)))
    return moved if all(x.fits for x in moved) else None


def _softmax_of(shares: Lines, read_once: ReadOnce) -> tuple[Lines, bool] | None:
    """The softmax whose whole rows they are, and whether its NaNs were zeroed on the way."""
    if not (lines := past_views(shares, read_once)):
        return None
    if guarded := (inner := without_nan_guard(lines.value)) is not lines.value:
        lines = lines.of(inner).in_memory()
    softmax = made_by(lines.value, Softmax)
    if not softmax or softmax.op != Softmax():
        return None
    _, length, across = softmax.forms[0]
    whole = lines.row_numbers(length) if across == 1 else lines.column_numbers(length, across)
    return None if whole is None else (lines.of(softmax), guarded)


def _found(mixed: Computed, side: int, read_once: ReadOnce) -> _Found | None:
    """`mixed` is shares times values or, where the shares are on `side` 1, its transpose."""
    if not (shared := _softmax_of(_lines_of(mixed, side, by_rows=side == 0), read_once)):
        return None
    shares, guarded = shared
    if not (score := score_of(shares.of(shares.value.inputs[0]), guarded, read_once)):
        return None
    products, keys = score.products.value, shares.length
    assert isinstance(products, Computed)
    (_, height, depth), (*_, width) = products.forms
    query_side, numbers = 0, score.products.row_numbers(width)
    if numbers is None:
        query_side, numbers = 1, score.products.column_numbers(height, width)
    values = _lines_of(mixed, 1 - side, by_rows=side == 0)
    if numbers is None or max(depth, values.length) > LARGEST_HEAD:
        return None
    if len(score.terms) > MOST_TERMS or not score.can_be_checked:
        return None

    queries = (height, width)[query_side]
    q, k = (_lines_of(products, n, by_rows=n == 0) for n in (query_side, 1 - query_side))
    operands = [
        _operand(q, queries, read_once, scaled=True),
        _operand(k, keys, read_once, scaled=True),
        _operand(values, keys, read_once, scaled=False),
    ]
    for chosen in (slice(0, 3), slice(1, 3), slice(0, 2)):
        if joined := _joined(operands[chosen]):
            operands[chosen] = joined
            break
    if (factor := operands[0].factor * operands[1].factor) != 1:
        score.scale(factor)
    own_values = np.arange(mixed.forms[0][0]).repeat(len(numbers) // mixed.forms[0][0])
    firsts = numbers, numbers // queries * keys, own_values * keys
    starts = [x.lines.starts[first] for x, first in zip(operands, firsts, strict=True)]
    return _Found(operands, score, starts, shares.value.name)


def _dense(found: _Found, shape: Shape) -> Computed | None:
    return found.written_at(np.arange(len(found.starts[0])) * shape[-1], shape)


def recognised(value: Value, read_once: ReadOnce) -> Value | None:
    """`value` is the second product."""
    if not (isinstance(value, Computed) and isinstance(value.op, MatMul)):
        return None
    if found := _found(value, 0, read_once):
        return _dense(found, value.shape)
    if found := _found(value, 1, read_once):
        *stack, size, queries = value.shape
        turned = _dense(found, (*stack, queries, size))
        return turned and _swapped(turned)
    return None


def rearranging(value: Value, read_once: ReadOnce) -> Value | None:
    """`value` is the second product's results in another order, in which they are then written."""
    if not (isinstance(value, View) and value.is_strided and read_once(value.inputs[0])):
        return None
    mixed = made_by(value.inputs[0], MatMul)
    if not mixed or mixed.size != value.size:
        return None
    (_, height, _), (*_, width) = mixed.forms
    for side, size in enumerate((width, height)):
        if not (lines := Lines.rows(value, size).in_source()):
            continue
        numbers = lines.column_numbers(height, width) if side else lines.row_numbers(width)
        if numbers is None or len(np.unique(numbers)) < len(numbers):
            continue
        if (found := _found(mixed, side, read_once)) and (
            plain := _dense(found, (len(numbers), size))
        ):
            moved = found.written_at(np.argsort(numbers) * size, value.shape)
            # An order that splits the queries of a head would leave warps with few of them.
            if moved and _queries(moved) >= min(_queries(plain), BLOCK_QUERIES):
                return moved
    return None


def _queries(attention: Computed) -> int:
    assert isinstance(attention.op, StridedAttention)
    return attention.op.axes[-1]
