"""Gives an encoder's graph an input of token types, for the calls that need one.

The graph that is tuned has type 0 folded into its embeddings. This adds one boundary and changes
no other, so a plan's picks and the weights on the device serve both graphs.
"""

from dataclasses import replace

import numpy as np

from tunebench.ir.graph import Boundary, Graph, Port, Tensor
from tunebench.ir.ops import Access, Call, Load, Map
from tunebench.ir.weights import LazyWeights

TOKEN_TYPES = "token_type_ids"


def ports_with_token_types(graph: Graph) -> tuple[Port, ...]:
    """Its inputs, and then the token types if it can take them."""
    if graph.token_types is None:
        return graph.inputs
    shape = graph.inputs[0].shape
    types = Tensor(TOKEN_TYPES, shape, "int64", "tokens", graph.token_types.shape[0])
    return *graph.inputs, Port(types, shape)


def with_token_types(graph: Graph) -> Graph:
    assert graph.token_types is not None
    ports, (first, *later) = ports_with_token_types(graph), graph.boundaries
    table = np.asarray(graph.token_types)
    rows, width = table.shape
    steps = (
        Load(0, Access((width, 1))),
        Load(1, Access((1, 0))),
        Load("w0", Access((0, 1), choices=rows, choice_stride=width), index=1),
        Call("add", (0, 2)),
        # A look-up counts a negative type from the end. This root is then NaN, and otherwise 0.
        0.0,
        Call("minimum", (1, 4)),
        Call("sqrt", (5,)),
        Call("add", (3, 6)),
    )
    op, typed = Map(first.output.shape, steps), replace(first.output, name="token_types")
    adding = Boundary(
        op, (first.output, ports[-1].tensor), typed, LazyWeights(w0=table.reshape(-1))
    )

    def rewired(x: Tensor) -> Tensor:
        return replace(x, name=typed.name) if x.name == first.name else x

    later = [replace(each, inputs=tuple(map(rewired, each.inputs))) for each in later]
    return replace(graph, inputs=ports, boundaries=(first, adding, *later), token_types=None)
