"""Rules that move elementwise work into the product or norm before it."""

from collections.abc import Callable, Container
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tunebench.ir import ops
from tunebench.ir.values import (
    Apply,
    Computed,
    Constant,
    Value,
    Weight,
    dense,
    reshaped,
    scalar,
    source_of,
    unreshaped,
)
from tunebench.ir.weights import LazyArray

ReadOnce = Callable[[Value], bool]
Rule = Callable[[Value, ReadOnce], Value | None]
"""Gives what is to stand for a value, or None where it does not fit."""
GAIN_AND_OFFSET: dict[type[ops.Op], tuple[str, str]] = {
    ops.Conv: ("weight", "bias"),
    ops.Linear: ("weight", "bias"),
    ops.InstanceNorm: ("scale", "shift"),
    ops.GroupNorm: ("scale", "shift"),
    ops.LayerNorm: ("scale", "shift"),
    ops.SqueezeExcite: ("", ""),
    ops.TokenEmbedding: ("", "positions"),
}
"""The weights that take up a factor and a term for each channel of an operation's output."""
ACTIVATIONS: dict[type[ops.Op], tuple[str, ...]] = {
    ops.Conv: ("relu", "abs", "gelu"),
    ops.Linear: ("relu", "abs", "gelu", "leaky_relu", "log_softmax"),
    ops.InstanceNorm: ("relu", "abs", "gelu", "leaky_relu"),
}


def by_channel(value: Value, channels: int) -> Any:
    """A constant's value for each of the last `channels` elements, if it only repeats those."""
    source, access = source_of(value)
    if isinstance(source, Weight) and source.size == channels:
        along_last = dense((*[1] * (value.rank - 1), channels))
        repeated = value.shape[-1:] == (channels,) and access == along_last
        return source.array.reshape(channels) if repeated else None
    if (number := scalar(value)) is not None:
        return np.full(channels, number)
    if isinstance(value, Constant):
        for axis in range(value.rank):
            if prod(value.shape[axis:]) == channels and prod(value.compact.shape[:axis]) == 1:
                return np.array(value.array[(0,) * axis], np.float64).reshape(channels)
    return None


def _with_residual(producer: Computed, residual: Value) -> Computed | None:
    op, (count, *shape) = producer.op, producer.forms[0]
    is_plain_conv = isinstance(op, ops.Conv) and not op.options
    takes_one = is_plain_conv or isinstance(op, ops.Linear | ops.SqueezeExcite)
    if not takes_one or producer.inputs[1:] or isinstance(residual, Constant):
        return None
    form = count, *op.output_shape(tuple(shape))
    return replace(producer, inputs=(*producer.inputs, residual), forms=(*producer.forms, form))


def _with(producer: Computed, function: str, other: Value) -> Computed | None:
    """`producer` with `function` of its output and `other` done in its own epilogue."""
    weights: dict[str, Any] = dict(producer.weights)
    gain, offset = GAIN_AND_OFFSET[type(producer.op)]
    values = by_channel(other, weights[offset].shape[-1]) if offset in weights else None
    if values is None:
        return _with_residual(producer, other) if function == "add" else None
    if function in ("add", "subtract"):
        weights[offset] = weights[offset] + (values if function == "add" else -values)
    elif function in ("multiply", "divide") and gain and not producer.inputs[1:]:
        if not (isinstance(values, LazyArray) or values.all()):
            return None
        values = values if function == "multiply" else 1 / values
        by_filter = values.reshape(-1, *[1] * (len(weights[gain].shape) - 1))
        weights[gain] = np.multiply(weights[gain], by_filter, dtype=np.float32)
        weights[offset] = weights[offset] * values
    else:
        return None
    # An infinite constant is a mask, and stays apart. A checkpoint holds none.
    finite = isinstance(weights[offset], LazyArray) or np.isfinite(weights[offset]).all()
    return replace(producer, weights=weights) if finite else None


def _first_activations(op: ops.Op) -> Container[str] | None:
    if op.options:
        return ("relu",) if isinstance(op, ops.Conv) else ()
    return ACTIVATIONS.get(type(op), ())


def _all_activations(op: ops.Op) -> Container[str] | None:
    """None where a pool or a gate has closed the epilogue to anything more."""
    if (isinstance(op, ops.Conv) and op.pool > 1) or (isinstance(op, ops.Linear) and op.gated):
        return None
    return ops.ELEMENTWISE_ACTIVATIONS if hasattr(op, "activation") else ()


def _absorbed(
    value: Value, read_once: ReadOnce, activations_of: Callable[[ops.Op], Container[str] | None]
) -> Value | None:
    match value:
        case Apply(function=function) if not value.inputs[2:]:
            turns = [value.inputs, value.inputs[::-1]][: 1 + (function in ("add", "multiply"))]
        case Computed(op=ops.Activate(function)):
            turns = [value.inputs]
        case _:
            return None
    for x, *other in turns:
        producer = unreshaped(x)
        if not (isinstance(producer, Computed) and type(producer.op) in GAIN_AND_OFFSET):
            continue
        op: Any = producer.op
        activations = activations_of(op)
        if getattr(op, "activation", "none") != "none" or activations is None or not read_once(x):
            continue
        if other and (joined := _with(producer, function, other[0])):
            return reshaped(joined, value.shape)
        if function in activations:
            return reshaped(replace(producer, op=replace(op, activation=function)), value.shape)
    return None


def absorbed(value: Value, read_once: ReadOnce) -> Value | None:
    """Scales, shifts, a residual and an activation. A batch norm is a scale and a shift."""
    return _absorbed(value, read_once, _first_activations)


def absorbed_late(value: Value, read_once: ReadOnce) -> Value | None:
    """The same with every activation, once gates have taken theirs."""
    return _absorbed(value, read_once, _all_activations)


def pooled(value: Value, read_once: ReadOnce) -> Value | None:
    """A max-pool of neighbours along a row joins the convolution before it."""
    match value:
        case Computed(op=ops.MaxPool((1, n), stride, (0, 0)), inputs=(Computed() as conv,)):
            fits = n > 1 and stride == (1, n) and not conv.inputs[1:] and read_once(conv)
            count, *shape = conv.forms[0]
            fits &= value.forms[0] == (count, *conv.op.output_shape(tuple(shape)))
            if fits and isinstance(op := conv.op, ops.Conv) and op.pool == 1 and not op.options:
                return replace(conv, shape=value.shape, op=replace(op, pool=n))
    return None
