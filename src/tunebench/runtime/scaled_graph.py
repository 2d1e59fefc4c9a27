"""The graph that a plan's steps run, where some of them store their result in 8 bits."""

from collections.abc import Mapping

from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.lowering.eight_bit import in_eight_bits
from tunebench.plan.file import Step


def scaled_graph(graph: Graph, planned: Mapping[str, Step], math: Math) -> Graph:
    """`math` is that of the boundaries that have no step."""
    maths = {x.name: planned[x.name].math if x.name in planned else math for x in graph.boundaries}
    return in_eight_bits(graph, maths, {name: x.scale for name, x in planned.items() if x.scale})
