"""Checks an import against an implementation that is not ours.

The accuracy check of a tune cannot see a misread file, since its reference is read the same way.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebench.files import read_cached, write_cached
from tunebench.frontends.onnx.evaluators import CannotRun, Evaluator, feeds_for, fit_to_judge
from tunebench.frontends.onnx.import_cache import entry_name
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.onnx.tail import body_of
from tunebench.frontends.onnx.translation import Translation
from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.precision import WIDE_TYPES, Array
from tunebench.ir.random_inputs import sample_item
from tunebench.ir.reference import exact_model
from tunebench.ir.results import numbers_in, parts_of

TOLERANCES = {
    TensorProto.BFLOAT16: (1e-1, 2**-7),
    TensorProto.FLOAT16: (2e-2, 2**-10),
    TensorProto.FLOAT: (1e-4, 2**-20),
}
"""By the coarsest type in a file: the relative error that passes, and the size of a nudge."""
QUANTISED_TOLERANCE = 5e-2, 2**-10
"""The nudge sends some values to the next step, as another order of summing does."""
NEGLIGIBLE = 5e-7
"""ONNX Runtime's sigmoid, tanh and erf are right to this absolute error, and no further."""
DRAWS, NUDGES, NOISE_MARGIN = 3, 3, 4
QUICK_FLOPS, QUICK_WEIGHTS = 1 << 28, 1 << 21
"""A check of no more than these takes about a tenth of a second."""


def is_quick(graph: Graph) -> bool:
    flops = sum(each.problem(1, "fp32").flops for each in graph.boundaries)
    weights = sum(each.weights.size for each in graph.boundaries)
    return flops <= QUICK_FLOPS and weights <= QUICK_WEIGHTS


def disagreement(file: OnnxFile, translation: Translation, graph: Graph) -> str | None:
    """Why `graph` is not to be trusted. None if it agrees, or if nothing else can run the file."""
    shapes = [x.shape for x in translation.inputs]
    passed = entry_name(file, "checked", shapes, graph.structure)
    if read_cached(passed) is not None:
        return None
    types = translation.types | {TensorProto.FLOAT}
    tolerance = next(each for element, each in TOLERANCES.items() if element in types)
    tolerance = max(tolerance, QUANTISED_TOLERANCE) if file.quantised else tolerance
    for kind in fit_to_judge(translation.nodes):
        with suppress(ImportError, CannotRun, MemoryError):
            comparison = _Comparison(
                file, graph, kind(file, body_of(file, translation)), *tolerance
            )
            if reason := comparison.fault():
                return reason
            write_cached(passed, b"")
            break
    return None


class _Comparison:
    def __init__(
        self, file: OnnxFile, graph: Graph, evaluator: Evaluator, limit: float, nudge: float
    ) -> None:
        self._file, self._graph, self._evaluator = file, graph, evaluator
        self._limit, self._nudge, self._rng = limit, nudge, np.random.default_rng(0)

    def fault(self) -> str | None:
        """A misreading shows on every draw, and a value that falls on a jump does not."""
        inputs, fault = [port.tensor for port in self._graph.inputs], None
        for _ in range(DRAWS):
            item = [sample_item(tensor, self._rng) for tensor in inputs]
            feeds = feeds_for(self._file, inputs, item)
            # As the file's types round it.
            item = [feeds[x.name].astype(x.element) for x in inputs]
            theirs, ours = self._evaluator.run(feeds), self._ours(item, np.float32)
            fault = self._wrong_shape(theirs) or self._wrong_value(item, feeds, theirs, ours)
            if not fault and any(np.isfinite(y).any() for y in theirs):
                return None
            if any(np.isnan(y).any() for y in (*theirs, *ours)):  # It may take a root of its input.
                inputs = [
                    replace(x, content="positive") if x.element == "float32" else x for x in inputs
                ]
        return fault

    def _ours(self, item: Sequence[Array], real: type) -> list[Array]:
        def compute(boundary: Boundary, inputs: Sequence[Array]) -> Any:
            pairs = zip(inputs, boundary.inputs, strict=True)
            given: list[Array] = [
                np.asarray(x, t.element if t.element in WIDE_TYPES else real).reshape(-1, *t.shape)
                for x, t in pairs
            ]
            return boundary.op.formula(boundary.weights, *given)

        with np.errstate(all="ignore"):
            output = exact_model(self._graph, [x[None] for x in item], compute)
        results = self._graph.results
        return list(map(numbers_in, results, parts_of(results, output.reshape(1, -1))))

    def _wrong_shape(self, theirs: Sequence[Array]) -> str | None:
        for result, y in zip(self._graph.results, theirs, strict=True):
            if (shape := (result.rows, *result.shape)) != (y.shape or (1,)):
                return self._reason(result.name, f"has shape {list(shape)}, not {list(y.shape)}")
        return None

    def _wrong_value(
        self,
        item: Sequence[Array],
        feeds: Mapping[str, Array],
        theirs: Sequence[Array],
        ours: Sequence[Array],
    ) -> str | None:
        """An error passes if rounding alone moves the output by as much."""
        sizes = [_distance(y, np.zeros(y.size)) for y in theirs]
        limits = self._limit * np.array(sizes) + NEGLIGIBLE * np.sqrt([y.size for y in theirs])
        errors = np.array(list(map(_distance, theirs, ours)))
        if np.all(errors <= limits):
            return None
        exact = self._ours(item, np.float64)
        errors = np.minimum(errors, list(map(_distance, theirs, exact)))
        nudged = (self._evaluator.run(self._nudged(feeds)) for _ in range(NUDGES))
        moves = [list(map(_distance, theirs, each)) for each in nudged]
        noise = np.nan_to_num([*moves, list(map(_distance, exact, ours))], posinf=0).max(0)
        for place in np.flatnonzero(errors > limits + NOISE_MARGIN * noise):
            share = errors[place] / max(sizes[place], NEGLIGIBLE)
            name = self._graph.results[place].name
            return self._reason(name, f"is off by {share:.2g} of its size")
        return None

    def _nudged(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs and large weights, each moved by a few of its last bits."""
        return {
            name: np.asarray(x * (1 + self._nudge * self._rng.uniform(-1, 1, x.shape)), x.dtype)
            for name, x in (self._evaluator.weights | dict(feeds)).items()
            if x.dtype.kind not in "biu"
        } | {name: x for name, x in feeds.items() if x.dtype.kind in "biu"}

    def _reason(self, output: str, difference: str) -> str:
        judge = self._evaluator.name
        return f"this model as {judge} computes it (our {output} {difference})"


def _distance(right: Array, other: Array) -> float:
    """Over the elements where `right` is finite. It is infinite if `other` is not finite there."""
    right, other = (np.asarray(x, np.float64).ravel() for x in (right, other))
    with np.errstate(all="ignore"):
        distance = np.linalg.norm((right - other)[np.isfinite(right)])
    return float(np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
