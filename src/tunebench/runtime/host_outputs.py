"""Outputs that were computed on the host, by a tail or by ONNX Runtime, as callers get them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tunebench.devices.interop import ArrayLibrary, to_host
from tunebench.ir.graph import Graph


def for_caller(value: Any, library: ArrayLibrary) -> Any:
    """Narrow floats become float32, and a scalar has shape [1]. Text and the like stay."""
    if isinstance(value, list):
        return [for_caller(each, library) for each in value]
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSU":
        return value
    is_narrow = value.dtype.name in ("float16", "bfloat16")
    array = np.require(np.atleast_1d(value), np.float32 if is_narrow else value.dtype, ["C", "W"])
    return library.for_caller(library.view(array))


def joined(runs: Sequence[Mapping[str, Any]], ragged: Collection[str]) -> Mapping[str, Any]:
    """The outputs of several runs as one. A `ragged` one is a list, with an array for each run."""
    if len(runs) == 1:
        return runs[0]
    return {
        name: [run[name] for run in runs]
        if name in ragged or len({np.shape(run[name])[1:] for run in runs}) > 1
        else np.concatenate([np.atleast_1d(run[name]) for run in runs])
        for name in (runs[0] if runs else ragged)
    }


def after_tail(graph: Graph, count: int, results: Any, library: ArrayLibrary) -> Any:
    """A model's outputs, from the `results` of its boundaries. It waits for device arrays."""
    tail, runs = graph.tail, 1 if graph.batched else count
    assert tail
    results = results if graph.results[1:] else {graph.results[0].name: results}
    read = {name: np.split(to_host(results[name]), runs or 1) for name in tail.reads}
    made = [tail.run({name: each[run] for name, each in read.items()}) for run in range(runs)]
    for name, value in joined(made, ragged=tail.writes).items():
        results[name] = for_caller(value, library)
    return (
        {name: results[name] for name in tail.outputs}
        if tail.outputs[1:]
        else results[tail.outputs[0]]
    )
