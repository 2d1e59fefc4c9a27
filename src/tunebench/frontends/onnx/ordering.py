"""Puts nodes after those that they read. Converters append theirs wherever it is handy."""

from collections.abc import Iterator
from graphlib import TopologicalSorter

import onnx


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def own_names(graph: onnx.GraphProto) -> set[str]:
    """Those of the tensors that it defines itself."""
    names = {x.name for x in (*graph.input, *graph.initializer)}
    return names | {name for node in graph.node for name in node.output if name}


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs read from outside themselves."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = own_names(graph)
        read = [name for inner in graph.node for name in names_read(inner)]
        yield from (name for name in (*read, *(y.name for y in graph.output)) if name not in own)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """In place, and in its subgraphs too. Raises `CycleError` with the names on a cycle."""
    for inner in (each for node in graph.node for each in subgraphs(node)):
        sort_nodes(inner)
    writer = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = [[name for name in names_read(node) if name in writer] for node in graph.node]
    if all(writer[name] < place for place, names in enumerate(needs) for name in names):
        return  # Boundaries are named in this order, and plans hold their names.
    order = TopologicalSorter({name: needs[place] for name, place in writer.items()}).static_order()
    rank = {name: place for place, name in enumerate(order)}
    graph.node.sort(key=lambda node: min((rank[y] for y in node.output if y), default=len(rank)))
