"""A graph from an ONNX file at fixed sizes. One run of the file is one item."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunebench.files import digest
from tunebench.frontends.onnx.index_checks import index_check
from tunebench.frontends.onnx.number_types import DType, assign_types
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.onnx.tail import tail_of
from tunebench.frontends.onnx.translation import Translation
from tunebench.ir.graph import Boundary, Graph, Port, Tensor
from tunebench.ir.indexing import concatenated
from tunebench.ir.results import PIECES, Result
from tunebench.ir.values import PlainGraph, Value, apply, broadcast, constant, reshaped
from tunebench.ir.weights import LazyWeights, are_equal
from tunebench.lowering import lower


def assemble(file: OnnxFile, translation: Translation, rules: int, first: Graph | None) -> Graph:
    """Of a translation that declined nothing. Raises `Declined` if its tail cannot run.

    It shares what it can with `first`, the graph of another size, and reads none of that.
    """
    tail = tail_of(file, translation)
    laid_out = [
        _laid_out(name, y, translation.dtype(name)) for name, y in translation.outputs.items()
    ]
    results = tuple(result for result, _ in laid_out)
    checked, failure = index_check(translation)
    # A program must write something, even where every output is empty.
    outputs = [y for _, y in laid_out if y.size] + failure or [constant([0.0])]
    root = concatenated([reshaped(x, [-1]) for x in outputs], 0) if outputs[1:] else outputs[0]
    inputs: dict[Value, Port] = {
        x: replace(port_of(_typed_input(x)), unsigned=translation.dtype(x.name).kind in "bu")
        for x in translation.inputs
    }
    graph = lower(PlainGraph(inputs, root, results=results, imported=True), rules)
    graph = _sharing_weights(graph, first) if first else graph
    for each in (each for each in graph.boundaries if not each.op.has_float32_weights):
        for name in each.variants if first else each.weights:
            file.finite(f"{each.name}.{name}", np.asarray(each.weights.data[name]))
    output = output_port(graph.output.tensor.name, results, spare=len(failure))
    earliest = max(graph.rules, translation.rules)
    return replace(graph, output=output, tail=tail, index_checks=checked, rules=earliest)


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


def _sharing_weights(graph: Graph, first: Graph) -> Graph:
    """A graph of another size, with the first's very arrays wherever it has the same weights."""
    earlier = {each.name: each.weights.data for each in first.boundaries}

    def shared(boundary: Boundary) -> Boundary:
        theirs, weights, variants = earlier.get(boundary.name, {}), LazyWeights(), {}
        for name, values in boundary.weights.data.items():
            if name in theirs and are_equal(theirs[name], values):
                weights[name] = theirs[name]
            else:
                weights[name] = own = boundary.weights[name]
                variants[name] = digest([own.data])
        return replace(boundary, weights=weights, variants=variants)

    return replace(graph, boundaries=tuple(map(shared, graph.boundaries)))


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


def port_of(tensor: Tensor) -> Port:
    return Port(tensor, tensor.shape[1:], tensor.shape[0] if tensor.shape else 1)


def output_port(name: str, results: Sequence[Result], spare: int = 0) -> Port:
    """`spare` numbers follow the results."""
    tensor = Tensor(name, (sum(each.size for each in results) + spare or 1,), "float32")
    if len(results) == 1 and (results[0].size,) == tensor.shape and results[0].element == "float32":
        return Port(tensor, results[0].shape, results[0].rows)
    return Port(tensor, tensor.shape)
