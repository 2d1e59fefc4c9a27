"""Rewrites a text encoder to run on real tokens alone: several sequences, end to end.

That works where attention is all that mixes tokens. A head that reads the first token is computed
for every token, which costs little, and its first is then picked. What follows a pooling of the
tokens is computed for each sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from tunebench.ir import ops
from tunebench.ir.graph import Boundary, Graph, Port, Tensor
from tunebench.ir.ops import Access, Call, Load, Map, MapStep
from tunebench.ir.precision import Array
from tunebench.ir.results import Result
from tunebench.ir.values import Declined
from tunebench.ir.weights import LazyWeights

POSITIONS = Tensor("packed positions", (1,), "int64", "integers")
SPANS = Tensor("packed spans", (2,), "int64", "spans")
"""Where the keys that a token sees start and end."""
PLACES = Tensor("packed places", (), "int64", "integers")
"""Of each token in its padded row. Some models number their positions otherwise."""
SEQUENCES = Tensor("packed sequences", (2,), "int64", "spans")
"""Where each starts and ends."""


class _Row(NamedTuple):
    """What a tensor of the padded graph has become."""

    tensor: Tensor
    """One token's worth."""
    per_token: bool
    """If not, the padded graph has only the first token's."""

    @property
    def width(self) -> int:
        return prod(self.tensor.shape)


@dataclass(frozen=True)
class Columns:
    """Where a result is in each row of the packed output."""

    span: slice
    per_token: bool


@dataclass(frozen=True)
class PackedEncoder:
    padded: Graph
    inputs: tuple[Tensor, ...]
    """The padded graph's and the four above, as far as it reads them, for one token or sequence."""
    boundaries: tuple[Boundary, ...]
    """For one token."""
    pooling: tuple[Boundary, ...]
    """Those that pool the tokens or follow that, for one sequence. With any, so is the output."""
    columns: tuple[Columns, ...]
    padding_id: int | None
    """Where positions count the other tokens from this one, as in RoBERTa."""

    @property
    def length(self) -> int:
        """Of the padded graph, and so the longest that it has positions for."""
        return self.padded.inputs[0].shape[0]

    def graph(self, tokens: int, sequences: int) -> Graph:
        """One item of it is that many tokens. The `sequences` count only where it pools."""
        pooled = {SEQUENCES.name, *(each.name for each in self.pooling)}

        def sized(x: Tensor, op: ops.Op | None = None) -> Tensor:
            rows = sequences if x.name in pooled else tokens
            if isinstance(op, ops.Attention | ops.PoolTokens):
                return replace(x, shape=(rows, *x.shape))
            return replace(x, count=rows * x.count)

        boundaries = tuple(
            replace(
                b,
                op=replace(b.op, sequences=sequences) if isinstance(b.op, ops.PoolTokens) else b.op,
                inputs=tuple(sized(x, b.op) for x in b.inputs),
                output=sized(b.output, b.op),
            )
            for b in (*self.boundaries, *self.pooling)
        )
        ports = [Port(x, x.item_shape) for x in (*map(sized, self.inputs), boundaries[-1].output)]
        return Graph(tuple(ports[:-1]), boundaries, ports[-1])

    def ports_at(self, length: int) -> Graph:
        """What callers see at another length. It has no boundaries."""
        inputs = (
            replace(
                p, tensor=replace(p.tensor, shape=(*p.tensor.shape[:-1], length)), shape=(length,)
            )
            for p in self.padded.inputs
        )
        results = tuple(
            replace(each, shape=(length, *each.shape[1:])) if columns.per_token else each
            for each, columns in zip(_results(self.padded), self.columns, strict=True)
        )
        tensor = replace(self.padded.output.tensor, shape=(sum(each.size for each in results),))
        output = Port(tensor, tensor.shape if results[1:] else results[0].shape)
        return Graph(tuple(inputs), (), output, results=results)

    def extends(self, shorter: "PackedEncoder") -> bool:
        """Whether it is the same program, with more rows in its tables of positions."""

        def outline(encoder: PackedEncoder) -> list[object]:
            boundaries = *encoder.boundaries, *encoder.pooling
            wiring = ((_without_limit(b.op), b.inputs, b.output) for b in boundaries)
            return [encoder.inputs, encoder.columns, *wiring]

        return outline(self) == outline(shorter) and all(
            long.weights.data[name] is values
            or np.array_equal(long.weights[name][: values.shape[0]], values)
            for long, short in zip(
                self.boundaries + self.pooling, shorter.boundaries + shorter.pooling, strict=True
            )
            for name, values in short.weights.data.items()
        )


def packed(graph: Graph) -> PackedEncoder | None:
    """None unless it has a padding mask, and only its attention and pooling mix tokens."""
    try:
        return None if graph.tail or graph.index_checks else _Packer(graph).encoder()
    except Declined:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise Declined


def _results(graph: Graph) -> tuple[Result, ...]:
    return graph.results or (Result("output", graph.output.shape, graph.output.rows),)


def _without_limit(op: ops.Op) -> ops.Op:
    """A look-up's number of rows is the length, where it is of positions."""
    if not isinstance(op, Map):
        return op
    steps = (
        replace(x, access=replace(x.access, choices=0)) if isinstance(x, Load) else x
        for x in op.steps
    )
    return replace(op, steps=tuple(steps))


class _Packer:
    def __init__(self, graph: Graph) -> None:
        masks = [port for port in graph.inputs if port.tensor.content == "padding_mask"]
        _require(graph.batched and len(masks) == 1 and len(masks[0].shape) == 1)
        self._graph, self._mask, (self._length,) = graph, masks[0].tensor.name, masks[0].shape
        self._rows: dict[str, _Row] = {}
        self._boundaries: list[Boundary] = []
        self._pooling: dict[str, Boundary] = {}
        self._padding_id: int | None = None
        for port in graph.inputs:
            _require((port.rows, port.shape) == (1, (self._length,)))
            _require(port.tensor.content in ("tokens", "integers", "amounts", "padding_mask"))
            self._rows[port.tensor.name] = _Row(replace(port.tensor, shape=(1,)), per_token=True)

    def encoder(self) -> PackedEncoder:
        *earlier, last = self._graph.boundaries
        for boundary in earlier:
            self._rewrite(boundary)
        columns = self._finish(last)
        boundaries, pooling = tuple(self._boundaries), tuple(self._pooling.values())
        read = {x.name for each in boundaries + pooling for x in each.inputs}
        given = [self._rows[port.tensor.name].tensor for port in self._graph.inputs]
        _require(self._mask not in read)  # The model itself says what its padding is to hold.
        inputs = tuple(x for x in (*given, POSITIONS, SPANS, PLACES, SEQUENCES) if x.name in read)
        return PackedEncoder(self._graph, inputs, boundaries, pooling, columns, self._padding_id)

    def _finish(self, last: Boundary) -> tuple[Columns, ...]:
        if self._graph.results[1:]:
            _require(not self._pooling)
            return self._gather_results(*self._moved_by(last))
        self._rewrite(last)
        size = prod(last.output.item_shape)
        if not self._pooling:
            return self._gather_results([self._rows[last.name]], np.arange(size))
        _require(last.name in self._pooling)
        return (Columns(slice(0, size), per_token=False),)

    def _add(
        self, like: Boundary, op: ops.Op, inputs: Sequence[Tensor], width: int, per_token: bool
    ) -> Tensor:
        output = replace(like.output, shape=(width,), count=1)
        written = (
            replace(output, shape=(1, width)) if isinstance(op, ops.TokenEmbedding) else output
        )
        self._boundaries.append(replace(like, op=op, inputs=tuple(inputs), output=written))
        self._rows[like.name] = _Row(output, per_token)
        return output

    def _rewrite(self, boundary: Boundary) -> None:
        if any(pooled := [x.name in self._pooling for x in boundary.inputs]):
            _require(all(pooled))
            self._pooling[boundary.name] = boundary
            return None
        op, rows = boundary.op, [self._rows[x.name] for x in boundary.inputs]
        (x, per_token), width = rows[0], boundary.output.shape[-1]
        if isinstance(op, Map):
            return self._rewrite_map(boundary, op, rows)
        _require(all(row.per_token == per_token for row in rows))
        _require(isinstance(op, ops.TokenEmbedding) or boundary.inputs[0].shape[-1:] == x.shape)
        match op:
            case ops.Linear() | ops.LayerNorm():
                self._add(boundary, op, [row.tensor for row in rows], width, per_token)
            case ops.Attention(length=None) if per_token and boundary.inputs[1:]:
                _require(boundary.inputs[1].name == self._mask and boundary.output.count == 1)
                self._add(boundary, replace(op, packed=True), [x, SPANS], width, per_token=True)
            case ops.PoolTokens(mode) if per_token:
                _require(boundary.inputs[1].name == self._mask and boundary.output.count == 1)
                inputs = x, SEQUENCES, *[PLACES] * (mode == "weighted_mean")
                self._pooling[boundary.name] = replace(boundary, inputs=inputs)
            case ops.FirstToken() if per_token:
                self._rows[boundary.name] = _Row(x, per_token=False)
            case ops.TokenEmbedding(positioned=True):
                self._rewrite_embedding(boundary, op, x)
            case _:
                raise Declined
        return None

    def _rewrite_embedding(self, boundary: Boundary, op: ops.TokenEmbedding, ids: Tensor) -> None:
        self._padding_id, table = op.padding_id, boundary.weights.data["positions"]
        lookup = ops.TokenEmbedding(op.vocabulary, op.channels, positioned=False)
        words = self._add(boundary, lookup, [ids], op.channels, per_token=True)
        by_position = Access((1,), choices=table.shape[0], choice_stride=op.channels)
        steps = Load(0, Access((1,))), Load(1, Access((0,))), Load("w0", by_position, index=1)
        name = f"{boundary.name}.positions"
        adding = Boundary(op, (), replace(words, name=name), LazyWeights(w0=table.reshape(-1)))
        added = Map((op.channels,), (*steps, Call("add", (0, 2))))
        self._add(adding, added, [words, POSITIONS], op.channels, per_token=True)
        self._rows[boundary.name] = self._rows[name]

    def _rewrite_map(self, boundary: Boundary, op: Map, rows: Sequence[_Row]) -> None:
        loads = [step for step in op.steps if isinstance(step, Load)]
        _require(len(op.shape) <= 2 and not any(load.access.box for load in loads))
        _require(not op.is_typed)
        per_token = len(op.shape) == 2 or any(
            rows[load.source].per_token and _reach(load.access, op.shape) >= rows[load.source].width
            for load in loads
            if isinstance(load.source, int)
        )
        width, left = divmod(prod(op.shape), self._length if per_token else 1)
        _require(not left and op.shape[:-1] in ((), (self._length,)))

        def one_token(step: MapStep) -> MapStep:
            """Every step is one later, since the first loads the position."""
            if isinstance(step, Call):
                return replace(step, arguments=tuple(each + 1 for each in step.arguments))
            if not isinstance(step, Load):
                return step
            *outer, inner = step.access.strides
            down = outer[0] if outer else inner * width * per_token
            access = replace(step.access, strides=(inner * (width > 1),))
            if isinstance(step.source, int):
                row = rows[step.source]
                _require(step.index is None and inner >= 0 and _reach(access, (width,)) < row.width)
                _require(not per_token or (row.per_token and down == row.width))
                return Load(step.source, access)
            if not down:
                return Load(step.source, access, None if step.index is None else step.index + 1)
            _require(step.index is None and down > 0)
            return Load(step.source, replace(access, choices=self._length, choice_stride=down), 0)

        steps = Load(len(rows), Access((0,))), *map(one_token, op.steps)
        inputs = [*(row.tensor for row in rows), POSITIONS]
        self._add(boundary, Map((width,), steps), inputs, width, per_token)

    def _moved_by(self, boundary: Boundary) -> tuple[list[_Row], Array]:
        """What the map that joins the results reads, and where each of its elements is in that."""
        op, sizes = boundary.op, [prod(x.item_shape) for x in boundary.inputs]
        _require(isinstance(op, Map) and not boundary.weights)
        assert isinstance(op, Map)
        for step in op.steps:
            moves = isinstance(step, Load) and step.index is None and not step.access.fill
            _require(moves or (isinstance(step, Call) and step.function == "add"))

        def moved(values: Array) -> Array:
            return np.ravel(op.formula({}, *np.split(values[None], np.cumsum(sizes)[:-1], 1)))

        _require((moved(np.ones(sum(sizes))) == 1).all())
        places = moved(np.arange(sum(sizes), dtype=np.float64)).astype(np.int64)
        return [self._rows[x.name] for x in boundary.inputs], places

    def _gather_results(self, sources: Sequence[_Row], places: Array) -> tuple[Columns, ...]:
        """Makes the last boundary write the sources side by side, in float32."""
        starts = np.cumsum([0, *(row.width * self._length**row.per_token for row in sources)])
        lefts = np.cumsum([0, *(row.width for row in sources)]).tolist()
        results, columns = _results(self._graph), []
        for result, own in zip(
            results, np.split(places, np.cumsum([each.size for each in results])[:-1]), strict=True
        ):
            number = int(np.searchsorted(starts, own[0], "right")) - 1
            row, first = sources[number], int(own[0] - starts[number])
            per_token = row.per_token and bool(own[-1] - starts[number] >= row.width)
            # Callers take the best of one score for each position, which a zero might then win.
            has_channels = result.shape[:1] == (self._length,) and prod(result.shape[1:]) > 1
            _require(result.rows == 1 and (has_channels or not per_token))
            width = result.size // self._length**per_token
            tokens = np.arange(self._length**per_token)[:, None] * row.width
            _require(first + width <= row.width)
            _require(np.array_equal(own, (own[0] + tokens + np.arange(width)).ravel()))
            left = lefts[number] + first
            columns.append(Columns(slice(left, left + width), per_token))

        last = self._boundaries[-1]
        if [row.tensor for row in sources] != [last.output] or last.output.element != "float32":
            steps: list[MapStep] = []
            for number in range(len(sources)):
                steps.append(Load(number, Access((1,), box=(tuple(lefts[number : number + 2]),))))
                steps += [Call("add", (len(steps) - 2, len(steps) - 1))] * (number > 0)
            joining = Boundary(last.op, (), Tensor("packed output", (), "float32"), LazyWeights())
            inputs = [row.tensor for row in sources]
            self._add(joining, Map((lefts[-1],), tuple(steps)), inputs, lefts[-1], per_token=True)
        return tuple(columns)


def _reach(access: Access, shape: ops.Shape) -> int:
    """The place of the last element that it reads."""
    return access.offset + sum(s * (n - 1) for s, n in zip(access.strides, shape, strict=True))
