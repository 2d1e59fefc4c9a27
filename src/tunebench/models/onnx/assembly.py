"""A graph from an ONNX file at fixed sizes. One run of the file is one item."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunebench.graph import ops
from tunebench.graph.array_ops import Map
from tunebench.graph.graph import Foreign, Graph, Port, Result, Tensor
from tunebench.graph.ops import Shape
from tunebench.models.onnx.emission import boundaries_of
from tunebench.models.onnx.fusion import fused
from tunebench.models.onnx.indexing import concatenated, indices_among
from tunebench.models.onnx.reading import OnnxFile
from tunebench.models.onnx.stand_in import StandIn
from tunebench.models.onnx.translation import Translation
from tunebench.models.onnx.values import Computed, Value, all_inputs, in_order, reshaped


def assemble(file: OnnxFile, sizes: Mapping[str, int]) -> Graph:
    translation = Translation(file, sizes)
    if translation.reasons:
        return _foreign(file, translation)
    outputs = list(translation.outputs.values())
    root = fused(
        concatenated([reshaped(x, [-1]) for x in outputs], 0) if outputs[1:] else outputs[0]
    )
    order = in_order(root, all_inputs)
    given: dict[Value, Tensor] = {x: _input_tensor(x, order) for x in translation.inputs}
    boundaries = boundaries_of(root, given)
    for each in (each for each in boundaries if not isinstance(each.op, Map)):
        for name, weight in each.weights.items():
            file.finite(f"{each.name}.{name}", weight)
    results = _results({name: x.shape for name, x in translation.outputs.items()})
    ports = tuple(map(_port, given.values()))
    return Graph(ports, boundaries, _output(boundaries[-1].name, results), results=results)


def _foreign(file: OnnxFile, translation: Translation) -> Graph:
    tensors = [_input_tensor(x, []) for x in translation.inputs]
    stand_in = StandIn(file, tensors, translation.reasons)
    foreign, results = (
        Foreign(translation.reasons, file.identity, stand_in.solve),
        _results(stand_in.shapes),
    )
    return Graph(
        tuple(map(_port, tensors)), (), _output("output", results), results=results, foreign=foreign
    )


def _input_tensor(x: Value, order: Sequence[Value]) -> Tensor:
    """What an integer input may hold shows in what reads it."""
    if not x.integral:
        return Tensor(x.name, x.shape, "float32")
    tensor = Tensor(x.name, x.shape, "int64", "integers")
    attentions = (v for v in order if isinstance(v, Computed) and isinstance(v.op, ops.Attention))
    if any(x in each.inputs for each in attentions):
        return replace(tensor, content="padding_mask", vocabulary=2)
    return replace(tensor, vocabulary=indices_among(order).get(x, 0))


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
