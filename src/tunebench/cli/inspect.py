"""`tunebench inspect`: a model's boundaries, shapes, FLOPs and bytes."""

from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.precision import Math
from tunebench.report.tables import Table


def boundary_table(graph: Graph, batch: int, math: Math) -> Table:
    def shape(tensor: Tensor) -> str:
        return "x".join(map(str, tensor.layout(batch, math).shape))

    first_of = {each.name: group[0].name for group in graph.groups for each in group[1:]}
    work = [
        (each.problem(batch, math).flops, each.traffic(batch, math)) for each in graph.boundaries
    ]
    rows = [
        (
            each.name,
            type(each.op).__name__,
            ", ".join(map(shape, each.inputs)),
            shape(each.output),
            f"{flops:,}",
            f"{traffic:,}",
            first_of.get(each.name, ""),
        )
        for each, (flops, traffic) in zip(graph.boundaries, work, strict=True)
    ]
    all_flops, all_traffic = (f"{sum(column):,}" for column in zip(*work, strict=True))
    columns = ("boundary", "operation", "inputs", "output", "FLOPs", "bytes", "same work as")
    return Table(columns, [*rows, ("total", "", "", "", all_flops, all_traffic, "")])
