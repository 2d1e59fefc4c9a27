"""A graph from an ONNX file at fixed sizes. One run of the file is one item."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tunebench.errors import UnknownArchitectureError
from tunebench.files import digest
from tunebench.frontends.onnx.evaluators import CannotRun, OnnxRuntime, feeds_for
from tunebench.frontends.onnx.number_types import DType, assign_types
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.onnx.translation import Translation
from tunebench.ir.graph import PIECES, Boundary, Graph, Port, Result, Tensor, UnsupportedModel
from tunebench.ir.indexing import concatenated
from tunebench.ir.ops import Map, Shape
from tunebench.ir.precision import Array
from tunebench.ir.random_inputs import sample_item
from tunebench.ir.values import PlainGraph, Value, apply, broadcast, constant, reshaped
from tunebench.ir.weights import LazyWeights
from tunebench.lowering import lower


def assemble(file: OnnxFile, translation: Translation) -> Graph:
    """Of a translation that declined nothing."""
    laid_out = [
        _laid_out(name, y, translation.dtype(name)) for name, y in translation.outputs.items()
    ]
    results = tuple(result for result, _ in laid_out)
    # A program must write something, even where every output is empty.
    outputs = [y for _, y in laid_out if y.size] or [constant([0.0])]
    root = concatenated([reshaped(x, [-1]) for x in outputs], 0) if outputs[1:] else outputs[0]
    inputs: dict[Value, Port] = {x: _port(_typed_input(x)) for x in translation.inputs}
    graph = lower(PlainGraph(inputs, root, results=results, imported=True))
    for each in (each for each in graph.boundaries if not isinstance(each.op, Map)):
        for name, weight in each.weights.items():
            file.finite(f"{each.name}.{name}", weight)
    return replace(graph, output=_output(graph.output.tensor.name, results))


def _laid_out(name: str, y: Value, dtype: DType) -> tuple[Result, Value]:
    """An output, and what stands for it among the float32 that a graph gives."""
    result = Result(name, y.shape[1:], y.shape[0] if y.shape else 1)
    if dtype.kind not in "biu" and dtype != np.float64:
        return result, y
    assign_types(y, dtype, dtype)  # It may be a constant.
    result = replace(result, element=dtype.name, in_pieces=bool(y.wide))
    if not y.wide:
        return result, y
    bits = broadcast(reshaped(y, [-1, 1]), (y.size, PIECES))
    bits = apply("bits", bits, element="float64") if dtype == np.float64 else bits
    shifted = apply("right_shift", bits, 16 * np.arange(PIECES), element="int64")
    assign_types(pieces := apply("cast", shifted, element="int16"), np.dtype("int16"), dtype)
    return result, pieces


def sharing_weights(graph: Graph, first: Graph) -> Graph:
    """A graph of another size, with the first's very arrays wherever it has the same weights."""
    earlier = {each.name: each.weights.data for each in first.boundaries}

    def shared(boundary: Boundary) -> Boundary:
        theirs, weights, variants = earlier.get(boundary.name, {}), LazyWeights(), {}
        for name, values in boundary.weights.items():
            if name in theirs and np.array_equal(theirs[name], values):
                weights[name] = theirs[name]
            else:
                weights[name], variants[name] = values, digest([values.data])
        return replace(boundary, weights=weights, variants=variants)

    return replace(graph, boundaries=tuple(map(shared, graph.boundaries)))


def unsupported(file: OnnxFile, inputs: Sequence[Tensor], reasons: tuple[str, ...]) -> Graph:
    """A graph with no boundaries. It runs the file once, to learn the shapes of its outputs."""
    stand_in = OrtReference(file, inputs, reasons)
    results = _results(stand_in.shapes)
    ports, output = tuple(map(_port, inputs)), _output("output", results)
    model = UnsupportedModel(reasons, file.identity, stand_in.solve)
    return Graph(ports, (), output, results=results, unsupported=model)


def input_tensor(x: Value) -> Tensor:
    """As another engine is given it."""
    if x.integral:
        return Tensor(x.name, x.shape, "int64", "integers")
    return Tensor(x.name, x.shape, "float32")


def _typed_input(x: Value) -> Tensor:
    tensor = replace(input_tensor(x), element=x.wide) if x.wide else input_tensor(x)
    if x.reach < 1 << 63:  # The power of two that bounds its type.
        return replace(tensor, content="amounts", vocabulary=int(x.reach) + int(x.reach) % 2)
    return tensor


def _port(tensor: Tensor) -> Port:
    return Port(tensor, tensor.shape[1:], *tensor.shape[:1])


def _results(shapes: Mapping[str, Shape]) -> tuple[Result, ...]:
    return tuple(Result(name, shape[1:], (*shape, 1)[0]) for name, shape in shapes.items())


def _output(name: str, results: Sequence[Result]) -> Port:
    tensor = Tensor(name, (sum(each.size for each in results) or 1,), "float32")
    first, *others = results
    return (
        Port(tensor, first.shape, first.rows)
        if first.size and not others and first.element == "float32"
        else Port(tensor, tensor.shape)
    )


class OrtReference:
    """The outputs of a model that we cannot compute, from ONNX Runtime with its rewrites off."""

    def __init__(self, file: OnnxFile, inputs: Sequence[Tensor], reasons: Sequence[str]) -> None:
        self._file, self._inputs, self._reasons = file, inputs, reasons
        try:
            self._evaluator = OnnxRuntime(file)
        except ImportError as error:
            advice = "For whole-model rows, `pip install onnxruntime`."
            raise self._refusal(advice) from error
        except CannotRun as error:
            raise self._refusal(f"ONNX Runtime cannot open it either: {error}") from error
        rng = np.random.default_rng(0)
        outputs = self._run([sample_item(tensor, rng) for tensor in inputs])
        names = (each.name for each in file.model.graph.output)
        self.shapes = {name: y.shape for name, y in zip(names, outputs, strict=True)}

    def _refusal(self, more: str) -> UnknownArchitectureError:
        return UnsupportedModel.refusal(self._file.origin, self._reasons, more)

    def _run(self, item: Sequence[Array]) -> list[Any]:
        try:
            outputs = self._evaluator.run(feeds_for(self._file, self._inputs, item))
        except CannotRun as error:
            raise self._refusal(f"ONNX Runtime cannot run it on random inputs: {error}") from error
        if not all(
            isinstance(y, np.ndarray) and y.dtype.kind in "biuf" and y.size for y in outputs
        ):
            raise self._refusal("Nor can its outputs be checked: one is empty, or not of numbers.")
        return outputs

    def solve(self, inputs: Sequence[Array]) -> Array:
        runs = [self._run(item) for item in zip(*inputs, strict=True)]
        if any([y.shape for y in outputs] != list(self.shapes.values()) for outputs in runs):
            raise self._refusal("Nor can its outputs be checked: their shapes depend on the data.")
        return np.array([np.concatenate([y.ravel() for y in outputs]) for outputs in runs], float)
