"""The LSTM."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.products import linear
from tunebench.ir import ops
from tunebench.ir.indexing import concatenated, padded
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Declined,
    Value,
    computed,
    constant,
    known,
    reshaped,
    scalar,
    sliced,
    transposed,
)

USUAL_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]
PERSISTENT_WIDTHS = (32, 64, 96, 128)
"""Those whose weights fit on a multiprocessor of every tier."""
WAYS = {"forward": 1, "reverse": 1, "bidirectional": 2}
BACKWARDS = {1: slice(None, None, -1)}


def _in_our_order(gates: Array) -> Array:
    """[ways, 4H, ...] from ONNX's i, o, f, g to i, f, g, o."""
    by_gate = gates.reshape(len(gates), 4, -1)[:, [0, 2, 3, 1]]
    return by_gate.reshape(gates.shape).astype(np.float32)


def _one_way(drive: Value, recurrent: Array, start: Value, backwards: bool) -> list[Value]:
    """The states [B, T, H], the last state and the last cell [B, 1, H], from `start` [B, 1, 2H]."""
    hidden = recurrent.shape[1]
    first_row = padded(start, [(0, 0), (0, 0), (0, 2 * hidden)])
    rows = concatenated([first_row, sliced(drive, BACKWARDS) if backwards else drive], 1)
    y = computed(ops.Lstm(hidden, 1, bare=True), rows, rows.shape, recurrent=recurrent)
    states, *last = (sliced(y, {1: span}) for span in (slice(-1), slice(-2, -1), slice(-1, None)))
    return [sliced(states, BACKWARDS) if backwards else states, *last]


def _lstm(
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    state: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    x, (ways, _, hidden) = x if layout else transposed(x, (1, 0, 2)), recurrent.shape
    count, frames, width = x.shape
    if WAYS.get(direction) != ways:
        raise ValueError(f"its direction is {direction!r}, with weights for {ways}")
    gates = ways, 4 * (hidden_size or hidden)
    if (weight.shape, recurrent.shape) != ((*gates, width), (*gates, gates[1] // 4)):
        raise ValueError("its weights do not fit its input and hidden_size")
    if peepholes or input_forget:
        raise Declined("with peepholes" if peepholes else "with input_forget")
    if activations and list(activations) != USUAL_ACTIVATIONS * ways:
        raise Declined(f"with activations {', '.join(activations)}")
    if lengths and (known(lengths, "sequence_lens") != frames).any():
        raise Declined("with sequence_lens")
    biases = known(bias, "a bias") if bias else np.zeros((ways, 8 * hidden))
    w, r = (_in_our_order(known(each, "weights")) for each in (weight, recurrent))
    b = _in_our_order(biases.reshape(ways, 2, -1).sum(1))
    zeros = constant(np.zeros((count, ways, hidden), np.float32))
    starts = [(s if layout else transposed(s, (1, 0, 2))) if s else zeros for s in (state, cell)]

    halves = []
    for way in range(ways):
        start = concatenated([sliced(each, {1: slice(way, way + 1)}) for each in starts], 2)
        backwards = way == 1 or direction == "reverse"
        halves.append(_one_way(linear(x, w[way]) + b[way], r[way], start, backwards))
    states, last_states, last_cells = zip(*halves, strict=True)
    y = concatenated(states, 2)
    if ways == 2 and hidden in PERSISTENT_WIDTHS and all(scalar(each) == 0 for each in starts):
        weights = {"0.weight": w.reshape(8 * hidden, -1), "0.bias": b.ravel(), "0.recurrent": r}
        y = computed(ops.Lstm(hidden, 1), x, (count, 1, *x.shape[1:]), y.shape, **weights)
        ahead, behind = slice(hidden), slice(hidden, None)
        last_states = sliced(y, {1: slice(-1, None), 2: ahead}), sliced(y, {1: slice(1), 2: behind})
    y = reshaped(y, (count, frames, ways, hidden))
    last = [concatenated(each, 1) for each in (last_states, last_cells)]
    if layout:
        return [y, *last]
    return [transposed(y, (1, 2, 0, 3)), *(transposed(each, (1, 0, 2)) for each in last)]


OPERATORS: dict[str, Callable[..., Any]] = {"LSTM": _lstm}
