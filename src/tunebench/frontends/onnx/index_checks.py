"""Notes when an index that a model computes is out of range, where ONNX Runtime would raise.

A look-up gives NaN there, which shows in floats. Integers, rankings and scatters would hide it.
"""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from tunebench.frontends.onnx.nodes import Node
from tunebench.frontends.onnx.number_types import reach_of
from tunebench.frontends.onnx.translation import Translation
from tunebench.ir.ops import Scatter, Shape, TopK
from tunebench.ir.reductions import reduced
from tunebench.ir.values import Computed, Constant, Value, apply, in_order, reshaped

ALONG_AN_AXIS = "Gather", "GatherElements", "Scatter", "ScatterElements"
BY_TUPLES = "GatherND", "ScatterND"


def index_check(translation: Translation) -> tuple[tuple[str, ...], list[Value]]:
    """As `Graph.index_checks`: the nodes that need it, and if any do, the number that tells."""
    outputs = tuple(translation.outputs.values())
    used = set(in_order(Value(shape=(), inputs=outputs)))
    hides_nan = bool(translation.deferred.nodes) or any(y.integral for y in outputs)
    hides_nan |= any(isinstance(x, Computed) and isinstance(x.op, TopK | Scatter) for x in used)
    nodes = [
        node
        for node in _may_stray(translation)
        if node.inputs[1] in used and (hides_nan or node.outputs[0].wide)
    ]
    failures = [_strays(node) * float(number) for number, node in enumerate(nodes, 1)]
    names = tuple(f"{x.operator} node {x.proto.name or x.proto.output[0]!r}" for x in nodes)
    return names, [reduce(partial(apply, "maximum"), failures)] if failures else []


def _may_stray(translation: Translation) -> Iterator[Node]:
    for node in translation.nodes:
        if node.operator in ALONG_AN_AXIS + BY_TUPLES and node.has_all_shapes:
            indices = node.inputs[1]
            # A call checks an input against the one table that it looks up.
            is_input = indices in translation.inputs and node.operator in ALONG_AN_AXIS
            is_known = isinstance(indices, Constant) or reach_of(indices) < min(_lengths(node))
            if node.outputs[0].size and not (is_input or is_known):
                yield node


def _lengths(node: Node) -> Shape:
    """Of the axes that its indices count along."""
    table, indices, *_ = node.inputs
    if node.operator in ALONG_AN_AXIS:
        return (table.shape[node.attributes.get("axis", 0)],)
    return tuple(table.shape[node.attributes.get("batch_dims", 0) :][: indices.shape[-1]])


def _strays(node: Node) -> Value:
    """1 if any of its indices is out of range, and else 0."""
    lengths = _lengths(node)
    indices, ends = reshaped(node.inputs[1], (-1, len(lengths))), np.array(lengths, np.float32)
    outside = apply("less", indices, -ends) + apply("less_equal", ends, indices)
    return reshaped(reduced("maximum", outside * 1.0, (0, 1)), (1,))
