"""Reductions, softmax and norms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunebench.frontends.onnx.operators.arithmetic import divide
from tunebench.frontends.onnx.operators.movement import integers, is_exact
from tunebench.ir.axes import Along
from tunebench.ir.ops import Combiner, Softmax
from tunebench.ir.reductions import TERMS, averaged, moved, normalised, reduced, rms
from tunebench.ir.values import Declined, Value, apply, known, reshaped

STANDARDISED_AXES = 0, 2, 3


@dataclass(frozen=True)
class _Over:
    """Combines along a node's axes, in the node's type."""

    axes: Sequence[int]
    types: Sequence[int]

    def __call__(self, function: Combiner, x: Value) -> Value:
        return reduced(function, x, self.axes, exactly=is_exact(self.types[0]))

    def mean(self, x: Value) -> Value:
        if not is_exact(self.types[0]):
            return averaged(x, self.axes)
        total = self("add", x)
        return divide(total, x.size // total.size, types=self.types)


Reducer = Callable[[_Over, Value], Value]


def _log_sum_exp(over: _Over, x: Value) -> Value:
    peak = over("maximum", x)
    peak = apply("where", apply("equal", peak - peak, 0), peak, 0.0)  # Infinity shifts nothing.
    return apply("log", over("add", apply("exp", x - peak))) + peak


def _reduction(reducer: Reducer) -> Callable[..., Value]:
    def operator(
        x: Value,
        given: Value | None = None,
        *,
        types: Sequence[int],
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        if keepdims not in (0, 1):
            raise ValueError(f"keepdims is {keepdims}")
        chosen = integers(given, axes, "axes") or range(0 if noop_with_empty_axes else x.rank)
        y = reducer(_Over(chosen, types), x)
        dropped = {axis % x.rank for axis in chosen if not keepdims}
        return reshaped(y, [n for axis, n in enumerate(y.shape) if axis not in dropped])

    return operator


def _cumulative_sum(x: Value, along: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """By rounds of adding shifted copies, which keeps integers exact in every math mode."""
    axis = known(along, "an axis").item()
    length, span = x.shape[axis], 1

    def shifted(x: Value, by: int) -> Value:
        return moved(x, axis, -by, by) if reverse else moved(x, axis, by, -by)

    x = shifted(x, 1) if exclusive else x
    while span < length:
        x = sum((shifted(x, by) for by in range(span, length, span)[: TERMS - 1]), x)
        span *= TERMS
    return x


def softmax_axes(x: Value, axis: int | None, opset: int) -> Sequence[int]:
    """Until opset 13 it ran over all the axes from `axis` on."""
    if axis is not None and not -x.rank <= axis < x.rank:
        raise ValueError(f"it has no axis {axis}")
    first = (axis if axis is not None else 1 if opset < 13 else -1) % x.rank
    return range(first, x.rank) if opset < 13 else [first]


def _softmax(x: Value, *, opset: int, logarithm: bool, axis: int | None = None) -> Value:
    return Along.axes(x, softmax_axes(x, axis, opset)).through(Softmax(logarithm))


def _by_channel(values: Value, x: Value) -> Value:
    return reshaped(values, (-1, *[1] * (x.rank - 2)))


def _layer_norm(
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = range(axis % x.rank, x.rank)
    y, mean = normalised(x, axes, epsilon) * scale, averaged(x, axes)
    return [y + shift if shift else y, mean, apply("divide", 1, rms(x - mean, axes, epsilon))]


def _rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return x / rms(x, range(axis % x.rank, x.rank), epsilon) * scale


def _standardised(
    x: Value, *, axes: Sequence[int] = STANDARDISED_AXES, epsilon: float = 1e-9
) -> Value:
    centred = x - averaged(x, axes)
    return centred / (rms(centred, axes, 0) + epsilon)


def _instance_norm(x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    return normalised(x, range(2, x.rank), epsilon) * _by_channel(scale, x) + _by_channel(shift, x)


def _group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    groups = reshaped(x, (x.shape[0], num_groups, x.shape[1] // num_groups, -1))
    scale, shift = (reshaped(each, (num_groups, -1, 1)) for each in (scale, shift))
    return reshaped(normalised(groups, (2, 3), epsilon) * scale + shift, x.shape)


def _batch_norm(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode or outputs > 1:  # Until opset 14, only its outputs told.
        raise Declined("in training mode")
    if not spatial:
        raise Declined("with spatial=0")
    gain = scale / apply("sqrt", variance + epsilon)
    return x * _by_channel(gain, x) + _by_channel(shift - mean * gain, x)


REDUCERS: dict[str, Reducer] = {
    "Sum": lambda over, x: over("add", x),
    "Mean": _Over.mean,
    "Max": lambda over, x: over("maximum", x),
    "Min": lambda over, x: over("minimum", x),
    "Prod": lambda over, x: over("multiply", x),
    "L1": lambda over, x: over("add", apply("abs", x)),
    "L2": lambda over, x: apply("sqrt", over("add", x * x)),
    "SumSquare": lambda over, x: over("add", x * x),
    "LogSum": lambda over, x: apply("log", over("add", x)),
    "LogSumExp": _log_sum_exp,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"Reduce{name}": _reduction(reducer) for name, reducer in REDUCERS.items()},
    "CumSum": _cumulative_sum,
    "GlobalAveragePool": lambda x: averaged(x, range(2, x.rank)),
    "GlobalMaxPool": lambda x: reduced("maximum", x, range(2, x.rank)),
    "Softmax": partial(_softmax, logarithm=False),
    "LogSoftmax": partial(_softmax, logarithm=True),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "MeanVarianceNormalization": _standardised,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
}
