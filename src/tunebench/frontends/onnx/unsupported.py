"""The graph of a file that only ONNX Runtime can run: its ports, and its right answers if any."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tunebench.errors import UnknownArchitectureError
from tunebench.files import cached, digest
from tunebench.frontends.onnx.assembly import output_port, port_of
from tunebench.frontends.onnx.evaluators import CannotRun, OnnxRuntime, feeds_for
from tunebench.frontends.onnx.reading import RANDOM, OnnxFile
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.ops import Shape
from tunebench.ir.other_engines import UnsupportedModel
from tunebench.ir.precision import Array
from tunebench.ir.random_inputs import sample_item
from tunebench.ir.results import Result

DRAWS = 3
"""These are the items that a tune checks."""
INSTALL = (
    "Run `pip install onnxruntime`, or onnxruntime-gpu for a GPU; `load` and `tune` then run it on "
    "ONNX Runtime."
)


@dataclass(frozen=True)
class _Outputs:
    """What a few runs on random inputs show."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    unchecked: str | None = None


def unsupported(file: OnnxFile, inputs: Sequence[Tensor], reasons: tuple[str, ...]) -> Graph:
    """A graph with no boundaries. Refuses a file that ONNX Runtime cannot run either."""
    reference = _Reference(file, inputs, reasons)
    shapes, unchecked = reference.outputs.shapes, reference.outputs.unchecked
    results = tuple(Result(name, shape[1:], (*shape, 1)[0]) for name, shape in shapes.items())
    ports = tuple(map(port_of, _plausible(inputs) if unchecked else inputs))
    model = UnsupportedModel(reasons, file.identity, reference.solve, unchecked)
    return Graph(ports, (), output_port("output", results), results=results, unsupported=model)


def _plausible(inputs: Sequence[Tensor]) -> list[Tensor]:
    """The work may follow from the values, so a length is that of the text, and a scale near 1."""
    length = next((x.shape[1] for x in inputs if x.element == "int64" and x.shape[1:]), 0)

    def plausible(x: Tensor) -> Tensor:
        if x.element != "int64":
            return replace(x, content="positive")
        is_length = length and not x.shape[1:] and "len" in x.name.lower()
        return replace(x, content="lengths", vocabulary=length) if is_length else x

    return list(map(plausible, inputs))


class _Reference:
    """ONNX Runtime on the CPU, with its rewrites off."""

    def __init__(self, file: OnnxFile, inputs: Sequence[Tensor], reasons: Sequence[str]) -> None:
        self._file, self._inputs, self._reasons = file, inputs, reasons
        try:
            import onnxruntime
        except ImportError as error:
            raise self._refusal(INSTALL) from error
        key = digest([f"{file.identity} {inputs} {onnxruntime.__version__}".encode()])
        found = cached(f"imports/outputs-{key}", lambda: msgspec.json.encode(self._tried()))
        self.outputs = msgspec.json.decode(found, type=_Outputs)

    def _refusal(self, more: str) -> UnknownArchitectureError:
        return UnsupportedModel.refusal(self._file.origin, self._reasons, more)

    @cached_property
    def _evaluator(self) -> OnnxRuntime:
        try:
            return OnnxRuntime(self._file)
        except CannotRun as error:
            raise UnsupportedModel.unopened(self._file.origin, self._reasons, error) from error

    def _run(self, item: Sequence[Array]) -> list[Any]:
        return self._evaluator.run(feeds_for(self._file, self._inputs, item))

    def _tried(self) -> _Outputs:
        _ = self._evaluator
        if any(name.startswith(RANDOM) for name in self._file.operators):
            return _Outputs(unchecked="it has random operators")
        if any(each.startswith("DFT with an axis") for each in self._reasons):
            # Up to 1.30, ONNX Runtime never returns from an inverse along an axis of one element.
            return _Outputs(unchecked="the axis of its DFT depends on the data")
        rngs = map(np.random.default_rng, range(DRAWS))
        try:
            runs = [self._run([sample_item(x, rng) for x in self._inputs]) for rng in rngs]
        except CannotRun:
            return _Outputs(unchecked="it does not run on random inputs")
        every = [y for outputs in runs for y in outputs]
        if not all(isinstance(y, np.ndarray) and y.dtype.kind in "biuf" for y in every):
            return _Outputs(unchecked="an output is not an array of numbers")
        shapes, *others = {tuple(y.shape for y in outputs) for outputs in runs}
        if others or not any(y.size for y in every):
            return _Outputs(unchecked="the size of an output depends on the data")
        if any(np.isnan(y).any() for y in every):
            return _Outputs(unchecked="it gives NaN on random inputs")
        names = (each.name for each in self._file.model.graph.output)
        return _Outputs(dict(zip(names, shapes, strict=True)))

    def solve(self, inputs: Sequence[Array]) -> Array:
        if self.outputs.unchecked:
            return np.zeros((len(inputs[0]), 1))
        try:
            runs = [self._run(item) for item in zip(*inputs, strict=True)]
        except CannotRun as error:
            raise self._refusal(
                f"ONNX Runtime cannot run it on the test inputs: {error}"
            ) from error
        if any([y.shape for y in each] != list(self.outputs.shapes.values()) for each in runs):
            raise self._refusal("Nor can its outputs be checked: their shapes depend on the data.")
        return np.array([np.concatenate([y.ravel() for y in outputs]) for outputs in runs], float)
