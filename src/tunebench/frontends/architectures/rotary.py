"""The rotary embedding that a decoder's config.json describes."""

import sys
from collections.abc import Iterator, Mapping
from math import pi
from typing import Any

import numpy as np

from tunebench.frontends.checkpoints.accounting import other_keys
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.ir.precision import Array

KINDS = ("default", "linear", "llama3")
USUAL_THETA = 10000.0
FIRST_CONTEXT = "original_max_position_embeddings"
KEYS = (
    *("type", "rope_type", "rope_theta", "partial_rotary_factor"),
    *("factor", "low_freq_factor", "high_freq_factor", FIRST_CONTEXT),
)


def _parameters(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """transformers 5 keeps them in one place, and earlier versions in several."""
    config = checkpoint.config
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, Mapping):
        raise checkpoint.inconsistent(f"has rope_scaling: {nested!r}")
    beside = {"rope_theta": USUAL_THETA, "partial_rotary_factor": 1}
    beside |= {key: config[key] for key in beside if config.get(key) is not None}
    beside[FIRST_CONTEXT] = config.get("max_position_embeddings", 0)
    overriding = {FIRST_CONTEXT: config[FIRST_CONTEXT]} if FIRST_CONTEXT in config else {}
    return {**beside, "rope_type": nested.get("type", "default"), **nested, **overriding}


def lacking(checkpoint: Checkpoint) -> Iterator[str]:
    parameters = _parameters(checkpoint)
    if parameters["rope_type"] not in KINDS:
        yield f"rope_scaling of type {parameters['rope_type']!r}"
    else:
        yield from (f"rope_parameters with {each}" for each in other_keys(parameters, KEYS))
    if parameters["partial_rotary_factor"] != 1:
        yield f"partial_rotary_factor: {parameters['partial_rotary_factor']!r}"
    if checkpoint.config.get("rope_interleaved"):
        yield "rope_interleaved: True"


def frequencies(checkpoint: Checkpoint, head_size: int) -> Array:
    """The radians a token by which each pair of a head turns."""
    parameters = _parameters(checkpoint)

    def number(key: str) -> float:
        value = parameters.get(key)
        if not isinstance(value, int | float) or not 0 < value < sys.float_info.max:
            raise checkpoint.inconsistent(
                f"needs a positive {key} for its rotary embedding, and has {value!r}"
            )
        return float(value)

    plain: Array = number("rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    if parameters["rope_type"] == "default":
        return plain
    slowed = plain / number("factor")
    if parameters["rope_type"] == "linear":
        return slowed
    # Llama 3 slows only the pairs that turned few times within the original context.
    turns = plain * number(FIRST_CONTEXT) / (2 * pi)
    low, high = number("low_freq_factor"), number("high_freq_factor")
    kept = np.interp(turns, (low, max(low, high)), (0, 1))
    return np.asarray(slowed + kept * (plain - slowed))
