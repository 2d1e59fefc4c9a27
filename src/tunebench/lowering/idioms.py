"""Finds GELU, SiLU and norms where they are spelled out in elementwise work and means."""

from math import isclose, prod, sqrt
from typing import Any

from tunebench.ir.ops import Access, Gate, Reduce
from tunebench.ir.reductions import normalised
from tunebench.ir.values import Apply, Computed, Value, View, apply, dense, scalar, unreshaped
from tunebench.lowering.epilogues import ReadOnce, by_channel

WIDEST_RMS_NORM = 1 << 15
"""Its kernel is unrolled over a row."""


def factors(value: Value, depth: int = 3) -> tuple[float, list[Value]]:
    """A product as one number and its other factors."""
    if (number := scalar(value)) is not None:
        return number, []
    match value:
        case Apply(function="multiply", inputs=operands) if depth:
            parts = [factors(each, depth - 1) for each in operands]
            return prod(number for number, _ in parts), [x for _, others in parts for x in others]
        case Apply(function="divide", inputs=(x, by)) if depth and (divisor := scalar(by)):
            number, others = factors(x, depth - 1)
            return number / divisor, others
    return 1, [value]


def _addend(value: Value) -> tuple[Value, float]:
    """A sum as a value and a number."""
    if isinstance(value, Apply) and value.function == "add":
        for x, other in (value.inputs, value.inputs[::-1]):
            if (number := scalar(other)) is not None:
                return x, number
    return value, 0


def same(a: Value, b: Value) -> bool:
    if isinstance(a, View) and isinstance(b, View):
        return (a.shape, a.inputs, a.access) == (b.shape, b.inputs, b.access)
    return a is b


def gelu(value: Value) -> Value | None:
    """x (1 + erf(x / sqrt 2)) / 2, multiplied in any order."""
    half, others = factors(value)
    if half != 0.5 or len(others) != 2:
        return None
    for x, gate in (others, others[::-1]):
        match _addend(gate):
            case Apply(function="erf", inputs=(argument,)), 1:
                scale, inner = factors(argument)
                if isclose(scale, sqrt(0.5), rel_tol=1e-6) and len(inner) == 1 and same(x, *inner):
                    return apply("gelu", x)
    return None


def _for_each_row(value: Value) -> Value | None:
    """What `value` repeats along its last axis."""
    if isinstance(value, View) and value.access == Access((*dense(value.shape[:-1]).strides, 0)):
        return value.inputs[0] if value.inputs[0].size == prod(value.shape[:-1]) else None
    return None


def _averaged(value: Value | None) -> Value | None:
    """What `value` is the mean of, along the last axis."""
    if isinstance(value, Computed) and value.op == Reduce("add", averaged=True):
        (x,), ((_, length, inner),) = value.inputs, value.forms
        return x if (length, inner) == (x.shape[-1], 1) else None
    return None


def _rms_eps(x: Value, root: Value | None, past_reshapes: bool = True) -> float | None:
    """The eps, if `root` is sqrt(mean x² + eps) along the last axis."""
    match root:
        case Apply(function="sqrt", inputs=(total,)):
            mean, eps = _addend(total)
            squares = _averaged(unreshaped(mean) if past_reshapes else mean)
            return eps if squares and factors(squares) == (1, [x, x]) else None
    return None


def _layer_norm(centred: Value, root: Value | None, past_reshapes: bool) -> Value | None:
    """`centred` over `root`, if that is (x - mean x) / sqrt(mean (x - mean x)² + eps)."""
    match centred:
        case Apply(function="subtract", inputs=(x, mean)):
            averaged, eps = _averaged(_for_each_row(mean)), _rms_eps(centred, root, past_reshapes)
            if averaged and same(averaged, x) and eps is not None:
                return normalised(x, [-1], eps)
    return None


def layer_norm(value: Value) -> Value | None:
    """As a quotient, along an axis that is also the last as the model lists them."""
    if isinstance(value, Apply) and value.function == "divide":
        return _layer_norm(value.inputs[0], _for_each_row(value.inputs[1]), past_reshapes=False)
    return None


def any_layer_norm(value: Value, _: ReadOnce) -> Value | None:
    """Also by a reciprocal, or over the channels of an image."""
    divided = _divided_by_row(value)
    return _layer_norm(*divided, past_reshapes=True) if divided and not value.wide else None


def either_way_round(value: Value) -> list[tuple[Value, ...]]:
    """The two factors of a product, either way round."""
    is_product = isinstance(value, Apply) and value.function == "multiply"
    return [value.inputs, value.inputs[::-1]] if is_product else []


def _divided_by_row(value: Value) -> tuple[Value, Value | None] | None:
    """The x and the r of x / r or x (1 / r), where r is one number for each row."""
    if isinstance(value, Apply) and value.function == "divide":
        return value.inputs[0], _for_each_row(value.inputs[1])
    for x, inverse in either_way_round(value):
        match _for_each_row(inverse):
            case Apply(function="divide", inputs=(one, root)) if scalar(one) == 1:
                return x, root
    return None


def unscaled_rms_norm(value: Value) -> tuple[Value, float] | None:
    """The x and eps of x / sqrt(mean x² + eps)."""
    if value.wide or prod(value.shape[-1:]) > WIDEST_RMS_NORM:
        return None
    divided = _divided_by_row(value)
    return (divided[0], eps) if divided and (eps := _rms_eps(*divided)) is not None else None


def rms_norm(value: Value) -> tuple[Value, float, Any] | None:
    """The x, eps and scale of x / sqrt(mean x² + eps) * scale."""
    for normed, gain in either_way_round(value):
        if not value.wide and (norm := unscaled_rms_norm(normed)):
            scale = by_channel(gain, value.shape[-1])
            return None if scale is None else (*norm, scale)
    return None


def gate(value: Value) -> tuple[Value, Gate] | None:
    """The x of x sigmoid(x) or of GELU's tanh approximation, and which of them it is."""
    match value:
        case Apply(function="multiply", inputs=(x, Apply(function="sigmoid", inputs=(again,)))):
            return (x, "silu") if same(x, again) else None
        case Apply(function="silu", inputs=(x,)):
            return x, "silu"
        case Apply(function="gelu_tanh", inputs=(x,)):
            return x, "gelu_tanh"
    return None
