"""Elementwise arithmetic, comparisons and activations."""

from collections.abc import Callable
from functools import partial, reduce
from math import inf, pi, sqrt
from typing import Any

from onnx import TensorProto

from tunebench.ir.values import Declined, Operand, Value, apply, known, scalar

FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
WIDE_INTEGERS = TensorProto.INT32, TensorProto.INT64
NAMED_AS_OURS = (
    *("Add", "Equal", "Less", "Where", "Abs", "Floor", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos"),
    *("Relu", "Sigmoid", "Softplus", "Tanh"),
    *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"),
)

where, less, equal = (partial(apply, name) for name in ("where", "less", "equal"))


def _folded(function: str) -> Callable[..., Value]:
    return lambda *inputs: reduce(partial(apply, function), inputs)


def _negated(x: Value) -> Value:
    return equal(x, 0)


def _is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return equal(x, -inf) * detect_negative + equal(x, inf) * detect_positive


def _power(x: Value, exponent: Value) -> Value:
    if scalar(exponent) in (2, 3) and exponent.size == 1 and exponent.rank <= x.rank:
        return x * x if scalar(exponent) == 2 else x * x * x
    return apply("power", x, exponent)


def _clip(
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float = -inf,
    max: float = inf,
) -> Value:
    """The bounds were attributes until opset 11."""
    x = apply("maximum", x, low or min) if low or min > -inf else x
    return apply("minimum", x, high or max) if high or max < inf else x


def _hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return _clip(x * alpha + beta, min=0.0, max=1.0)


def _leaky(x: Value, slope: Operand) -> Value:
    return where(less(x, 0), x * slope, x)


def _elu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(less(x, 0), (apply("exp", x) - 1) * alpha, x)


def _selu(
    x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return _elu(x, alpha=alpha) * gamma


def _gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        return apply("gelu", x)
    return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * sqrt(2 / pi)) + 1)


def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """Every floating type is computed in the math mode's own."""
    if to in FLOATS:
        return x
    if to == TensorProto.BOOL:
        return _negated(equal(x, 0))
    if to in WIDE_INTEGERS:
        return x if x.integral else apply("trunc", x)
    raise Declined(f"to {TensorProto.DataType.Name(to).lower()}")


def _dropout(
    x: Value,
    share: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0,
    seed: int = 0,
) -> Value:
    if training and known(training, "training_mode"):
        raise Declined("in training mode")
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name.lower()) for name in NAMED_AS_OURS},
    "Sub": partial(apply, "subtract"),
    "Mul": partial(apply, "multiply"),
    "Div": partial(apply, "divide"),
    "Round": partial(apply, "rint"),
    "LessOrEqual": partial(apply, "less_equal"),
    "And": partial(apply, "multiply"),
    "Or": partial(apply, "maximum"),
    "Sum": _folded("add"),
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Mean": lambda *inputs: _folded("add")(*inputs) / len(inputs),
    "Neg": lambda x: x * -1,
    "Ceil": lambda x: apply("floor", x * -1) * -1,
    "Sign": lambda x: less(0, x) - less(x, 0),
    "Reciprocal": lambda x: apply("divide", 1, x),
    "Acosh": lambda x: apply("asinh", apply("sqrt", x - 1) * apply("sqrt", x + 1)),
    "Pow": _power,
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: apply("less_equal", b, a),
    "Not": _negated,
    "Xor": lambda a, b: _negated(equal(a, b)),
    "IsNaN": lambda x: _negated(equal(x, x)),
    "IsInf": _is_infinite,
    "Clip": _clip,
    "LeakyRelu": lambda x, *, alpha=0.01: _leaky(x, alpha),
    "PRelu": _leaky,
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(less(alpha, x), x, 0.0),
    "Elu": _elu,
    "Selu": _selu,
    "Celu": lambda x, *, alpha=1.0: where(less(x, 0), (apply("exp", x / alpha) - 1) * alpha, x),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Swish": lambda x, *, alpha=1.0: x * apply("sigmoid", x * alpha),
    "Mish": lambda x: x * apply("tanh", apply("softplus", x)),
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Cast": cast,
    "Identity": lambda x: x,
    "Dropout": _dropout,
}
