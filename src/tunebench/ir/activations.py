"""Activations and gates as plain NumPy, in the precision of their arguments."""

import math
from typing import Any

import numpy as np

from tunebench.ir import ops
from tunebench.ir.precision import Array


def activate(x: Array, activation: ops.Activation) -> Any:
    match activation:
        case "none":
            return x
        case "relu":
            return np.maximum(x, 0)
        case "leaky_relu":
            return np.maximum(x, x * ops.LEAKY_SLOPE)
        case "abs":
            return np.abs(x)
        case "gelu":
            return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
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


def sigmoid(x: Array) -> Any:
    with np.errstate(over="ignore"):  # By tanh it would lose its small values.
        return 1 / (1 + np.exp(-x))


def lstm_step(gates: Array, cell: Array) -> tuple[Array, Array]:
    """The next state and cell [B, H], from the sums [B, 4H] of gates i, f, g and o."""
    i, f, g, o = np.split(gates, 4, axis=1)
    cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(cell), cell
