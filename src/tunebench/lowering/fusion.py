"""Rewrites values into the boundaries that the built-in architectures have."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tunebench.ir import ops
from tunebench.ir.indexing import indices_among
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Apply,
    Computed,
    Constant,
    Value,
    all_inputs,
    in_order,
    reshaped,
    scalar,
    unreshaped,
)
from tunebench.lowering import attention, idioms

ReadOnce = Callable[[Value], bool]
Rule = Callable[[Value, ReadOnce], Value | None]
ACTIVATIONS: dict[type[ops.Op], tuple[str, ...]] = {
    ops.Conv: ("relu", "abs", "gelu"),
    ops.Linear: ("relu", "abs", "gelu"),
    ops.InstanceNorm: ("relu", "abs", "gelu"),
    ops.LayerNorm: (),
}
"""The operations that end in a scale and a shift, and the activations that may follow those."""


def fused(root: Value) -> Value:
    indices = indices_among(in_order(root, all_inputs))
    rules: tuple[Rule, ...] = (
        lambda value, _: idioms.gelu(value) or idioms.layer_norm(value),
        _absorbed,
        lambda value, _: attention.recognised(value, indices),
    )
    for rule in rules:
        root = _rewritten(root, rule)
    return root


def _rewritten(root: Value, rule: Rule) -> Value:
    order, now = in_order(root, all_inputs), dict[Value, Value]()
    readers = Counter(x for value in order for x in value.inputs)

    def read_once(value: Value) -> bool:
        """Through any reshapes. What a rule has just made has no readers but its own."""
        inner = unreshaped(value) is value or read_once(value.inputs[0])
        return inner and readers[value] <= 1

    for old in order:
        inputs = tuple(now[x] for x in old.inputs)
        new = old if inputs == old.inputs else replace(old, inputs=inputs)
        new = now[old] = rule(new, read_once) or new
        new.name, readers[new] = new.name or old.name, readers[old]
    return now[root]


def _by_channel(value: Value, channels: int) -> Array | None:
    """A constant's value for each of the last `channels` elements, if it only repeats those."""
    if (number := scalar(value)) is not None:
        return np.full(channels, number)
    if isinstance(value, Constant):
        for axis in range(value.rank):
            if prod(value.shape[axis:]) == channels and prod(value.compact.shape[:axis]) == 1:
                return np.array(value.array[(0,) * axis], np.float64).reshape(channels)
    return None


def _with(producer: Computed, function: str, other: Value) -> Computed | None:
    """`producer` with `function` of its output and `other` done in its own epilogue."""
    gain, offset = ("weight", "bias") if "bias" in producer.weights else ("scale", "shift")
    weights, has_residual = dict(producer.weights), len(producer.inputs) > 1
    values = _by_channel(other, len(weights[offset]))
    if values is None:
        takes_one = isinstance(producer.op, ops.Conv | ops.Linear) and not (
            has_residual or producer.op.options
        )
        if function != "add" or isinstance(other, Constant) or not takes_one:
            return None
        count, *shape = producer.forms[0]
        form = count, *producer.op.output_shape(tuple(shape))
        return replace(producer, inputs=(*producer.inputs, other), forms=(*producer.forms, form))
    if function in ("add", "subtract"):
        weights[offset] = weights[offset] + (values if function == "add" else -values)
    elif function in ("multiply", "divide") and not has_residual and values.all():
        values = values if function == "multiply" else 1 / values
        by_filter = values.astype(np.float32).reshape(-1, *[1] * (weights[gain].ndim - 1))
        weights[gain], weights[offset] = weights[gain] * by_filter, weights[offset] * values
    else:
        return None
    return replace(producer, weights=weights) if np.isfinite(weights[offset]).all() else None


def _absorbed(value: Value, read_once: ReadOnce) -> Value | None:
    """Scales, shifts, a residual and an activation join the product or norm before them."""
    if not isinstance(value, Apply) or len(value.inputs) > 2:
        return None
    turns = [value.inputs, value.inputs[::-1]][: 1 + (value.function in ("add", "multiply"))]
    for x, *other in turns:
        producer = unreshaped(x)
        if not (isinstance(producer, Computed) and type(producer.op) in ACTIVATIONS):
            continue
        op: Any = producer.op
        if getattr(op, "activation", "none") != "none" or not read_once(x):
            continue
        if other and (joined := _with(producer, value.function, other[0])):
            return reshaped(joined, value.shape)
        if value.function in (("relu",) if op.options else ACTIVATIONS[type(op)]):
            return reshaped(
                replace(producer, op=replace(op, activation=value.function)), value.shape
            )
    return None
