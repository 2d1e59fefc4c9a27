"""Chooses the graphs of a pack, and finds out which other sizes each can serve."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tunebench.errors import ConfigError, LimitError, UnknownArchitectureError
from tunebench.frontends.network import Network, Workload
from tunebench.ir.encoding import encode
from tunebench.ir.graph import Graph
from tunebench.lowering.packing import packed
from tunebench.packs.resizing import kind_of, resized
from tunebench.runtime.packed_calls import OTHER_SIZE, takes_shorter

TRIAL_IMAGES = (97, 131), (320, 256)
TRIAL_LENGTH = 3
LENGTHS = range(1, 1 << 24)
"""Where a model's longest is sought."""


@dataclass(frozen=True)
class HeldGraph:
    """As a `StoredGraph`, before it is written."""

    workload: Workload
    graph: Graph
    resizes: bool = False
    longest: int | None = None
    takes_shorter: bool = False


def at_length(workload: Workload, length: int) -> Workload:
    names = "sequence_length", "prompt_tokens", "generated_tokens"
    return replace(workload, **{next(x for x in names if getattr(workload, x)): length})  # type: ignore[arg-type]


def graphs_to_hold(network: Network, wanted: Sequence[Workload]) -> list[HeldGraph]:
    """Those that can be resized, and one for each wanted size that those do not give."""
    graphs = {each: _own_graph(network, each) for each in dict.fromkeys(wanted)}
    first = next(iter(graphs.values()))
    held = [] if first.imported else list(_resizable(network, is_decoder=bool(first.state)))
    for workload, graph in graphs.items():
        bases = (x.graph for x in held if x.resizes and kind_of(x.workload) == kind_of(workload))
        if not any(_gives(base, workload, graph) for base in bases):
            encoder = packed(graph)
            shorter = bool(encoder and takes_shorter(network, encoder))
            held.append(HeldGraph(workload, graph, takes_shorter=shorter))
    return held


def _own_graph(network: Network, workload: Workload) -> Graph:
    graph = network.kept_graph(workload)
    if graph.unsupported:
        raise _refusal(network, f"uses {'; '.join(graph.unsupported.reasons)}")
    if graph.tail:
        raise _refusal(network, f"has sizes that depend on the data, from {graph.tail.cause} on")
    return graph


def _refusal(network: Network, reason: str) -> Exception:
    return UnknownArchitectureError(
        f"{network.checkpoint.origin} {reason}. That needs more than our own kernels, so it cannot "
        "be packed. Deploy its file and its plan, and load those."
    )


def _resizable(network: Network, is_decoder: bool) -> Iterator[HeldGraph]:
    """Resizing must give the front end's own graph at every size that is tried."""
    usual = network.complete(Workload())
    bases = [usual] if any(kind_of(usual)) else []
    if usual.tokens:
        bases += [Workload(generated_tokens=usual.tokens), Workload(sequence_length=usual.tokens)]
    for base in bases:
        graph, longest = network.graph(base), None
        if base.image_size:
            trials = [Workload(image_size=each) for each in TRIAL_IMAGES]
        else:
            longest = _longest(network, base)
            trials = [at_length(base, each) for each in (min(TRIAL_LENGTH, longest), longest)]
        if all(_gives(graph, each, network.graph(each)) for each in trials):
            yield HeldGraph(base, graph, resizes=True, longest=longest)
        elif is_decoder:
            raise UnknownArchitectureError(
                f"{network.checkpoint.origin} has layers that change with the number of tokens, "
                "so it cannot be packed. Deploy its files and its plan, and load those."
            )


def _longest(network: Network, base: Workload) -> int:
    def is_too_long(length: int) -> bool:
        try:
            return not network.graph(at_length(base, length))
        except (ConfigError, LimitError):
            return True

    return bisect_left(LENGTHS, True, key=is_too_long)


def _gives(base: Graph, workload: Workload, graph: Graph) -> bool:
    def outline(graph: Graph) -> object:
        return encode(graph, lambda values, *_: values.shape)

    try:
        return outline(resized(base, workload)) == outline(graph)
    except (*OTHER_SIZE, IndexError, ValueError):  # An operation may not take the other shape.
        return False
