"""Operations and whole models in float64, which every candidate is checked against."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunebench.ir import ops, scales
from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.precision import WIDE_TYPES, Array
from tunebench.ir.random_inputs import cache_before_a_run
from tunebench.ir.weights import LazyArray

FILES = (Path(__file__), Path(scales.__file__), *sorted(Path(ops.__file__).parent.glob("*.py")))
"""Those that hold formulas."""
Compute = Callable[[Boundary, Sequence[Array]], Array]


def widened(inputs: Sequence[Array]) -> list[Array]:
    return [x if x.dtype.name in WIDE_TYPES else x.astype(np.float64) for x in inputs]


class _BlockedMatrix:
    """A weight for `rows @ weight.T` alone, which widens only a block of it at a time."""

    __array_ufunc__ = None  # NumPy then leaves the product to this class.

    def __init__(self, weight: LazyArray) -> None:
        self._weight, self.T = weight, self

    def __rmatmul__(self, rows: Array) -> Array:
        return np.hstack(self._weight.map_blocks(lambda _, x: rows @ x.astype(np.float64).T))


def exact(op: ops.Op, weights: Mapping[str, Any], inputs: Sequence[Array]) -> Array:
    """One operation in float64. Its weights may be lazy. The result is never scaled or rounded."""
    weights = scales.unscaled_weights(weights, np.float64)
    # Tables are only looked up, so no more of them is read or widened than that takes.
    tables = weights if isinstance(op, ops.Map) else ["words"]
    large = weights.get("weight") if isinstance(op, ops.Linear) else None
    if isinstance(large, LazyArray) and large.has_blocks:
        weights, tables = {**weights, "weight": _BlockedMatrix(large)}, ["weight"]
    weights = {n: w if n in tables else np.asarray(w, np.float64) for n, w in weights.items()}
    return np.asarray(op.formula(weights, *scales.unscaled_inputs(weights, widened(inputs))))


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
