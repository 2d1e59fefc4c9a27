"""Cuts a file in two: a body of fixed sizes, and a tail that runs after it on the host."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunebench.errors import InputError
from tunebench.frontends.onnx.deferred import SIZING_INPUTS
from tunebench.frontends.onnx.evaluators import (
    LOOPED,
    CannotRun,
    Evaluator,
    NumPyEvaluator,
    OnnxRuntime,
)
from tunebench.frontends.onnx.nodes import attributes_of
from tunebench.frontends.onnx.ordering import names_read
from tunebench.frontends.onnx.reading import OnnxFile, all_nodes
from tunebench.frontends.onnx.translation import REDEFINED, Translation
from tunebench.ir.other_engines import Tail
from tunebench.ir.precision import Array
from tunebench.ir.values import Declined

FEW_WEIGHTS, LARGEST_SHARE = 1 << 20, 0.25
"""A tail with more of a model's weights than both would leave too much of the work to the CPU."""


def _undeclared(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    return list(map(helper.make_empty_tensor_value_info, names))


def body_of(file: OnnxFile, translation: Translation) -> onnx.GraphProto:
    """The file's own nodes, as far as the translation's outputs."""
    whole, needed, nodes = file.model.graph, set(translation.outputs), []
    if not translation.deferred.nodes:
        return whole
    for node in reversed(whole.node):
        if not needed.isdisjoint(node.output):
            needed.update(names_read(node))
            nodes.append(node)
    outputs = _undeclared(translation.outputs)
    return helper.make_graph(nodes[::-1], "body", whole.input, outputs, whole.initializer)


def tail_of(file: OnnxFile, translation: Translation) -> Tail | None:
    """Raises `Declined` with the reason, where the deferred nodes are not fit to be a tail."""
    deferred, outputs = translation.deferred, [y.name for y in file.model.graph.output]
    if not (made := [name for name in outputs if name in deferred.written]):
        return None
    cause = next(x.op_type for x in all_nodes(deferred.nodes) if x.op_type in SIZING_INPUTS)
    weights = sum(x.compact.size for x in deferred.constants.values() if not x.integral)
    stored = sum(np.prod(tensor.dims) for tensor in file.model.graph.initializer)
    if weights > max(FEW_WEIGHTS, LARGEST_SHARE * stored):
        raise Declined(f"sizes that depend on the data, from {cause} through much of the model")

    types = {name: translation.dtype(name) for name in deferred.from_the_body}
    ranks = {name: x.rank for name, x in deferred.from_the_body.items()}
    graph = helper.make_graph(
        deferred.nodes,
        "tail",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(types[name]), None)
            for name in ranks
        ],
        _undeclared(made),
        [numpy_helper.from_array(x.array, name) for name, x in deferred.constants.items()],
    )
    evaluator = _evaluator_for(file, graph, cause)

    def run(results: Mapping[str, Array]) -> dict[str, Any]:
        feeds = {name: np.asarray(results[name], types[name]) for name in ranks}
        feeds |= {name: feeds[name].reshape(()) for name, rank in ranks.items() if not rank}
        try:
            return dict(zip(made, evaluator.run(feeds), strict=True))
        except CannotRun as error:
            raise InputError(
                f"The model's tail, from {cause} on, cannot run on these inputs: {error}"
            ) from error

    return Tail(cause, tuple(ranks), tuple(made), tuple(outputs), run)


def _evaluator_for(file: OnnxFile, graph: onnx.GraphProto, cause: str) -> Evaluator:
    with suppress(ImportError, CannotRun):
        return OnnxRuntime(file, graph)
    if unfit := {x.op_type: None for x in all_nodes(graph.node) if _is_unfit(x, file.opset)}:
        raise Declined(f"{' and '.join(unfit)} after {cause}")
    try:
        return NumPyEvaluator(file, graph)
    except CannotRun as error:
        raise Declined(f"what follows {cause} ({str(error).partition('.')[0]})") from error


def _is_unfit(node: onnx.NodeProto, opset: int) -> bool:
    """Whether the reference evaluator would take minutes, or give it a later opset's meaning."""
    unchanged = node.op_type.endswith("max") and attributes_of(node).get("axis") == -1
    return node.op_type in LOOPED or (opset < REDEFINED.get(node.op_type, 0) and not unchanged)
