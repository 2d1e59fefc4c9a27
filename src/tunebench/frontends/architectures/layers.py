"""Layers that several architectures share, as unfused values with a checkpoint's weights.

A value's first axis is the batch, of one item, and its channels are last. Each layer goes by its
module's name, which the boundary that it becomes takes too.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.ir import ops
from tunebench.ir.graph import Port, Tensor
from tunebench.ir.ops import Shape
from tunebench.ir.values import (
    Computed,
    Input,
    PlainGraph,
    SideBySide,
    Value,
    apply,
    operation,
    transposed,
)
from tunebench.ir.weights import AnyArray, LazyArray, derived

BATCH_NORM_EPS = 1e-5

relu, gelu = partial(apply, "relu"), partial(apply, "gelu")


def named(name: str, x: Value) -> Value:
    x.name = name
    return x


def side_by_side(name: str, *parts: Value) -> Value:
    shape = *parts[0].shape[:-1], sum(x.shape[-1] for x in parts)
    return SideBySide(shape=shape, inputs=parts, name=name)


def channels_first(name: str, x: Value) -> Value:
    return named(name, transposed(x, (0, x.rank - 1, *range(1, x.rank - 1))))


def linear(name: str, x: Value, weight: AnyArray, bias: AnyArray | None = None) -> Value:
    op = ops.Linear(weight.shape[0], biased=bias is not None)
    return operation(name, op, x, weight=weight, **{} if bias is None else {"bias": bias})


@dataclass
class Layers:
    checkpoint: Checkpoint
    inputs: dict[Value, Port] = field(default_factory=dict)
    states: dict[Value, Tensor] = field(default_factory=dict)

    def take(self, name: str, *shape: int) -> LazyArray:
        return self.checkpoint.take(name, *shape)

    def input(self, tensor: Tensor, seen_as: Shape | None = None, rows: int = 1) -> Value:
        x = Input(shape=(1, *tensor.shape), name=tensor.name)
        self.inputs[x] = Port(tensor, seen_as or tensor.shape, rows)
        return x

    def state(self, tensor: Tensor) -> Value:
        self.states[x := Input(shape=(1, *tensor.shape), name=tensor.name)] = tensor
        return x

    def finish(self, output: Value, **how_seen: Any) -> PlainGraph:
        return PlainGraph(self.inputs, output, self.states, **how_seen)

    def pixels(self, channels: int, size: tuple[int, int]) -> Value:
        """The input of an image model, turned channels last."""
        pixels = self.input(Tensor("pixels", (channels, *size), "float32"))
        aligned = channels + -channels % ops.PIXEL_ALIGNMENT
        return operation("channels_last", ops.ChannelsLast(aligned), pixels)

    def conv(
        self, module: str, op: ops.Conv, x: Value, biased: bool = True, swap_axes: bool = False
    ) -> Value:
        """A bias that is stored is used even if it is not `biased`."""
        of_pixels = isinstance(x, Computed) and isinstance(x.op, ops.ChannelsLast)
        depth = x.inputs[0].shape[1] if of_pixels else x.shape[-1]
        weight = self.take(f"{module}.weight", op.channels, depth, *op.window)
        weight = weight.transpose(0, *((3, 2) if swap_axes else (2, 3)), 1)
        if added := x.shape[-1] - depth:
            margins = (0, 0), (0, 0), (0, 0), (0, added)
            weight = derived((*weight.shape[:3], x.shape[-1]), np.pad, weight, margins)
        stored = [x for x in (f"{module}.bias", f"{module}.weight_bias") if x in self.checkpoint]
        bias: AnyArray = np.zeros(op.channels, np.float32)
        if stored or biased:
            bias = self.take(stored[0] if stored else f"{module}.bias", op.channels)
        return operation(module, op, x, weight=weight, bias=bias)

    def batch_norm(self, module: str, x: Value) -> Value:
        parts = "weight", "bias", "running_mean", "running_var"
        scale, shift, mean, variance = (self.take(f"{module}.{p}", x.shape[-1]) for p in parts)
        finite = partial(self.checkpoint.finite, f"{module}.weight / sqrt(running_var)")
        gain: LazyArray = derived(scale.shape, finite, scale / np.sqrt(variance + BATCH_NORM_EPS))
        return apply("add", x * gain, shift - mean * gain)

    def linear(self, module: str, channels: int, x: Value) -> Value:
        weight = self.take(f"{module}.weight", channels, x.shape[-1])
        return linear(module, x, weight, self.take(f"{module}.bias", channels))

    def norm(self, module: str, op: ops.LayerNorm | ops.InstanceNorm, x: Value) -> Value:
        scale, shift = (self.take(f"{module}.{part}", x.shape[-1]) for part in ("weight", "bias"))
        return operation(module, op, x, scale=scale, shift=shift)

    def self_attention(self, module: str, x: Value, *mask: Value, biased: bool = True) -> Value:
        width, heads = x.shape[-1], self.checkpoint.setting("num_attention_heads", int)
        if width % heads:
            raise self.checkpoint.inconsistent(f"has {heads} heads on a hidden size of {width}")

        def project(name: str) -> Value:
            weight = self.take(f"{name}.weight", width, width)
            bias = self.take(f"{name}.bias", width) if biased else np.zeros(width)
            return linear(name, x, weight, bias)

        parts = (project(f"{module}.{part}") for part in ("query", "key", "value"))
        return operation(module, ops.Attention(heads), side_by_side(f"{module}.qkv", *parts), *mask)
