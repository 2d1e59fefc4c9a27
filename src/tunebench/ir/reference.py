"""What each operation means, as plain NumPy.

The formulas keep the precision of their arguments. In float64 they are the reference that every
candidate is checked against.
"""

import math
from collections.abc import Iterator, Sequence
from functools import singledispatch
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tunebench.ir import activations, array_formulas, array_ops, decoder_formulas, decoder_ops, ops
from tunebench.ir.activations import activate, lstm_step
from tunebench.ir.graph import Boundary, Graph, Weights
from tunebench.ir.precision import Array

MASKED_SCORE = -1e30
"""Finite, so that a sequence with every key masked attends evenly instead of giving NaN."""
FILES = tuple(
    Path(file or "")
    for file in (__file__, activations.__file__, array_formulas.__file__, decoder_formulas.__file__)
)
"""Those that hold formulas."""


def exact(op: ops.Op, weights: Weights, inputs: Sequence[Array]) -> Array:
    """One operation in float64."""
    widened = [x if x.dtype == np.int64 else x.astype(np.float64, copy=False) for x in inputs]
    if isinstance(op, ops.TokenEmbedding):  # Spares a float64 copy of the whole vocabulary.
        weights = {**weights, "positions": weights["positions"].astype(np.float64)}
    elif not isinstance(op, decoder_ops.WordEmbedding | array_ops.Map):
        weights = {name: weight.astype(np.float64) for name, weight in weights.items()}
    return np.asarray(formula(op, weights, *widened))


def exact_boundary(boundary: Boundary, inputs: Sequence[Array]) -> Array:
    """The items of `inputs` may have any shape, so long as their elements are in order."""
    shaped = [x.reshape(-1, *each.shape) for x, each in zip(inputs, boundary.inputs, strict=True)]
    output = exact(boundary.op, boundary.weights, shaped)
    return output.reshape(len(inputs[0]), *boundary.output.item_shape)


def exact_model(graph: Graph, inputs: Sequence[Array]) -> Array:
    """A whole model in float64."""
    if graph.unsupported:
        return graph.unsupported.solve(inputs)
    graph = graph.at_once or graph
    values = {x.name: np.zeros((len(inputs[0]), *x.shape)) for x in graph.state}
    values |= {port.tensor.name: x for port, x in zip(graph.inputs, inputs, strict=True)}
    last_reader = {x.name: boundary for boundary in graph.boundaries for x in boundary.inputs}
    for boundary in graph.boundaries:
        arguments = [values[x.name] for x in boundary.inputs]
        values = {name: x for name, x in values.items() if last_reader.get(name) is not boundary}
        values[boundary.name] = exact_boundary(boundary, arguments)
    return values[graph.output.tensor.name].reshape(-1, *graph.output.tensor.shape)


@singledispatch
def formula(op: ops.Op, weights: Weights, /, *inputs: Array) -> Any:
    raise NotImplementedError(op)


for _kind, _meaning in (array_formulas.FORMULAS | decoder_formulas.FORMULAS).items():
    formula.register(_kind, _meaning)


def windows(x: Array, op: ops.Conv | ops.MaxPool, fill: float = 0) -> Array:
    """A view [B, P, Q, R, S, C] of the input under each position of the window."""
    (top, left), (down, across) = op.padding, op.stride
    if top or left:
        x = np.pad(x, ((0, 0), (top, top), (left, left), (0, 0)), constant_values=fill)
    view = sliding_window_view(x, op.window, axis=(1, 2))
    return np.moveaxis(view[:, ::down, ::across], 3, 5)


def epilogue(op: ops.Conv | ops.Linear, y: Array, bias: Array, residual: Sequence[Array]) -> Any:
    y += bias
    if residual:
        y += residual[0]
    y = activate(y, op.activation)
    if isinstance(op, ops.Conv) and op.pool > 1:
        kept = y.shape[2] // op.pool * op.pool
        return np.maximum.reduce([y[:, :, i : kept : op.pool] for i in range(op.pool)])
    return y


@formula.register
def _conv(op: ops.Conv, weights: Weights, x: Array, *residual: Array) -> Any:
    patches, weight = windows(x, op), weights["weight"]
    y = sum(
        np.tensordot(patches[:, :, :, row], weight[:, row], axes=((3, 4), (1, 2)))
        for row in range(op.window[0])
    )
    return epilogue(op, np.asarray(y), weights["bias"], residual)


@formula.register
def _linear(op: ops.Linear, weights: Weights, x: Array, *residual: Array) -> Any:
    return epilogue(op, np.tensordot(x, weights["weight"], (-1, 1)), weights["bias"], residual)


@formula.register
def _activate(op: ops.Activate, weights: Weights, x: Array) -> Any:
    return activate(x, op.activation)


@formula.register
def _channels_last(op: ops.ChannelsLast, weights: Weights, x: Array) -> Any:
    return np.pad(np.moveaxis(x, 1, 3), ((0, 0), (0, 0), (0, 0), (0, op.channels - x.shape[1])))


@formula.register
def _max_pool(op: ops.MaxPool, weights: Weights, x: Array) -> Any:
    return windows(x, op, fill=-np.inf).max(axis=(3, 4))


@formula.register
def _mean_pool(op: ops.MeanPool, weights: Weights, x: Array) -> Any:
    return x.mean(axis=(1, 2))


@formula.register
def _layer_norm(op: ops.LayerNorm, weights: Weights, x: Array) -> Any:
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + op.eps)
    return normal * weights["scale"] + weights["shift"]


@formula.register
def _instance_norm(op: ops.InstanceNorm, weights: Weights, x: Array) -> Any:
    axes = tuple(range(1, x.ndim - 1))
    # NumPy adds naively along outer axes, which over thousands of frames needs float64.
    y = x - x.mean(axes, np.float64, keepdims=True).astype(x.dtype)
    if op.eps is not None:
        variance = np.square(y).mean(axes, np.float64, keepdims=True).astype(x.dtype)
        y = y / np.sqrt(variance + op.eps) * weights["scale"] + weights["shift"]
    return activate(y, op.activation)


def split_heads(x: Array, heads: int) -> Iterator[Array]:
    """Queries, keys and values, each [B, heads, T, head size]."""
    return iter(x.reshape(*x.shape[:2], 3, heads, -1).transpose(2, 0, 3, 1, 4))


@formula.register
def _attention(op: ops.Attention, weights: Weights, x: Array, *mask: Array) -> Any:
    queries, keys, values = split_heads(x, op.heads)
    scores = queries @ keys.swapaxes(2, 3) / math.sqrt(queries.shape[-1])
    if mask:
        scores = np.where(mask[0][:, None, None] != 0, scores, MASKED_SCORE)
    mixed = np.exp(activate(scores, "log_softmax")) @ values
    return mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)


@formula.register
def _token_embedding(op: ops.TokenEmbedding, weights: Weights, ids: Array) -> Any:
    places = np.arange(ids.shape[1])
    if op.padding_id is not None:
        real = ids != op.padding_id
        places = real.cumsum(1) * real + op.padding_id
    return weights["words"][ids] + weights["positions"][places]


@formula.register
def _class_token(op: ops.ClassToken, weights: Weights, x: Array) -> Any:
    tokens = x.reshape(len(x), -1, x.shape[-1])
    return np.pad(tokens, ((0, 0), (1, 0), (0, 0))) + weights["positions"]


@formula.register
def _first_token(op: ops.FirstToken, weights: Weights, x: Array) -> Any:
    return x[:, 0]


def _recur(drive: Array, recurrent: Array) -> Array:
    """One direction of one LSTM layer: gate inputs [B, T, 4H] to states [B, T, H]."""
    states = np.empty((*drive.shape[:2], recurrent.shape[1]), drive.dtype)
    state = cell = np.zeros_like(states[:, 0])
    for t in range(drive.shape[1]):
        state, cell = lstm_step(drive[:, t] + state @ recurrent.T, cell)
        states[:, t] = state
    return states


@formula.register
def _lstm(op: ops.Lstm, weights: Weights, x: Array) -> Any:
    x = x[:, 0]
    for layer in range(op.layers):
        drive = x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        (ahead, behind), recurrent = np.split(drive, 2, axis=2), weights[f"{layer}.recurrent"]
        halves = _recur(ahead, recurrent[0]), _recur(behind[:, ::-1], recurrent[1])[:, ::-1]
        x = np.concatenate(halves, axis=2)
    return x[:, None]


def windowed_frames(op: ops.Filterbank, weights: Weights, x: Array) -> Any:
    frames = sliding_window_view(x, op.frame, axis=1)[:, :: op.hop]
    frames = frames - frames.mean(-1, keepdims=True)
    previous = np.concatenate([frames[..., :1], frames[..., :-1]], axis=-1)
    return (frames - op.preemphasis * previous) * weights["window"]


def centred_log_mel(op: ops.Filterbank, weights: Weights, power: Array) -> Any:
    logs = np.log(np.maximum(power @ weights["mel"].T, op.floor))
    return formula(ops.InstanceNorm(eps=None), {}, logs)[..., None]


@formula.register
def _filterbank(op: ops.Filterbank, weights: Weights, x: Array) -> Any:
    spectrum = np.fft.rfft(windowed_frames(op, weights, x), op.fft)
    return centred_log_mel(op, weights, np.square(np.abs(spectrum)))


@formula.register
def _stats_pool(op: ops.StatsPool, weights: Weights, x: Array, masks: Array) -> Any:
    frames = x.shape[1]
    x = x.reshape(len(x), 1, frames, -1)
    share = masks[:, :, np.arange(frames) * masks.shape[2] // frames, None]
    total = share.sum(2)
    total = np.where(total == 0, 1, total)
    mean = (share * x).sum(2) / total
    spread = (share * np.square(x - mean[:, :, None])).sum(2)
    freedom = total - np.square(share).sum(2) / total
    # Under two frames there is no variance, and the formula would give 0 / 0.
    defined = (np.count_nonzero(share, axis=2) > 1) & (freedom > 0)
    variance = np.where(defined, spread / np.where(defined, freedom, 1), 0)
    return np.concatenate([mean, np.sqrt(np.maximum(variance, op.variance_floor))], axis=2)
