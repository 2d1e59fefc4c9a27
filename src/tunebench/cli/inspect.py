"""`tunebench inspect`: a model's boundaries, shapes, FLOPs and bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunebench.config.reader import checked
from tunebench.frontends import open_network
from tunebench.frontends.network import dimensions_from, every_size
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.precision import BYTE_RANGES, Math
from tunebench.lowering.trial_scales import as_measured
from tunebench.report.tables import Table
from tunebench.report.terminal import open_console, print_table


def boundary_table(graph: Graph, batch: int, math: Math) -> Table:
    def shape(tensor: Tensor) -> str:
        sizes = "x".join(map(str, tensor.layout(batch, math).shape))
        if tensor.twin:
            return f"{sizes} also in {math}"
        return f"{sizes} in {math}" if tensor.element in BYTE_RANGES else sizes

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


def print_boundaries(
    source: str,
    flags: Mapping[str, Any],
    tokens: tuple[int | None, int | None],
    batch: int,
    math: Math,
) -> None:
    """A table for each size. `tokens` are those of a prompt and of a generation."""
    (asked,) = checked({"models": [{"source": source, **flags}]})["models"]
    task, architecture = asked.get("task", "auto"), asked.get("architecture")
    network = open_network(source, task=task, architecture=architecture)
    dimensions = list(map(dimensions_from, asked.get("dimensions", ())))
    sizes = every_size(asked.get("sequence_length", ()), asked.get("image_size", ()), dimensions)
    kind = network.architecture.name + ", seeded weights" * network.checkpoint.seeded
    tables = {}
    for size in sizes:
        workload = network.complete(
            replace(size, prompt_tokens=tokens[0], generated_tokens=tokens[1])
        )
        case = ", ".join(filter(None, (workload.label, f"batch {batch}", math)))
        graph = network.unchecked_graph(workload)
        tail = graph.tail and f"A tail, from {graph.tail.cause} on, runs after these on the CPU."
        tables[case] = boundary_table(as_measured(graph, math), batch, math), tail or ""
    for case, (table, caption) in tables.items():
        print_table(open_console(), table, f"{source} ({kind}), {case}", caption)
