"""The filterbank and the statistics pooling of speaker models."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tunebench.ir.ops.base import Op, Shape, Weights
from tunebench.ir.ops.norms import InstanceNorm
from tunebench.ir.precision import Array


@dataclass(frozen=True)
class Filterbank(Op):
    """Kaldi's log mel filterbank less each bin's mean, [samples] to [frames, bins, 1].

    Weights: `window` [frame], which also scales the samples; `mel` [bins, fft / 2 + 1].
    """

    bins: int = 80
    frame: int = 400
    hop: int = 160
    fft: int = 512
    preemphasis: float = 0.97
    floor: float = 2.0**-23

    def output_shape(self, x: Shape) -> Shape:
        return (x[0] - self.frame) // self.hop + 1, self.bins, 1

    def flops(self, x: Shape) -> int:
        return self.output_shape(x)[0] * 5 * self.fft * (self.fft.bit_length() - 1)

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        frames = sliding_window_view(x, self.frame, axis=1)[:, :: self.hop]
        frames = frames - frames.mean(-1, keepdims=True)
        previous = np.concatenate([frames[..., :1], frames[..., :-1]], axis=-1)
        spectrum = np.fft.rfft((frames - self.preemphasis * previous) * weights["window"], self.fft)
        logs = np.log(np.maximum(np.square(np.abs(spectrum)) @ weights["mel"].T, self.floor))
        return InstanceNorm(eps=None).formula({}, logs)[..., None]


@dataclass(frozen=True)
class StatsPool(Op):
    """Weighted means, then standard deviations, over time: [T, F, C] to [masks, 2 * F * C].

    The second input [masks, L] holds the weights; frame t takes column floor(L t / T).
    """

    masks: int
    variance_floor: float = 1e-10

    def output_shape(self, x: Shape) -> Shape:
        return self.masks, 2 * prod(x[1:])

    def flops(self, x: Shape) -> int:
        return 6 * self.masks * prod(x)

    def formula(self, weights: Weights, x: Array, *more: Array) -> Any:
        frames, (masks,) = x.shape[1], more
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
        return np.concatenate([mean, np.sqrt(np.maximum(variance, self.variance_floor))], axis=2)
