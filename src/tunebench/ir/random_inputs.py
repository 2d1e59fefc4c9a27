"""Random, non-zero test values that suit what a tensor holds."""

import numpy as np

from tunebench.ir.graph import Tensor
from tunebench.ir.precision import Array
from tunebench.ir.scales import rounded

TYPICAL_CODE = 40
"""Of random 8-bit inputs, so that a few are at the ends of int8's range."""


def cache_before_a_run(cache: Tensor, unwritten: float) -> Array:
    """One item's. Its first `depth` keys and values are random, and the same in every layer."""
    (*heads, _, size), values = cache.shape, np.full(cache.shape, unwritten, np.float32)
    earlier = np.random.default_rng(0).standard_normal((*heads, cache.depth, size), np.float32)
    values[..., : cache.depth, :] = earlier
    return values


def sample_item(tensor: Tensor, rng: np.random.Generator) -> Array:
    """One item of `tensor`, as float32 or int64."""
    shape = tensor.item_shape
    match tensor.element:
        case "qint8" | "quint8" | "float8_e4m3fn":
            codes = TYPICAL_CODE * rng.standard_normal(shape, np.float32)
            codes = 2 * np.abs(codes) if tensor.element == "quint8" else codes
            return rounded(codes, tensor.element).astype(np.float32)
    match tensor.content:
        case "values" | "cache":
            return rng.standard_normal(shape, np.float32)
        case "waveform":
            return rng.uniform(-0.5, 0.5, shape).astype(np.float32)
        case "tokens":
            return rng.integers(0, tensor.vocabulary, shape)
        case "position":  # Near the middle, where a step costs what the mean one does.
            steps = tensor.vocabulary - tensor.depth
            return tensor.depth + rng.integers(7 * steps // 16, 9 * steps // 16 + 1, 1)
        case "padding_mask":
            last = rng.integers(shape[-1] // 2, shape[-1], (*shape[:-1], 1))
            return (np.arange(shape[-1]) <= last).astype(np.int64)
        case "spans":
            edges = np.unique([0, *rng.integers(0, shape[0], 3 + shape[0] // 32), shape[0]])
            return np.stack([edges[:-1], edges[1:]], 1).repeat(np.diff(edges), 0)
        case "integers" | "amounts":
            rows = tensor.vocabulary if tensor.content == "integers" else 0
            values = rng.integers(0, rows or 2, shape)
            if not rows and shape[-1:] > (1,):
                values[..., 0] = 1  # It may be a mask, which must leave something to attend to.
            return values
        case "lengths":
            return np.full(shape, tensor.vocabulary)
        case "divisors":
            return rng.integers(1, 9, shape)
        case "counts":
            return rng.integers(2, 9, shape).astype(np.float32)
        case "coarse":  # Exact in every type, so that rounding cannot cross a function's jump.
            return rng.integers(-24, 25, shape).astype(np.float32) / 8
        case "fine":  # Exact in every type too, with fewer ties.
            return np.rint(rng.standard_normal(shape, np.float32) * 32) / 32
        case "positive":  # Where roots, logarithms and quotients are well conditioned.
            return rng.integers(32, 64, shape).astype(np.float32) / 64
        case "negative":
            return rng.integers(-64, -32, shape).astype(np.float32) / 64
        case "small":
            return rng.integers(32, 64, shape).astype(np.float32) / 4096
        case "large":
            return rng.integers(32, 64, shape).astype(np.float32) * 16
        case "frame_weights":
            return rng.random(shape, np.float32) * (rng.random(shape) > 0.3)
