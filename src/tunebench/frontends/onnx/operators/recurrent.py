"""The LSTM, the GRU and the plain RNN. In here a sequence is [B, T, C], and a state [B, 1, H]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.arithmetic import less, where
from tunebench.frontends.onnx.operators.products import linear
from tunebench.ir import ops
from tunebench.ir.indexing import concatenated, gathered_along, padded
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Declined,
    Value,
    apply,
    broadcast,
    computed,
    constant,
    known,
    rearranged,
    reshaped,
    scalar,
    sliced,
    transposed,
)

PERSISTENT_WIDTHS = (32, 64, 96, 128)
"""Those of an LSTM whose weights fit on a multiprocessor of every tier."""
BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""Whether each way of a direction runs from the end."""
PINNED = 1000.0
"""A gate with this input is open whatever the state, and with its negative is shut."""

OneWay = Callable[[int, Value, Value], list[Value]]
"""From a way's number, its sequence and its first states: each state, and any last cell."""


def _within(x: Value, lengths: Value) -> Value:
    """[B, T, 1]: whether each step is part of its sequence."""
    return less(np.arange(x.shape[1])[:, None], lengths)


def _at(x: Value, steps: Value) -> Value:
    return gathered_along(x, broadcast(steps, (*steps.shape[:2], x.shape[2])), 1)


def _reversed(x: Value, lengths: Value | None) -> Value:
    """What lies past a sequence's end stays where it is."""
    if not lengths:
        return sliced(x, {1: slice(None, None, -1)})
    steps = np.arange(x.shape[1])[:, None]
    return _at(x, where(_within(x, lengths), lengths - (steps + 1), steps))


@dataclass
class _Layer:
    """What the three have in common. Weights are [ways, gates, hidden, ...], in ONNX's order."""

    x: Value
    weight: Array
    recurrent: Array
    biases: Array
    """[2, ways, gates, hidden]: the input's and the state's."""
    lengths: Value | None
    """[B, 1, 1], unless all sequences are whole."""
    starts: list[Value]
    """[B, ways, hidden] each."""
    direction: str
    layout: int

    @classmethod
    def of(
        cls, inputs: Sequence[Any], gates: int, direction: str, hidden_size: int, layout: int
    ) -> "_Layer":
        x, weight, recurrent, bias, lengths, *starts = inputs
        x, (ways, _, hidden) = x if layout else transposed(x, (1, 0, 2)), recurrent.shape
        (count, frames, width), rows = x.shape, (ways, gates * (hidden_size or hidden))
        if len(BACKWARDS.get(direction, ())) != ways:
            raise ValueError(f"its direction is {direction!r}, with weights for {ways}")
        if (weight.shape, recurrent.shape) != ((*rows, width), (*rows, rows[1] // gates)):
            raise ValueError("its weights do not fit its input and hidden_size")
        w, r = (known(w, "weights").reshape(ways, gates, hidden, -1) for w in (weight, recurrent))
        biases = known(bias, "a bias") if bias else np.zeros((ways, 2 * gates * hidden))
        biases = biases.reshape(ways, 2, gates, hidden).swapaxes(0, 1).astype(np.float32)
        are_whole = not lengths or scalar(lengths) == frames
        lengths = None if are_whole else reshaped(lengths, (count, 1, 1))
        zeros = constant(np.zeros((count, ways, hidden), np.float32))
        starts = [(s if layout else transposed(s, (1, 0, 2))) if s else zeros for s in starts]
        return cls(x, w, r, biases, lengths, starts, direction, layout)

    @property
    def hidden(self) -> int:
        return int(self.recurrent.shape[-1])

    def run(self, one_way: OneWay) -> list[Value]:
        """The states [B, T, ways H], and the last states and any last cells [B, ways, H]."""
        found, lengths = [], self.lengths
        for way, backwards in enumerate(BACKWARDS[self.direction]):
            start = concatenated([sliced(s, {1: slice(way, way + 1)}) for s in self.starts], 2)
            drive = linear(self.x, self.weight[way].reshape(-1, self.x.shape[2]))
            drive = drive + self.biases[:, way].sum(0).ravel()
            states, *cell = one_way(way, _reversed(drive, lengths) if backwards else drive, start)
            last = [sliced(states, {1: slice(-1, None)}), *cell]
            if lengths:
                last[0] = _at(states, apply("minimum", lengths, states.shape[1]) - 1)
                last = [where(less(0, lengths), each, 0.0) for each in last]
                states = where(_within(states, lengths), states, 0.0)
            found.append([_reversed(states, lengths) if backwards else states, *last])
        states_by_way, *last_by_way = zip(*found, strict=True)
        return [concatenated(states_by_way, 2), *(concatenated(each, 1) for each in last_by_way)]

    def in_its_layout(self, y: Value, *last: Value) -> list[Value]:
        y = reshaped(y, (*y.shape[:2], -1, self.hidden))
        if self.layout:
            return [y, *last]
        return [transposed(y, (1, 2, 0, 3)), *(transposed(each, (1, 0, 2)) for each in last)]


def _recurrence(op: ops.Op, drive: Value, start: Value, **weights: Array) -> Value:
    first_row = padded(start, [(0, 0), (0, 0), (0, drive.shape[2] - start.shape[2])])
    rows = concatenated([first_row, drive], 1)
    return computed(op, rows, rows.shape, None, **weights)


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
    inputs = x, weight, recurrent, bias, lengths, state, cell
    layer = _Layer.of(inputs, 4, direction, hidden_size, layout)
    hidden, ways = layer.hidden, len(layer.weight)
    if (peepholes and scalar(peepholes) != 0) or input_forget:
        raise Declined("with input_forget" if input_forget else "with peepholes")
    if activations and [name.lower() for name in activations] != ["sigmoid", "tanh", "tanh"] * ways:
        raise Declined(f"with activations {', '.join(activations)}")
    ours = [0, 2, 3, 1]  # From ONNX's i, o, f, g to i, f, g, o.
    layer.weight, layer.biases = layer.weight[:, ours], layer.biases[:, :, ours]
    r = layer.recurrent[:, ours].reshape(ways, -1, hidden)

    def one_way(way: int, drive: Value, start: Value) -> list[Value]:
        if layer.lengths:  # Past a sequence's end, the cell takes nothing in and forgets nothing.
            holding = np.repeat([-PINNED, PINNED, 0, 0], hidden)
            drive = where(_within(drive, layer.lengths), drive, holding)
        y = _recurrence(ops.Lstm(hidden, 1, bare=True), drive, start, recurrent=r[way])
        return [sliced(y, {1: slice(-1)}), sliced(y, {1: slice(-1, None)})]

    y, last_states, last_cells = layer.run(one_way)
    from_zeros = all(scalar(each) == 0 for each in layer.starts)
    if ways == 2 and hidden in PERSISTENT_WIDTHS and from_zeros and not layer.lengths:
        w, b = layer.weight.reshape(8 * hidden, -1), layer.biases.sum(0).ravel()
        weights = {"0.weight": w, "0.bias": b, "0.recurrent": r}
        form = y.shape[0], 1, *layer.x.shape[1:]
        y = computed(ops.Lstm(hidden, 1), layer.x, form, y.shape, **weights)
        ends = {1: slice(-1, None), 2: slice(hidden)}, {1: slice(1), 2: slice(hidden, None)}
        last_states = concatenated([sliced(y, end) for end in ends], 1)
    return layer.in_its_layout(y, last_states, last_cells)


def _by_gru(layer: _Layer, activations: Sequence[str], reset_after: bool) -> list[Value]:
    """`activations` has that of the new state, for each way."""
    names = [name.lower() for name in activations]
    if not set(names) <= set(ops.GRU_ACTIVATIONS):
        raise Declined(f"with activations {', '.join(activations)}")
    reset_biases = layer.biases[1, :, 2] * reset_after
    layer.biases[1, :, 2] -= reset_biases

    def one_way(way: int, drive: Value, start: Value) -> list[Value]:
        op, r = ops.Gru(layer.hidden, reset_after, names[way]), layer.recurrent[way]
        weights = {"recurrent": r.reshape(-1, layer.hidden), "bias": reset_biases[way]}
        return [_recurrence(op, drive, start, **weights)]

    return layer.in_its_layout(*layer.run(one_way))


def _gru(
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    state: Value | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    if {name.lower() for name in activations[::2]} != {"sigmoid"}:
        raise Declined(f"with activations {', '.join(activations)}")
    inputs = x, weight, recurrent, bias, lengths, state
    layer = _Layer.of(inputs, 3, direction, hidden_size, layout)
    return _by_gru(layer, activations[1::2], bool(linear_before_reset))


def _rnn(
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    state: Value | None = None,
    *,
    activations: Sequence[str] = ("Tanh", "Tanh"),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    """A GRU that keeps nothing of its state, and resets nothing."""
    inputs = x, weight, recurrent, bias, lengths, state
    layer, gates = _Layer.of(inputs, 1, direction, hidden_size, layout), (2, 0)
    layer.weight = np.pad(layer.weight, [(0, 0), gates, (0, 0), (0, 0)])
    layer.recurrent = np.pad(layer.recurrent, [(0, 0), gates, (0, 0), (0, 0)])
    layer.biases = np.pad(layer.biases, [(0, 0), (0, 0), gates, (0, 0)])
    layer.biases[0, :, :2] = [[-PINNED], [PINNED]]
    return _by_gru(layer, activations, reset_after=True)


def _reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    def batch_first(x: Value) -> Value:
        return rearranged(x, lambda a: a.swapaxes(0, batch_axis))

    rows = batch_first(x)
    y = _reversed(reshaped(rows, (*rows.shape[:2], -1)), reshaped(lengths, (-1, 1, 1)))
    return batch_first(reshaped(y, rows.shape))


OPERATORS: dict[str, Callable[..., Any]] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN": _rnn,
    "ReverseSequence": _reverse_sequence,
}
