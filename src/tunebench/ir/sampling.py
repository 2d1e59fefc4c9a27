"""How a decoder's next token is chosen from its logits. kernels/choose_token.cu does the same."""

from typing import Any

import numpy as np

from tunebench.ir.precision import Array

SAMPLING = np.dtype(
    [
        ("seed", np.uint64),
        ("prompt_length", np.int32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("temperature", np.float32),
        ("repetition_penalty", np.float32),
    ],
    align=True,
)
"""The settings of one sequence. A temperature of 0 is greedy, and a `top_k` of 0 is none."""
NO_TOKEN = -1
"""Chosen from logits that are not all finite."""


def gumbel_noise(seed: int, position: int, count: int) -> Array:
    """For each token. It is a hash (SplitMix64), so it does not depend on what was drawn before."""
    bits = (np.arange(count, dtype=np.uint64) + (position << 32)) * 0x9E3779B97F4A7C15 + seed
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    noise: Array = -np.log(-np.log1p(-((bits >> 41) + 0.5) / (1 << 23)))
    return noise


def next_token(logits: Array, seen: Array, sampling: Any) -> int:
    """In transformers' order: the penalty, the temperature, top-k, top-p, and a draw."""
    scores, penalty = logits.copy(), sampling["repetition_penalty"]
    seen_logits = logits[known := seen[seen != NO_TOKEN]]
    scores[known] = np.where(seen_logits < 0, seen_logits * penalty, seen_logits / penalty)
    if not np.isfinite(scores).all():
        return NO_TOKEN
    if not sampling["temperature"]:
        return int(scores.argmax())
    scaled = (scores.astype(np.float64) - scores.max()) / sampling["temperature"]
    ranked = np.sort(scaled)[::-1]
    ranked = ranked[ranked >= ranked[: sampling["top_k"] or None][-1]]
    if sampling["top_p"] < 1:
        mass = np.exp(ranked).cumsum()
        ranked = ranked[: mass.searchsorted(sampling["top_p"] * mass[-1]) + 1]
    noise = gumbel_noise(int(sampling["seed"]), len(seen) - 1, len(scores))
    return int(np.where(scaled >= ranked[-1], scaled + noise, -np.inf).argmax())
