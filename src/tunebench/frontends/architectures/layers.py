"""Layers that several architectures share, read from a checkpoint into a graph."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.ir import ops
from tunebench.ir.graph import GraphBuilder, Tensor
from tunebench.ir.ops import Access, Call, Load, Map
from tunebench.ir.precision import Array

BATCH_NORM_EPS = 1e-5
PIXEL_ALIGNMENT = 4


@dataclass
class Layers:
    checkpoint: Checkpoint
    graph: GraphBuilder = field(default_factory=GraphBuilder)

    def has(self, name: str) -> bool:
        return name in self.checkpoint

    def take(self, name: str, *shape: int) -> Array:
        return self.checkpoint.take(name, *shape)

    def pixels(self, channels: int, size: tuple[int, int]) -> Tensor:
        """The input of an image model, turned channels last."""
        pixels = self.graph.input(Tensor("pixels", (channels, *size), "float32"))
        aligned = -(-channels // PIXEL_ALIGNMENT) * PIXEL_ALIGNMENT
        return self.graph.add("channels_last", ops.ChannelsLast(aligned), pixels)

    def filters(self, conv: str, norm: str | None, op: ops.Conv, channels: int) -> dict[str, Array]:
        """A convolution's weights, channels last, with the batch norm after it folded in."""
        weight = self.take(f"{conv}.weight", op.channels, channels, *op.window)
        stored = [name for name in (f"{conv}.bias", f"{conv}.weight_bias") if self.has(name)]
        if stored or norm is None:
            bias = self.take(stored[0] if stored else f"{conv}.bias", op.channels)
        else:
            bias = np.zeros(op.channels, np.float32)
        if norm is not None:
            scale, shift, mean, variance = (
                self.take(f"{norm}.{part}", op.channels).astype(np.float64)
                for part in ("weight", "bias", "running_mean", "running_var")
            )
            with np.errstate(invalid="ignore", divide="ignore"):
                gain = (scale / np.sqrt(variance + BATCH_NORM_EPS)).astype(np.float32)
            self.checkpoint.finite(f"{norm}.weight / sqrt(running_var)", gain)
            weight, bias = weight * gain[:, None, None, None], shift + (bias - mean) * gain
        return {"weight": weight.transpose(0, 2, 3, 1), "bias": bias}

    def conv(self, name: str, op: ops.Conv, weights: dict[str, Array], *inputs: Tensor) -> Tensor:
        added = inputs[0].shape[-1] - weights["weight"].shape[-1]  # By `pixels`.
        padded = np.pad(weights["weight"], ((0, 0), (0, 0), (0, 0), (0, added)))
        return self.graph.add(name, op, *inputs, weights={**weights, "weight": padded})

    def linear(self, name: str, op: ops.Linear, *inputs: Tensor) -> Tensor:
        weights = {
            "weight": self.take(f"{name}.weight", op.channels, inputs[0].shape[-1]),
            "bias": self.take(f"{name}.bias", op.channels),
        }
        return self.graph.add(name, op, *inputs, weights=weights)

    def norm(self, name: str, op: ops.LayerNorm | ops.InstanceNorm, x: Tensor) -> Tensor:
        weights = {
            "scale": self.take(f"{name}.weight", x.shape[-1]),
            "shift": self.take(f"{name}.bias", x.shape[-1]),
        }
        return self.graph.add(name, op, x, weights=weights)

    def tanh(self, name: str, x: Tensor) -> Tensor:
        """Of a vector."""
        return self.graph.add(name, Map(x.shape, (Load(0, Access((1,))), Call("tanh", (0,)))), x)

    def channels_first(self, name: str, x: Tensor) -> Tensor:
        *places, channels = x.shape
        strides = (prod(x.shape[axis + 1 :]) for axis in range(len(places)))
        op = Map((channels, *places), (Load(0, Access((1, *strides))),))
        return self.graph.add(name, op, x)

    def self_attention(self, name: str, x: Tensor, *mask: Tensor, biased: bool = True) -> Tensor:
        """Queries, keys and values from one matrix product, then fused attention."""
        width, heads = x.shape[-1], self.checkpoint.setting("num_attention_heads", int)
        if heads < 1 or width % heads:
            raise self.checkpoint.unimplemented(f"{heads} heads on a hidden size of {width}")
        parts = [f"{name}.{part}" for part in ("query", "key", "value")]
        weight = np.concatenate([self.take(f"{part}.weight", width, width) for part in parts])
        bias: Array = np.zeros(3 * width, np.float32)
        if biased:
            bias = np.concatenate([self.take(f"{part}.bias", width) for part in parts])
        weights = {"weight": weight, "bias": bias}
        projected = self.graph.add(f"{name}.qkv", ops.Linear(3 * width), x, weights=weights)
        return self.graph.add(name, ops.Attention(heads), projected, *mask)
