"""An `If`'s branch may reuse a name from outside itself, but a translation has one table."""

from collections.abc import Mapping
from itertools import count

import onnx

from tunebench.frontends.onnx.ordering import own_names, subgraphs


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for x in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
        x.name = names.get(x.name, x.name)
    unused = names.keys() - {node.name for node in graph.node}
    for node in graph.node:
        if not node.name:  # Its boundary is named after its output, and plans hold that name.
            node.name = next((name for name in node.output if name in unused), "")
        for listed in node.input, node.output:
            listed[:] = [names.get(name, name) for name in listed]
        for inner in subgraphs(node):
            _rename(inner, names)


def rename_in_branches(graph: onnx.GraphProto, outside: frozenset[str] = frozenset()) -> set[str]:
    """In place, so that only one `If`'s two branches share a name. Gives all that are taken."""
    taken = own_names(graph) | outside
    for node in (node for node in graph.node if node.op_type == "If"):
        earlier = frozenset(taken)
        for branch in subgraphs(node):
            own = own_names(branch)
            if clashing := own & earlier:
                used = own | earlier
                number = next(n for n in count(2) if all(f"{x}#{n}" not in used for x in clashing))
                _rename(branch, {name: f"{name}#{number}" for name in clashing})
            taken |= rename_in_branches(branch, earlier)
    return taken
