"""Elementwise arithmetic, comparisons and activations."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, pi, sqrt
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tunebench.frontends.onnx.number_types import DType, reach_of
from tunebench.frontends.onnx.reading import dtype_of
from tunebench.ir.values import Declined, Operand, Value, apply, known, scalar

FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
NAMED_AS_OURS = (
    *("Add", "Equal", "Less", "Where", "Abs", "Floor", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos"),
    *("Relu", "Sigmoid", "Softplus", "Tanh"),
    *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh", "Expm1", "Log1p"),
)

where, less, equal = (partial(apply, name) for name in ("where", "less", "equal"))


def type_of(types: Sequence[int], place: int = 0) -> DType:
    """That of an input."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(types[place]))


def _in_its_type(function: str) -> Callable[..., Value]:
    """For a function that has no form for plain floats."""

    def operator(*operands: Operand, types: Sequence[int]) -> Value:
        is_single = types[0] in FLOATS and types[0] != TensorProto.DOUBLE
        return apply(function, *operands, element="float32" if is_single else type_of(types).name)

    return operator


def divide(a: Value, b: Operand, *, types: Sequence[int]) -> Value:
    return a / b if types[0] in FLOATS else _in_its_type("quotient")(a, b, types=types)


def _mod(a: Value, b: Value, *, types: Sequence[int], fmod: int = 0) -> Value:
    return _in_its_type("fmod" if fmod else "modulo")(a, b, types=types)


def _bit_shift(x: Value, by: Value, *, types: Sequence[int], direction: str) -> Value:
    function = {"LEFT": "left_shift", "RIGHT": "right_shift"}[direction]
    return _in_its_type(function)(x, by, types=types)


def _folded(function: str) -> Callable[..., Value]:
    return lambda *inputs: reduce(partial(apply, function), inputs)


def _negated(x: Value) -> Value:
    return equal(x, 0)


def _is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return equal(x, -inf) * detect_negative + equal(x, inf) * detect_positive


def _power(x: Value, exponent: Value, *, types: Sequence[int]) -> Value:
    if scalar(exponent) in (2, 3) and exponent.size == 1 and exponent.rank <= x.rank:
        return x * x if scalar(exponent) == 2 else x * x * x
    if types[0] in FLOATS or types[1] in FLOATS:
        return apply("power", x, exponent)
    # In doubles, as in ONNX Runtime. A GPU's power may fall just short of the integer.
    power = apply("rint", apply("power", x, exponent, element="float64"), element="float64")
    return apply("cast", power, element=type_of(types).name)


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


def _shrink(x: Value, *, bias: float = 0, lambd: float = 0.5) -> Value:
    return where(less(x, -lambd), x + bias, where(less(lambd, x), x - bias, 0.0))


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


def cast(
    x: Value, *, to: int, types: Sequence[int], saturate: int = 1, round_mode: str = "up"
) -> Value:
    """Floats of 16 and 32 bits are all computed in the math mode's own type."""
    if (target := dtype_of(to)) is None:
        raise Declined(f"to {TensorProto.DataType.Name(to).lower()}")
    if to == TensorProto.BOOL:
        return _negated(equal(x, 0))
    if to in FLOATS and to != TensorProto.DOUBLE:
        return x
    if x.wide and types[0] in FLOATS and types[0] != TensorProto.DOUBLE:
        x = apply("cast", x, element="float32")  # The cast that made it a float has not rounded it.
    if to == TensorProto.DOUBLE:
        return x
    if types[0] in FLOATS:  # One that 32 bits cannot hold has no defined result.
        x, fits = x if x.integral else apply("trunc", x), target in (np.int32, np.int64)
    else:
        is_small = target.kind == "i" and reach_of(x) <= np.iinfo(target.name).max
        fits = is_small or np.can_cast(type_of(types), target)
    return x if fits else apply("cast", x, element=target.name)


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
    "Div": divide,
    "Mod": _mod,
    "BitShift": _bit_shift,
    "BitwiseAnd": _in_its_type("bitwise_and"),
    "BitwiseOr": _in_its_type("bitwise_or"),
    "BitwiseXor": _in_its_type("bitwise_xor"),
    "BitwiseNot": lambda x, *, types: _in_its_type("bitwise_xor")(x, -1, types=types),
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
    "Shrink": _shrink,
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
