"""Random, non-zero test values that suit what a tensor holds."""

import numpy as np

from tunebench.graph.graph import Tensor
from tunebench.graph.precision import Array


def sample_item(tensor: Tensor, rng: np.random.Generator) -> Array:
    """One item of `tensor`, as float32 or int64."""
    match tensor.content:
        case "values" | "cache":
            return rng.standard_normal(tensor.shape, np.float32)
        case "waveform":
            return rng.uniform(-0.5, 0.5, tensor.shape).astype(np.float32)
        case "tokens":
            return rng.integers(0, tensor.vocabulary, tensor.shape)
        case "position":  # Near the middle, where a step costs what the mean one does.
            return rng.integers(7 * tensor.vocabulary // 16, 9 * tensor.vocabulary // 16 + 1, 1)
        case "padding_mask":
            (length,) = tensor.shape
            return (np.arange(length) <= rng.integers(length // 2, length)).astype(np.int64)
        case "frame_weights":
            return rng.random(tensor.shape, np.float32) * (rng.random(tensor.shape) > 0.3)
