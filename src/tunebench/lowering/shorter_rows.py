"""An encoder's graph for shorter padded rows, made from its program for one token.

So a length needs no import. Nor does it need new kernels, but for one that joins several results.
"""

from dataclasses import replace

from tunebench.ir import ops
from tunebench.ir.graph import Boundary, Graph, Port, Tensor
from tunebench.ir.indexing import concatenated
from tunebench.ir.values import Input, PlainGraph, reshaped, sliced
from tunebench.ir.weights import LazyWeights
from tunebench.lowering import lower
from tunebench.lowering.packing import POSITIONS, PackedEncoder

PICKED = "picked results"


def with_rows_of(encoder: PackedEncoder, length: int) -> Graph:
    """It takes one more input than the padded graph: each token's place in its row."""
    seen = encoder.ports_at(length)
    (mask,) = (
        replace(x.tensor, shape=x.shape) for x in seen.inputs if x.tensor.content == "padding_mask"
    )

    def each_token(x: Tensor) -> Tensor:
        return replace(x, count=length * x.count)

    def whole_row(x: Tensor) -> Tensor:
        return replace(x, shape=(length, *x.shape))

    def padded(each: Boundary) -> Boundary:
        if isinstance(each.op, ops.Attention):
            op, x = replace(each.op, packed=False), whole_row(each.inputs[0])
            return replace(each, op=op, inputs=(x, mask), output=whole_row(each.output))
        inputs = tuple(map(each_token, each.inputs))
        return replace(each, inputs=inputs, output=each_token(each.output))

    def pooled(each: Boundary) -> Boundary:
        pools = isinstance(each.op, ops.PoolTokens)
        return replace(each, inputs=(whole_row(each.inputs[0]), mask)) if pools else each

    boundaries = *map(padded, encoder.boundaries), *map(pooled, encoder.pooling)
    if not encoder.pooling:
        boundaries += _picking_results(encoder, whole_row(encoder.boundaries[-1].output))
    positions = Port(replace(POSITIONS, shape=(length,)), (length,))
    output = replace(seen.output, tensor=replace(seen.output.tensor, name=boundaries[-1].name))
    inputs = *seen.inputs, positions
    return replace(seen, inputs=inputs, boundaries=boundaries, output=output, imported=True)


def _picking_results(encoder: PackedEncoder, rows: Tensor) -> tuple[Boundary, ...]:
    """From `rows`, in which every token has all its outputs, to one result after another."""
    first, *others = encoder.columns
    if not others and first.span == slice(0, rows.shape[-1]):
        if first.per_token:
            return ()
        picked = Tensor(PICKED, rows.shape[1:], "float32")
        return (Boundary(ops.FirstToken(), (rows,), picked, LazyWeights()),)
    x = Input(shape=(1, *rows.shape), name=rows.name)
    parts = (
        reshaped(sliced(x, {1: slice(None if each.per_token else 1), 2: each.span}), [-1])
        for each in encoder.columns
    )
    results = concatenated(list(parts), 0)
    results.name = PICKED
    return lower(PlainGraph({x: Port(rows, rows.shape)}, results, imported=True)).boundaries
