"""Reads a user's own inputs for a model, from .npy or safetensors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tunebench.config.settings import Budget
from tunebench.errors import InputError
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.precision import WIDE_TYPES, Array
from tunebench.lowering.token_types import ports_with_token_types, with_token_types
from tunebench.runtime.arguments import checked_items

MOST_SAMPLES = 32
"""Each needs a float64 reference."""
MOST_UNDER_A_FLOOR, MOST_BYTES = 256, 256 << 20
"""A share, or a least value, takes more items to tell. Their inputs and outputs are all held."""


def _arrays(path: Path, graph: Graph) -> tuple[list[Array], dict[str, Array]]:
    if path.suffix == ".npy":
        return [np.load(path, mmap_mode="r", allow_pickle=False)], {}
    named = load_file(path)
    return (list(named.values()), {}) if len(named) == len(graph.inputs) == 1 else ([], named)


def _unrounded(values: Array, tensor: Tensor) -> Array:
    """The reference gets the user's own values, so that rounding them counts as an error."""
    element = tensor.element if tensor.element in WIDE_TYPES else np.result_type(values, np.float32)
    return np.array(values, element).reshape(len(values), *tensor.shape)


def _most_items(graph: Graph, budget: Budget | None) -> int:
    if not (budget and budget.has_floor):
        return MOST_SAMPLES
    item_bytes = sum(x.tensor.layout(1, "fp32").nbytes for x in (*graph.inputs, graph.output))
    return max(MOST_SAMPLES, min(MOST_UNDER_A_FLOOR, MOST_BYTES // item_bytes))


def read_samples(file: str, graph: Graph, budget: Budget | None = None) -> list[Array]:
    """For each input, the first items. In the file they are shaped as for a call.

    Token types that the graph leaves out come last, unless they are all 0.
    """
    ports, most = ports_with_token_types(graph), _most_items(graph, budget)
    try:
        items = checked_items(ports, *_arrays(Path(file), graph))
    except (OSError, ValueError, TypeError, EOFError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the samples {file} ({error}). Save them as .npy or .safetensors."
        ) from error
    except InputError as error:
        raise InputError(f"The samples {file} do not fit the model. {error}") from error
    samples = [
        _unrounded(x[:most], port.tensor)
        for port, x in zip(ports, items, strict=True)
        if port in graph.inputs or x[:most].any()
    ]
    if not len(samples[0]) or not all(np.isfinite(x).all() for x in samples):
        raise InputError(f"The samples {file} are empty, or hold NaN or infinity. Mend the file.")
    return samples


def graph_for(samples: Sequence[Array], graph: Graph) -> Graph:
    """The one that a call on these samples runs."""
    return with_token_types(graph) if len(samples) > len(graph.inputs) else graph
