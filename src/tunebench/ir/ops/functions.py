"""Elementwise functions as plain NumPy, in the precision of their arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from math import pi, sqrt
from typing import Any, Literal, get_args

import numpy as np

from tunebench.ir.precision import Array

ElementwiseActivation = Literal[
    "relu", "leaky_relu", "abs", "gelu", "gelu_tanh", "silu", "hard_swish", "relu6"
]
ELEMENTWISE_ACTIVATIONS: tuple[ElementwiseActivation, ...] = get_args(ElementwiseActivation)
Activation = Literal["none", ElementwiseActivation, "log_softmax"]
Combiner = Literal["add", "multiply", "maximum", "minimum"]
LEAKY_SLOPE = 0.01


def activate(x: Array, activation: Activation) -> Any:
    match activation:
        case "none":
            return x
        case "relu":
            return np.maximum(x, 0)
        case "leaky_relu":
            return np.maximum(x, x * LEAKY_SLOPE)
        case "abs":
            return np.abs(x)
        case "gelu":
            return 0.5 * x * (1 + erf(x * sqrt(0.5)))
        case "gelu_tanh":
            return x * sigmoid(sqrt(8 / pi) * x * (1 + 0.044715 * x * x))
        case "silu":
            return x * sigmoid(x)
        case "hard_swish":
            return x * np.clip(x / 6 + 0.5, 0, 1)
        case "relu6":
            return np.clip(x, 0, 6)
        case "log_softmax":
            shifted = x - x.max(-1, keepdims=True)
            return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def erf(x: Array) -> Any:
    if x.dtype == np.float64:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)
    # NumPy has no erf. Abramowitz and Stegun 7.1.26 is good to 1.5e-7, which is float32's own.
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = 1.061405429 * t
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += coefficient
        series *= t
    return np.copysign(1 - series * np.exp(-x * x), x)


def _erf_near_zero(x: Array) -> Any:
    """In float32, `erf` has a small absolute error, which near 0 is a large relative one."""
    if x.dtype == np.float64:
        return erf(x)
    squares = x * x
    series = 2 / sqrt(pi) * x * (1 + squares * (squares * (1 / 10 - squares / 42) - 1 / 3))
    return np.where(squares < 1 / 16, series, erf(x))


def sigmoid(x: Array) -> Any:
    with np.errstate(over="ignore"):  # By tanh it would lose its small values.
        return 1 / (1 + np.exp(-x))


COMBINERS: dict[Combiner, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{str(name): function for name, function in COMBINERS.items()},
    **{name: partial(activate, activation=name) for name in ELEMENTWISE_ACTIVATIONS},
    "subtract": np.subtract,
    "divide": np.divide,
    "power": np.power,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "erf": _erf_near_zero,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "atanh": np.arctanh,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "floor": np.floor,
    "trunc": np.trunc,
    "rint": np.rint,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
}
"""kernels/functions.cuh has the same. A boolean is 1 or 0."""
TYPED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "bits": lambda x: x.view(np.int64),
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "fmod": np.fmod,
    "modulo": np.mod,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "left_shift": np.left_shift,
    "right_shift": np.right_shift,
}
"""Those that need a type to compute in. kernels/typed.cuh has these, and all of the above.

Integers wrap, a quotient is rounded towards 0, and dividing an integer by 0 gives 0.
"""
COMPARISONS, ROUNDINGS = {"less", "less_equal", "equal"}, {"floor", "trunc", "rint"}


def converted(x: Any, element: str) -> Array:
    """As a C cast, except that a float also wraps, as the integer that it is cut to."""
    x, wanted = np.asarray(x), np.dtype(element)
    if x.dtype.kind == "f" and wanted.kind != "f":
        whole = x.astype(np.int64)
        x = np.where(x < 0, whole.astype(wanted), x.astype(wanted)) if wanted == "u8" else whole
    return np.asarray(x, wanted)


def called(function: str, arguments: Sequence[Any], element: str | None = None) -> Array:
    """With an `element`, the arguments are converted to that NumPy type, and so is the result."""
    if not element:
        return np.asarray(FUNCTIONS[function](*arguments))
    result = (FUNCTIONS | TYPED_FUNCTIONS)[function](*(converted(x, element) for x in arguments))
    return np.asarray(result, None if function == "bits" else element)
