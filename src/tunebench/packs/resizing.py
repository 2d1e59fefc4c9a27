"""Gives one of our own architectures' graphs the shapes of another size, with no front end."""

from dataclasses import replace
from math import prod

from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph, Port
from tunebench.ir.ops import Shape


def kind_of(workload: Workload) -> tuple[bool, ...]:
    """Which size it sets. A graph is resized only to a workload of its own kind."""
    sizes = workload.sequence_length, workload.prompt_tokens, workload.generated_tokens
    return tuple(map(bool, (*sizes, workload.image_size)))


def _stretched(shape: Shape, before: Shape, after: Shape) -> Shape:
    """With the axes of its tokens or pixels, apart or as one, changed from `before` to `after`."""
    for old, new in ((before, after), ((prod(before),), (prod(after),))):
        for axis in range(len(shape)):
            if shape[axis : axis + len(old)] == old:
                return *shape[:axis], *new, *shape[axis + len(old) :]
    return shape


def resized(graph: Graph, workload: Workload) -> Graph:
    """Shapes follow from the inputs'. That is not right for every graph, so `tunebench pack`
    compares it with the front end's own at other sizes before it relies on this."""
    if graph.state:
        return graph.at_length(workload.tokens or workload.extent, workload.depth)
    sizes = workload.image_size or (workload.extent,)
    shapes = {port.tensor: (*port.shape[: -len(sizes)], *sizes) for port in graph.inputs}
    inputs = tuple(Port(replace(x, shape=shape), shape) for x, shape in shapes.items())
    written = {x.name: (x.shape, shape) for x, shape in shapes.items()}  # Before and after.

    def seen_as(shape: Shape, name: str) -> Shape:
        before, after = written[name]
        return after if shape == before else _stretched(shape, before[:-1], after[:-1])

    boundaries = []
    for each in graph.boundaries:
        op, source = each.op, each.inputs[0].name
        reads = tuple(replace(x, shape=seen_as(x.shape, x.name)) for x in each.inputs)
        op = replace(op, shape=seen_as(op.shape, source)) if isinstance(op, ops.Map) else op
        y = replace(each.output, shape=op.output_shape(reads[0].shape))
        written[y.name] = each.output.shape, y.shape
        boundaries.append(replace(each, op=op, inputs=reads, output=y))
    results = tuple(replace(x, shape=seen_as(x.shape, source)) for x in graph.results)
    shown = y.shape if graph.output.shape == each.output.shape else None
    output = Port(y, (prod(y.shape),) if results else shown or seen_as(graph.output.shape, source))
    return replace(
        graph, inputs=inputs, boundaries=tuple(boundaries), output=output, results=results
    )
