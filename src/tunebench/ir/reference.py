"""Operations and whole models in float64, which every candidate is checked against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunebench.ir import ops, scales
from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.ops.functions import activate
from tunebench.ir.ops.norms import over_rms
from tunebench.ir.precision import WIDE_TYPES, Array
from tunebench.ir.random_inputs import cache_before_a_run
from tunebench.ir.weights import LazyArray

FILES = (Path(__file__), Path(scales.__file__), *sorted(Path(ops.__file__).parent.glob("*.py")))
"""Those that hold formulas."""
Compute = Callable[[Boundary, Sequence[Array]], Array]


def widened(inputs: Sequence[Array]) -> list[Array]:
    return [x if x.dtype.name in WIDE_TYPES else x.astype(np.float64) for x in inputs]


def _linear_by_blocks(op: ops.Linear, weights: Mapping[str, Any], x: Array, *more: Array) -> Any:
    """Threads each take a block of the channels, and widen no more of the weight than that."""
    weight, columns = weights["weight"], np.arange(op.columns).reshape(-1, op.channels)
    rows = x.reshape(-1, x.shape[-1])
    rows = rows if op.eps is None else over_rms(rows, op.eps)
    y = np.empty((len(rows), op.channels))

    def compute(block: slice, values: Array) -> None:
        second_half = [np.asarray(weight[columns[1, block]])] if op.gated else []
        own = {"weight": np.vstack([values, *second_half], dtype=np.float64)}
        if op.biased:
            own["bias"] = weights["bias"][columns[:, block].ravel()]
        part = replace(op, channels=len(values), activation="none", eps=None)
        y[:, block] = part.formula(own, rows)

    weight[columns[0]].map_blocks(compute)
    y = y.reshape(*x.shape[:-1], -1)
    return activate(y + more[0] if more else y, op.activation)


def exact(op: ops.Op, weights: Mapping[str, Any], inputs: Sequence[Array]) -> Array:
    """One operation in float64. Its weights may be lazy. The result is never scaled or rounded."""
    weights, formula = scales.unscaled_weights(weights, np.float64), op.formula
    # Tables are only looked up, so no more of them is read or widened than that takes.
    lazy, weight = weights if isinstance(op, ops.Map) else ["words"], weights.get("weight")
    if isinstance(op, ops.Linear) and isinstance(weight, LazyArray) and weight.has_blocks:
        formula, lazy = partial(_linear_by_blocks, op), ["weight"]
    weights = {n: w if n in lazy else np.asarray(w, np.float64) for n, w in weights.items()}
    return np.asarray(formula(weights, *scales.unscaled_inputs(weights, widened(inputs))))


def exact_boundary(boundary: Boundary, inputs: Sequence[Array]) -> Array:
    """The items of `inputs` may have any shape, so long as their elements are in order."""
    shaped = [x.reshape(-1, *each.shape) for x, each in zip(inputs, boundary.inputs, strict=True)]
    output = exact(boundary.op, boundary.weights.data, shaped)
    return output.reshape(len(inputs[0]), *boundary.output.item_shape)


def exact_model(graph: Graph, inputs: Sequence[Array], compute: Compute = exact_boundary) -> Array:
    """A whole model, by default in float64, holding the weights of one boundary at a time."""
    if graph.unsupported:
        return graph.unsupported.solve(inputs)
    if graph.at_once:
        graph, inputs = graph.at_once, [ids[:, graph.depth :] for ids in inputs]
    values = {port.tensor.name: x for port, x in zip(graph.inputs, inputs, strict=True)}
    last_reader = {x.name: boundary for boundary in graph.boundaries for x in boundary.inputs}
    for boundary in graph.boundaries:
        for x in (x for x in boundary.inputs if x.content == "cache" and x.name not in values):
            values[x.name] = np.stack([cache_before_a_run(x, 0)] * len(inputs[0]), dtype=float)
        arguments = [values[x.name] for x in boundary.inputs]
        values = {name: x for name, x in values.items() if last_reader.get(name) is not boundary}
        values[boundary.name] = compute(boundary, arguments)
    return values[graph.output.tensor.name].reshape(-1, *graph.output.tensor.shape)
