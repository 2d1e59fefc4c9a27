"""Finds `x[mask] = number`, which PyTorch exports as a scatter to the places that NonZero lists.

How many those are depends on the data, so all that follows would be left to the tail.
"""

from collections.abc import Sequence
from math import prod

from onnx import GraphProto, NodeProto, TensorProto, helper

from tunebench.frontends.onnx.nodes import attributes_of, operator_of
from tunebench.frontends.onnx.ordering import names_read


def with_fills_as_choices(graph: GraphProto) -> Sequence[NodeProto]:
    """Its nodes, with a Where for each such assignment, and without what only those needed."""
    writer = {name: node for node in graph.node for name in node.output}
    numbers = {tensor.name for tensor in graph.initializer if prod(tensor.dims) == 1}
    numbers |= {node.output[0] for node in graph.node if _is_one_number(node)}

    def input_of(name: str, *operators: str) -> str:
        node = writer.get(name)
        return str(node.input[0]) if node and operator_of(node) in operators and node.input else ""

    def rewritten(node: NodeProto) -> list[NodeProto] | None:
        if operator_of(node) != "ScatterND" or len(node.input) != 3:
            return None
        x, places, number = node.input
        mask = input_of(input_of(places, "Transpose"), "NonZero")
        while source := input_of(number, "Expand", "Reshape", "Identity"):
            number = source
        assigns = attributes_of(node).get("reduction", "none") == "none"
        if not (mask and assigns and number in numbers):
            return None
        turns = attributes_of(writer[places]).get("perm", [1, 0]) == [1, 0]
        return _choice(node, x, mask, number) if turns else None

    choices = list(map(rewritten, graph.node))
    if not any(choices):
        return list(graph.node)
    nodes = [
        each for node, made in zip(graph.node, choices, strict=True) for each in made or [node]
    ]
    needed, kept = {y.name for y in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(names_read(node))
            kept.append(node)
    return kept[::-1]


def _is_one_number(node: NodeProto) -> bool:
    tensors = (each.t for each in node.attribute if each.name == "value")
    return operator_of(node) == "Constant" and any(prod(each.dims) == 1 for each in tensors)


def _choice(scatter: NodeProto, x: str, mask: str, number: str) -> list[NodeProto]:
    """With the axes reversed, so that a mask of fewer axes covers the first ones."""
    a, b, c, d, e = (f"{scatter.output[0]} step {n}" for n in range(5))
    return [
        helper.make_node("Cast", [mask], [a], scatter.name, to=TensorProto.BOOL),
        helper.make_node("Transpose", [a], [b], scatter.name),
        helper.make_node("Squeeze", [number], [c], scatter.name),
        helper.make_node("Transpose", [x], [d], scatter.name),
        helper.make_node("Where", [b, c, d], [e], scatter.name),
        helper.make_node("Transpose", [e], scatter.output, scatter.name),
    ]
