"""A graph from an ONNX file at fixed sizes. One run of the file is one item."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.onnx.stand_in import OrtReference
from tunebench.frontends.onnx.translation import Translation
from tunebench.ir.graph import Graph, Port, Result, Tensor, UnsupportedModel
from tunebench.ir.indexing import concatenated
from tunebench.ir.ops import Map, Shape
from tunebench.ir.precision import EXACT_INTEGERS
from tunebench.ir.values import PlainGraph, Value, reshaped
from tunebench.lowering import lower


def assemble(file: OnnxFile, translation: Translation) -> Graph:
    """Of a translation that declined nothing."""
    outputs = list(translation.outputs.values())
    root = concatenated([reshaped(x, [-1]) for x in outputs], 0) if outputs[1:] else outputs[0]
    inputs: dict[Value, Port] = {
        x: _port(input_tensor(x, translation.bounds.get(x, EXACT_INTEGERS)))
        for x in translation.inputs
    }
    results = _results({name: x.shape for name, x in translation.outputs.items()})
    graph = lower(PlainGraph(inputs, root, results=results, imported=True))
    for each in (each for each in graph.boundaries if not isinstance(each.op, Map)):
        for name, weight in each.weights.items():
            file.finite(f"{each.name}.{name}", weight)
    return replace(graph, output=_output(graph.output.tensor.name, results))


def unsupported(file: OnnxFile, inputs: Sequence[Tensor], reasons: tuple[str, ...]) -> Graph:
    """A graph with no boundaries. It runs the file once, to learn the shapes of its outputs."""
    stand_in = OrtReference(file, inputs, reasons)
    results = _results(stand_in.shapes)
    return Graph(
        tuple(map(_port, inputs)),
        (),
        _output("output", results),
        results=results,
        unsupported=UnsupportedModel(reasons, file.identity, stand_in.solve),
    )


def input_tensor(x: Value, bound: int = EXACT_INTEGERS) -> Tensor:
    if not x.integral:
        return Tensor(x.name, x.shape, "float32")
    if bound < EXACT_INTEGERS:
        return Tensor(x.name, x.shape, "int64", "amounts", bound)
    return Tensor(x.name, x.shape, "int64", "integers")


def _port(tensor: Tensor) -> Port:
    return Port(tensor, tensor.shape[1:], *tensor.shape[:1])


def _results(shapes: Mapping[str, Shape]) -> tuple[Result, ...]:
    return tuple(Result(name, shape[1:], *shape[:1]) for name, shape in shapes.items())


def _output(name: str, results: Sequence[Result]) -> Port:
    tensor = Tensor(name, (sum(each.size for each in results),), "float32")
    return (
        Port(tensor, tensor.shape)
        if results[1:]
        else Port(tensor, results[0].shape, results[0].rows)
    )
