"""Rules that join linears to each other, to a norm before them and to a gate after them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.indexing import concatenated
from tunebench.ir.ops import Access, Conv, Linear, RmsNorm, called, with_fewest_axes
from tunebench.ir.precision import Array
from tunebench.ir.quantised import QuantisedArray
from tunebench.ir.values import (
    Apply,
    Computed,
    Constant,
    SideBySide,
    Value,
    View,
    computed,
    unreshaped,
)
from tunebench.ir.weights import stacked
from tunebench.lowering import idioms
from tunebench.lowering.epilogues import ReadOnce, by_channel

WIDEST_SCALING = 32
"""Larger scales might not fit a half type. A larger shift cancels digits that a product drops."""


def with_norm(value: Value, _: ReadOnce) -> Value | None:
    """The linear normalises its own input, and the norm's scale goes into its weight."""
    match value:
        case Computed(op=Linear(eps=None) as op, inputs=(normed, *residual)):
            if normed.shape[-1:] == value.forms[0][-1:] and (norm := idioms.rms_norm(normed)):
                x, eps, scale = norm
                weights = {**value.weights, "weight": value.weights["weight"] * scale}
                op = replace(op, eps=eps)
                return replace(value, op=op, inputs=(x, *residual), weights=weights)
    return None


def _rms_normed(x: Value, eps: float, scale: Any) -> Value:
    width = x.shape[-1]
    return computed(RmsNorm(eps), x, (1, x.size // width, width), x.shape, scale=scale)


def lone_norm(value: Value, _: ReadOnce) -> Value | None:
    """Its squares would overflow fp16 in elementwise work, so it is an operation of its own."""
    norm = idioms.rms_norm(value)
    return _rms_normed(*norm) if norm else None


def unscaled_norm(value: Value, _: ReadOnce) -> Value | None:
    norm = idioms.unscaled_rms_norm(value)
    return _rms_normed(*norm, np.ones(value.shape[-1])) if norm else None


def _scaling(value: Value, channels: int, read_once: ReadOnce) -> tuple[Value, Array, Array]:
    """`value` as x * scale + shift, with one of each for every channel."""
    scale, shift = np.ones(channels), np.zeros(channels)
    while isinstance(step := unreshaped(value), Apply) and read_once(value) and not step.element:
        if step.function not in ("add", "subtract", "multiply", "divide"):
            break
        x, other = step.inputs
        if step.function in ("add", "multiply") and isinstance(x, Constant):
            x, other = other, x
        if (numbers := by_channel(other, channels)) is None:
            break
        with np.errstate(all="ignore"):
            if step.function in ("add", "subtract"):
                shift = called(step.function, [shift, scale * numbers])
            else:
                scale = called(step.function, [scale, numbers])
        value = x
    return value, scale, shift


def after_scaling(value: Value, read_once: ReadOnce) -> Value | None:
    """A batch norm before a product goes into its weights. Padding would not be shifted."""
    if not isinstance(value, Computed) or value.op.options:
        return None
    if not (isinstance(op := value.op, Linear) or (isinstance(op, Conv) and not any(op.padding))):
        return None
    x, scale, shift = _scaling(value.inputs[0], value.forms[0][-1], read_once)
    # Any other value might not fit a half type.
    if x is value.inputs[0] or not isinstance(unreshaped(x), Computed) or x.integral:
        return None
    if not (
        abs(scale).max() >= 1 / WIDEST_SCALING and np.abs([scale, shift]).max() <= WIDEST_SCALING
    ):
        return None
    weight = np.asarray(value.weights["weight"])
    bias = value.weights["bias"] + (weight @ shift).reshape(op.channels, -1).sum(1)
    weights = {"weight": np.multiply(weight, scale, dtype=np.float32), "bias": bias}
    return replace(value, inputs=(x, *value.inputs[1:]), weights=weights)


def norm_with_residual(value: Value, read_once: ReadOnce) -> Value | None:
    match value:
        case Apply(function="add", inputs=(Computed(op=RmsNorm(), inputs=(x,)) as norm, residual)):
            if read_once(norm):
                return replace(norm, inputs=(x, residual), forms=norm.forms * 2)
    return None


def as_one(parts: Sequence[Any], value: Value, **options: Any) -> Computed | None:
    """A linear in place of `value` with the weights of all `parts`, if they differ in no more."""
    if not all(isinstance(x, Computed) and isinstance(x.op, Linear) for x in parts):
        return None
    first, kinds = parts[0], {(x.inputs, x.forms, replace(x.op, channels=0)) for x in parts}
    if len(kinds) > 1 or first.inputs[1:] or first.op.gated or first.op.activation != "none":
        return None
    op = replace(first.op, channels=value.shape[-1], **options)
    apart = {name: [x.weights[name] for x in parts] for name in first.weights}
    weights = {name: QuantisedArray.joined(x) or stacked(x) for name, x in apart.items()}
    one: Computed = replace(first, shape=value.shape, name=value.name, op=op, weights=weights)
    return one


def joined(value: Value, _: ReadOnce) -> Value | None:
    """Queries, keys and values come from one product."""
    if not isinstance(value, SideBySide):
        return None
    return as_one(value.inputs, value) or concatenated(value.inputs, -1)


def _gated(value: Value, read_once: ReadOnce, linear_of: Callable[[Value], Value]) -> Value | None:
    for activated, up in idioms.either_way_round(value):
        if (gate := idioms.gate(activated)) and read_once(activated) and read_once(up):
            return as_one([linear_of(gate[0]), linear_of(up)], value, gated=True, gate=gate[1])
    return None


def gated(value: Value, read_once: ReadOnce) -> Value | None:
    """SiLU or GELU of one linear, times another."""
    return _gated(value, read_once, lambda x: x)


def _half(x: Value) -> Value:
    """A linear with half of another's columns, if `x` is those. Otherwise `x` itself."""
    if not (isinstance(x, View) and x.is_strided and isinstance(whole := x.inputs[0], Computed)):
        return x
    if not (isinstance(op := whole.op, Linear) and op.channels == 2 * prod(x.shape[-1:])):
        return x
    first, width = x.access.offset, op.channels // 2
    columns = (whole.size // op.channels, width), [Access((op.channels, 1), first)]
    if op.gated or with_fewest_axes(x.shape, [x.access]) != with_fewest_axes(*columns):
        return x
    weights = {name: w[first : first + width] for name, w in whole.weights.items()}
    return replace(whole, shape=x.shape, op=replace(op, channels=width), weights=weights)


def gated_halves(value: Value, read_once: ReadOnce) -> Value | None:
    """The same where one linear makes both, and its output is split."""
    return _gated(value, read_once, _half)
