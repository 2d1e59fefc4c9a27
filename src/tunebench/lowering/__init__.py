"""From the plain graph of any front end to boundaries: folding, fusion, attention and layouts."""

from dataclasses import replace
from math import prod

from tunebench.ir import ops
from tunebench.ir.graph import Graph, Port, Tensor
from tunebench.ir.indexing import indices_among
from tunebench.ir.values import Apply, Computed, PlainGraph, Value, View, in_order, source_of
from tunebench.lowering.emission import boundaries_of
from tunebench.lowering.fusion import INLINING_ADDED_IN, RULES_VERSION, fused

DIVISIONS = "quotient", "fmod", "modulo"


def lower(plain: PlainGraph, rules: int = RULES_VERSION) -> Graph:
    root, earliest = fused(plain.output, rules, plain.imported)
    order = in_order(root)
    ports = {x: replace(p, tensor=_as_read(x, p.tensor, order)) for x, p in plain.inputs.items()}
    given = {x: port.tensor for x, port in ports.items()} | dict(plain.state)
    # Plans hold the order of boundaries, which has always differed in this between the two kinds.
    residuals_first = not plain.imported
    # Only maps with no others inside them can be rewritten for packed tokens.
    is_padded = any(x.content == "padding_mask" for x in given.values())
    inlining = plain.imported and rules >= INLINING_ADDED_IN and not is_padded
    boundaries = boundaries_of(root, given, residuals_first, inlining)
    if any(_inlines(each.op) for each in boundaries):
        earliest = max(earliest, INLINING_ADDED_IN)
    return Graph(
        tuple(ports.values()),
        boundaries,
        Port(boundaries[-1].output, plain.seen_as or root.shape[1:], plain.rows),
        at_once=lower(plain.at_once, rules) if plain.at_once else None,
        results=plain.results,
        imported=plain.imported,
        token_types=plain.token_types,
        gives_features=plain.gives_features,
        rules=earliest if plain.imported else 1,
    )


def _inlines(op: ops.Op) -> bool:
    return isinstance(op, ops.AfterMap) or (isinstance(op, ops.Map) and bool(op.inner_maps))


def _as_read(x: Value, tensor: Tensor, order: list[Value]) -> Tensor:
    """Where a front end does not know what an integer input holds, its readers show it."""
    if tensor.content not in ("integers", "amounts"):
        return tensor
    readers = (v for v in order if isinstance(v, Computed) and x in v.inputs)
    if any(isinstance(each.op, ops.Attention | ops.PoolTokens) for each in readers):
        return replace(tensor, content="padding_mask", vocabulary=2)
    if rows := indices_among(filter(_reads_every_index, order)).get(x):
        return replace(tensor, content="integers", vocabulary=min(rows, tensor.vocabulary or rows))
    divisions = (v for v in order if isinstance(v, Apply) and v.function in DIVISIONS)
    if any(source_of(each.inputs[1])[0] is x for each in divisions):
        return replace(tensor, content="divisors")  # ONNX Runtime, as a judge or a peer, refuses 0.
    return tensor


def _reads_every_index(value: Value) -> bool:
    """A table bounds no input of which it reads one column: the others may hold anything."""
    if not (isinstance(value, View) and value.access.choices):
        return False
    source, access = source_of(indices := value.inputs[1])
    return prod(n for n, s in zip(indices.shape, access.strides, strict=True) if s) >= source.size
