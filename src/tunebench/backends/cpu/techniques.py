"""Ways to compute each operation with NumPy. `plain` is the reference's formula in fp32."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod, sqrt
from typing import Any

import numpy as np

from tunebench.ir import ops
from tunebench.ir.ops import Weights, activate
from tunebench.ir.precision import Array

Technique = Callable[..., Any]


def _im2col(op: ops.Conv, weights: Weights, x: Array, *residual: Array, block_bytes: int) -> Any:
    """One matrix product for each block of output rows whose patches fill `block_bytes`."""
    patches, weight = op.patches(x), weights["weight"].reshape(op.channels, -1)
    y = np.empty((*patches.shape[:3], op.channels), np.float32)
    rows = max(1, block_bytes // (4 * prod(patches.shape[2:])))
    for item in range(len(x)):
        for top in range(0, y.shape[1], rows):
            block = np.ascontiguousarray(patches[item, top : top + rows])
            target = y[item, top : top + rows].reshape(-1, op.channels)
            np.matmul(block.reshape(len(target), -1), weight.T, out=target)
    return op.epilogue(y, weights, *residual)


def _plain(op: ops.Op, weights: Weights, *inputs: Array, **how: Any) -> Any:
    return op.formula(weights, *inputs, **how)


def _channel_by_channel(op: ops.ChannelsLast, weights: Weights, x: Array) -> Any:
    y = np.zeros((len(x), *x.shape[2:], op.channels), np.float32)
    for channel in range(x.shape[1]):
        y[..., channel] = x[:, channel]
    return y


def _shifted_maxima(op: ops.MaxPool, weights: Weights, x: Array) -> Any:
    patches = op.patches(x)
    return reduce(np.maximum, (patches[:, :, :, r, s] for r, s in np.ndindex(op.window)))


def _mean_as_product(op: ops.MeanPool, weights: Weights, x: Array) -> Any:
    pixels = x.reshape(len(x), -1, x.shape[-1])
    return np.full(pixels.shape[1], 1 / pixels.shape[1], np.float32) @ pixels


def _layer_norm_in_place(op: ops.LayerNorm, weights: Weights, x: Array) -> Any:
    y = x - x.mean(-1, keepdims=True)
    y /= np.sqrt(np.vecdot(y, y)[..., None] / x.shape[-1] + op.eps)
    y *= weights["scale"]
    y += weights["shift"]
    return y


def _instance_norm_by_channel(op: ops.InstanceNorm, weights: Weights, x: Array) -> Any:
    """With each channel contiguous, NumPy sums pairwise and float32 is enough."""
    y = x.reshape(len(x), -1, x.shape[-1]).swapaxes(1, 2).copy()
    y -= y.mean(-1, keepdims=True)
    if op.eps is not None:
        y *= weights["scale"][:, None] / np.sqrt(np.square(y).mean(-1, keepdims=True) + op.eps)
        y += weights["shift"][:, None]
    return activate(y, op.activation).swapaxes(1, 2).reshape(x.shape)


def _attention_in_place(op: ops.Attention, weights: Weights, x: Array, *mask: Array) -> Any:
    queries, keys, values = x.reshape(*x.shape[:2], 3, op.heads, -1).transpose(2, 0, 3, 1, 4)
    scores = (queries / sqrt(queries.shape[-1])) @ keys.swapaxes(2, 3)
    if mask:
        np.copyto(scores, ops.MASKED_SCORE, where=mask[0][:, None, None] == 0)
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    mixed = scores @ values / scores.sum(-1, keepdims=True)
    return mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)


def _lstm_both_ways(op: ops.Lstm, weights: Weights, x: Array) -> Any:
    """Steps the two directions together, with one tanh for all gates."""
    x, hidden = x[:, 0], op.hidden
    # sigmoid(z) = (1 + tanh(z / 2)) / 2 for gates i, f and o; gate g is tanh itself.
    halve = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), hidden)
    lift = 1 - halve
    for layer in range(op.layers):
        drive = x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        ahead, behind = np.split(drive.swapaxes(0, 1), 2, axis=2)
        steps = np.stack([ahead, behind[::-1]], axis=1) * halve  # [T, 2, B, 4H]
        recurrent = np.ascontiguousarray(weights[f"{layer}.recurrent"].swapaxes(1, 2) * halve)
        states = np.empty((*steps.shape[:3], hidden), np.float32)
        state = cell = np.zeros_like(states[0])
        for t, step in enumerate(steps):
            gates = np.tanh(step + state @ recurrent) * halve + lift
            i, f, g, o = gates.reshape(2, -1, 4, hidden).transpose(2, 0, 1, 3)
            cell = f * cell + i * g
            state = states[t] = o * np.tanh(cell)
        x = np.concatenate([states[:, 0], states[::-1, 1]], axis=2).swapaxes(0, 1)
    return x[:, None]


def _filterbank_in_float64(op: ops.Filterbank, weights: Weights, x: Array) -> Any:
    return op.formula(weights, x.astype(np.float64))


def _stats_pool_by_mask(op: ops.StatsPool, weights: Weights, x: Array, masks: Array) -> Any:
    """One mask at a time, so that the temporaries stay in the cache."""
    parts = [op.formula(weights, x, masks[:, [i]]) for i in range(op.masks)]
    return np.concatenate(parts, axis=1)


def _by_item(op: ops.Op, weights: Weights, *inputs: Array) -> Any:
    items = ([x[i : i + 1] for x in inputs] for i in range(len(inputs[0])))
    return np.concatenate([op.formula(weights, *item) for item in items])


_PLAIN: dict[str, Technique] = {"plain": _plain}
_TECHNIQUES: dict[type[ops.Op], dict[str, Technique]] = {
    ops.Conv: {
        "im2col_4mib": partial(_im2col, block_bytes=4 << 20),
        "im2col_512kib": partial(_im2col, block_bytes=512 << 10),
        **_PLAIN,
    },
    ops.Linear: {**_PLAIN, "transposed_product": partial(_plain, swapped=True)},
    ops.ChannelsLast: {"channel_by_channel": _channel_by_channel, **_PLAIN},
    ops.MaxPool: {"shifted_maxima": _shifted_maxima, **_PLAIN},
    ops.MeanPool: {**_PLAIN, "as_product": _mean_as_product},
    ops.LayerNorm: {"in_place": _layer_norm_in_place, **_PLAIN},
    ops.InstanceNorm: {**_PLAIN, "by_channel": _instance_norm_by_channel},
    ops.Attention: {"in_place": _attention_in_place, **_PLAIN},
    ops.Lstm: {"both_ways_at_once": _lstm_both_ways, **_PLAIN},
    ops.Filterbank: {**_PLAIN, "float64": _filterbank_in_float64},
    ops.StatsPool: {**_PLAIN, "by_mask": _stats_pool_by_mask},
}
_BY_ITEM: dict[str, Technique] = {**_PLAIN, "by_item": _by_item}
_WITH_OPTIONS: dict[type[ops.Op], dict[str, Technique]] = {
    ops.Linear: _TECHNIQUES[ops.Linear],
    ops.Attention: {**_PLAIN, "by_32_queries": partial(_plain, queries_at_once=32)},
}


def for_op(op: ops.Op) -> dict[str, Technique]:
    """By name, the best guess first."""
    return (_WITH_OPTIONS if op.options else _TECHNIQUES).get(type(op), _BY_ITEM)
