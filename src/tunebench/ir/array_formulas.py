"""What each operation of array_ops.py means, as plain NumPy."""

from collections.abc import Callable
from functools import partial, reduce
from math import pi, sqrt
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tunebench.ir import array_ops as ops
from tunebench.ir.activations import activate, erf, lstm_step, sigmoid
from tunebench.ir.graph import Weights
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array


def _erf(x: Array) -> Any:
    """In float32, `erf` has a small absolute error, which near 0 is a large relative one."""
    if x.dtype == np.float64:
        return erf(x)
    squares = x * x
    series = 2 / sqrt(pi) * x * (1 + squares * (squares * (1 / 10 - squares / 42) - 1 / 3))
    return np.where(squares < 1 / 16, series, erf(x))


COMBINERS: dict[ops.Combiner, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{str(name): function for name, function in COMBINERS.items()},
    **{name: partial(activate, activation=name) for name in ("relu", "abs", "gelu")},
    "subtract": np.subtract,
    "divide": np.divide,
    "power": np.power,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "erf": _erf,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "trunc": np.trunc,
    "rint": np.rint,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
}
"""kernels/functions.cuh has the same. Truth is 1 or 0."""


def _gathered(flat: Array, access: ops.Access, shape: Shape, index: Array) -> Any:
    named = (index >= -access.choices) & (index < access.choices)
    at = np.where(named, index, 0).astype(np.int64) % access.choices * access.choice_stride
    axes = np.indices(shape, sparse=True)
    at = at + access.offset + sum(a * s for a, s in zip(axes, access.strides, strict=True))
    found = np.take_along_axis(flat, at.reshape(len(at), -1), axis=1)
    return np.where(named, found.reshape(-1, *shape), np.nan)


def strided(flat: Array, access: ops.Access, shape: Shape) -> Array:
    sizes = [end - start for start, end in access.box] if access.box else shape
    strides = flat.strides[0], *(stride * flat.itemsize for stride in access.strides)
    inside: Array = as_strided(flat[:, access.offset :], (len(flat), *sizes), strides)
    if not access.box:
        return inside
    whole = np.full((len(flat), *shape), access.fill, np.result_type(flat, np.float32))
    whole[:, *(slice(*span) for span in access.box)] = inside
    return whole


def _map(op: ops.Map, weights: Weights, *inputs: Array) -> Any:
    real = np.result_type(*inputs, np.float32)
    values: list[Any] = []

    def evaluate(step: ops.MapStep) -> Any:
        match step:
            case ops.Call(function, arguments):
                return FUNCTIONS[function](*(values[each] for each in arguments))
            case ops.Load(source, access, index):
                tensor = weights[source][None] if isinstance(source, str) else inputs[source]
                flat = np.ascontiguousarray(tensor).reshape(len(tensor), -1)
                if index is None:
                    return strided(flat, access, op.shape)
                return _gathered(flat, access, op.shape, values[index])
        return np.full((1,) * (1 + len(op.shape)), step)

    with np.errstate(all="ignore"):  # A branch that `where` drops may be undefined.
        for step in op.steps:
            values.append(np.asarray(evaluate(step), real))  # noqa: PERF401
    return np.broadcast_to(values[-1], (len(inputs[0]), *op.shape))


def _reduce(op: ops.Reduce, weights: Weights, x: Array) -> Any:
    # NumPy adds naively along outer axes, which over thousands of rows needs float64.
    total = COMBINERS[op.function].reduce(x, axis=1, dtype=np.float64)
    return (total / x.shape[1] if op.averaged else total).astype(x.dtype)


def _softmax(op: ops.Softmax, weights: Weights, x: Array) -> Any:
    with np.errstate(invalid="ignore"):  # A row that is all masked gives NaN.
        logs = activate(x.swapaxes(1, 2), "log_softmax").swapaxes(1, 2)
    return logs if op.logarithm else np.exp(logs)


def _resample(op: ops.Resample, weights: Weights, x: Array) -> Any:
    places, shares = weights["places"].astype(np.int64), weights["shares"]

    def tap(number: int) -> Any:
        rows = x[:, places[:, number]]
        rows[:, shares[:, number] == 0] = 0  # It may be infinite.
        return rows * shares[:, number, None]

    with np.errstate(invalid="ignore"):  # Infinities of both signs give NaN.
        return reduce(COMBINERS[op.function], map(tap, range(op.taps)))


def _matmul(op: ops.MatMul, weights: Weights, a: Array, b: Array) -> Any:
    return a @ b


def _grouped_conv(op: ops.GroupedConv, weights: Weights, x: Array) -> Any:
    (top, left), (down, across) = op.padding, op.stride
    height, width, _ = op.output_shape(x.shape[1:])
    x = np.pad(x, ((0, 0), (top, top), (left, left), (0, 0)))
    y = np.tile(weights["bias"], (len(x), height, width, 1))
    for r, s in np.ndindex(op.window):
        under = x[:, r * op.dilation[0] :: down, s * op.dilation[1] :: across][:, :height, :width]
        tap = weights["weight"][:, r, s]
        if op.groups == op.channels == x.shape[-1]:
            y += under * tap[:, 0]
        else:
            by_group = under.reshape(-1, op.groups, tap.shape[1]).swapaxes(0, 1)
            mixed = by_group @ tap.reshape(op.groups, -1, tap.shape[1]).swapaxes(1, 2)
            y += mixed.swapaxes(0, 1).reshape(y.shape)
    return activate(y, op.activation)


def _recurrence(op: ops.Recurrence, weights: Weights, x: Array) -> Any:
    state, cell, *_ = np.split(x[:, 0], 4, axis=1)
    states = []
    for t in range(1, x.shape[1]):
        state, cell = lstm_step(x[:, t] + state @ weights["recurrent"].T, cell)
        states.append(state)
    return np.stack([*states, cell], axis=1)


FORMULAS: dict[type, Callable[..., Any]] = {
    ops.Map: _map,
    ops.Reduce: _reduce,
    ops.Softmax: _softmax,
    ops.Resample: _resample,
    ops.MatMul: _matmul,
    ops.GroupedConv: _grouped_conv,
    ops.Recurrence: _recurrence,
}
