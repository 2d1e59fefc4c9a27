"""Finds self-attention among the products, views and masks that an exporter wrote for it."""

from collections.abc import Container
from dataclasses import replace
from math import sqrt

import numpy as np

from tunebench.ir import ops
from tunebench.ir.ops import Access, MatMul, Shape, Softmax, strided
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Apply,
    Computed,
    SideBySide,
    Value,
    View,
    dense,
    scalar,
    unreshaped,
)
from tunebench.lowering.idioms import factors
from tunebench.lowering.padding_masks import Trials, scale_and_mask, since_boundaries

HEAD_SIZES = range(8, 129, 8)
"""Those that the kernels take in every math mode."""


def made_by(value: Value, kind: type) -> Computed | None:
    value = unreshaped(value)
    return value if isinstance(value, Computed) and isinstance(value.op, kind) else None


def without_nan_guard(value: Value) -> Value:
    """PyTorch zeroes the rows that are all masked."""
    match unreshaped(value):
        case Apply(function="where", inputs=(Apply(function="equal", inputs=(same, no)), zero, x)):
            is_number = isinstance(same, Apply) and same.function == "equal"
            if is_number and same.inputs == (x, x) and scalar(no) == scalar(zero) == 0:
                return x
    return value


def _traced(value: Value) -> tuple[float, Value, Array]:
    """Back through views and numbers: a factor, a source, and where each element lies in that."""
    scale, others = factors(value)
    if isinstance(value, View) and value.is_strided:
        scale, source, places = _traced(value.inputs[0])
        return scale, source, strided(places.reshape(1, -1), value.access, value.shape).ravel()
    if len(others) == 1 and others[0] is not value:
        inner, source, places = _traced(others[0])
        return scale * inner, source, places
    return 1, value, np.arange(value.size)


def _projection(value: Value, sizes: Shape, order: Shape = (0, 2, 1, 3)) -> Computed | None:
    """The linear whose columns `value` splits into heads, cut down to those columns.

    `order` takes `sizes`, which are [count, length, heads, head], to the axes of `value`.
    """
    count, length, heads, head = sizes
    scale, linear, places = _traced(value)
    if not isinstance(linear, Computed) or linear.op != ops.Linear(linear.shape[-1]):
        return None
    columns = slice(places[0], places[0] + heads * head)
    chosen = np.arange(linear.size).reshape(-1, linear.shape[-1])[:, columns]
    if linear.inputs[1:] or chosen.shape != (count * length, heads * head):
        return None
    by_head = chosen.reshape(sizes).transpose(order)
    if not np.array_equal(by_head.ravel(), places):
        return None
    shape = count, length, heads * head
    weights = {name: w[columns] * scale for name, w in linear.weights.items()}
    return replace(linear, shape=shape, op=ops.Linear(shape[-1]), weights=weights)


def recognised(value: Value, indices: Container[Value], tried: Trials) -> Value | None:
    """`value` is the heads' output, turned back to [count, length, heads, head].

    Masks are tried on 0 and 1 alone, so none may be among the model's `indices`, such as token ids.
    """
    if not isinstance(value, View) or value.rank != 4:
        return None
    count, length, heads, head = sizes = value.shape
    n, h, t, d = dense((count, heads, length, head)).strides
    if value.access != Access((n, t, h, d)) or head not in HEAD_SIZES:
        return None
    square, tall = (count * heads, length, length), (count * heads, length, head)
    mixed = made_by(value.inputs[0], MatMul)
    if not mixed or mixed.forms != (square, tall):
        return None
    shares = made_by(without_nan_guard(mixed.inputs[0]), Softmax)
    if not shares or (shares.op, shares.forms[0][1:]) != (Softmax(), (length, 1)):
        return None
    (logits,) = shares.inputs
    scores = next(filter(None, (made_by(x, MatMul) for x in since_boundaries(logits))), None)
    wide = count * heads, head, length
    if not scores or scores.forms != (tall, wide) or logits.size != scores.size:
        return None
    q = _projection(scores.inputs[0], sizes)
    k = _projection(scores.inputs[1], sizes, (0, 2, 3, 1))
    v = _projection(mixed.inputs[1], sizes)
    if not (q and k and v and len({unreshaped(each.inputs[0]) for each in (q, k, v)}) == 1):
        return None
    if not (found := scale_and_mask(logits, scores, (count, heads, length, length), tried)):
        return None
    (scale, masks), width = found, heads * head
    if any(mask in indices for mask in masks):
        return None
    gain = scale * sqrt(head)  # The kernel divides by that root itself.
    q = replace(q, weights={name: w * gain for name, w in q.weights.items()})
    k, v = (replace(each, inputs=q.inputs, forms=q.forms) for each in (k, v))
    qkv = SideBySide(shape=(count, length, 3 * width), inputs=(q, k, v), name=q.name)
    forms = qkv.shape, *(mask.shape for mask in masks)
    op = ops.Attention(heads)
    return Computed(shape=value.shape, inputs=(qkv, *masks), op=op, forms=forms, name=shares.name)
