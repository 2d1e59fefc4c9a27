"""The LSTM and the GRU."""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.ops.functions import FUNCTIONS, sigmoid
from tunebench.ir.precision import Array

GRU_ACTIVATIONS = "tanh", "relu", "sigmoid"


@dataclass(frozen=True)
class Lstm(Op):
    """Stacked bidirectional LSTM, [1, T, C] to [1, T, 2 * hidden], forward half first.

    Weights of layer n, with both directions' gates in the order i, f, g, o:
    `n.weight` [8 * hidden, C], `n.bias` [8 * hidden], `n.recurrent` [2, 4 * hidden, hidden].
    """

    hidden: int
    layers: int
    _: KW_ONLY
    bare: bool = False
    """Whether it is only the recurrence of one direction of one layer, [1 + T, 4H] to [T + 1, H].

    The input's first row starts with the first state and cell, and the others are the gates'
    inputs. The output has each state, and then the last cell. Weights: `recurrent` [4H, H].
    """

    def output_shape(self, x: Shape) -> Shape:
        return *x[:-1], self.hidden * (1 if self.bare else 2)

    def flops(self, x: Shape) -> int:
        if self.bare:
            return (x[0] - 1) * 8 * self.hidden**2
        depth = x[-1] + (self.layers - 1) * 2 * self.hidden + self.layers * self.hidden
        return 2 * prod(x[:-1]) * 8 * self.hidden * depth

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        if self.bare:
            return _recur(x[:, 1:], weights["recurrent"], *np.split(x[:, 0], 4, axis=1)[:2])
        x, zeros = x[:, 0], np.zeros((len(x), self.hidden), x.dtype)
        for layer in range(self.layers):
            gates = x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
            (ahead, behind), recurrent = np.split(gates, 2, axis=2), weights[f"{layer}.recurrent"]
            ahead = _recur(ahead, recurrent[0], zeros, zeros)
            behind = _recur(behind[:, ::-1], recurrent[1], zeros, zeros)
            x = np.concatenate([ahead[:, :-1], behind[:, -2::-1]], axis=2)
        return x[:, None]


def _recur(gates: Array, recurrent: Array, state: Array, cell: Array) -> Array:
    """The gates' inputs [B, T, 4H] to each state and then the last cell, [B, T + 1, H]."""
    states = []
    for t in range(gates.shape[1]):
        i, f, g, o = np.split(gates[:, t] + state @ recurrent.T, 4, axis=1)
        cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
        states.append(state := sigmoid(o) * np.tanh(cell))
    return np.stack([*states, cell], axis=1)


@dataclass(frozen=True)
class Gru(Op):
    """The recurrence of one direction of a GRU, [1 + T, 3H] to each state [T, H].

    The input's first row starts with the first state. The others are the inputs of the update
    gate, the reset gate and the new state.
    Weights: `recurrent` [3H, H], and `bias` [H], which is added to the last third's product.
    """

    hidden: int
    reset_after: bool
    """Whether the reset gate scales that product, as in PyTorch, or the state before it."""
    function: str = "tanh"
    """Of the new state. One of `GRU_ACTIVATIONS`."""

    def output_shape(self, x: Shape) -> Shape:
        return x[0] - 1, self.hidden

    def flops(self, x: Shape) -> int:
        return (x[0] - 1) * 6 * self.hidden**2

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        gates, states = 2 * self.hidden, [x[:, 0, : self.hidden]]
        of_gates, of_fresh = np.split(weights["recurrent"].T, [gates], axis=1)
        for drive in x.swapaxes(0, 1)[1:]:
            state = states[-1]
            update, reset = np.split(sigmoid(drive[:, :gates] + state @ of_gates), 2, axis=1)
            if self.reset_after:
                past = reset * (state @ of_fresh + weights["bias"])
            else:
                past = (reset * state) @ of_fresh + weights["bias"]
            fresh = FUNCTIONS[self.function](drive[:, gates:] + past)
            states.append((1 - update) * fresh + update * state)
        return np.stack(states[1:], axis=1)
