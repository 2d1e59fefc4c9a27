"""Seeded inputs for a boundary or a model, and their float64 outputs, cached across jobs."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path

import numpy as np

from tunebench.code_hash import code_hash
from tunebench.files import cached, digest
from tunebench.ir import near_ties, random_inputs, reference
from tunebench.ir.graph import Boundary, Graph, Tensor
from tunebench.ir.ops import TopK
from tunebench.ir.precision import MATHS, Array, Math, numpy_type
from tunebench.ir.results import Result
from tunebench.measure.limits import model_limit

DISTINCT_ITEMS = 3
"""Items never mix, so a batch repeats this many in a random order. Only they need a reference."""
FEW_OUTPUTS, DRAWS = 4, 4
FIRST_POSITIVE_DRAW = DRAWS * DISTINCT_ITEMS


def _positive(x: Tensor) -> Tensor:
    return replace(x, content="positive") if x.content == "values" else x


def item_order(batch: int) -> Array:
    """Which distinct item each place of a batch holds. Neighbours always differ."""
    steps = np.random.default_rng(0).integers(1, DISTINCT_ITEMS, batch)
    steps[:DISTINCT_ITEMS] = 1
    return (np.cumsum(steps) - 1) % DISTINCT_ITEMS


@dataclass(frozen=True)
class Examples:
    """The distinct items of a batch."""

    inputs: Sequence[Sequence[Array]]
    """Those of each item, in the types that they are stored in."""
    answers: Array
    doubts: Array | None = None
    """How sure each element of them is, for a model that is judged by result."""

    @property
    def nbytes(self) -> int:
        return self.answers.nbytes + sum(x.nbytes for item in self.inputs for x in item)


@dataclass(frozen=True)
class Oracle:
    """Gives test inputs, and the right answer to each."""

    inputs: Sequence[Tensor]
    output: Tensor
    boundaries: Sequence[Boundary]
    solve: Callable[[Sequence[Array]], Array]
    samples: Sequence[Array] = ()
    """For each input, the items to ask about. Without them, items are random."""
    identity: str = ""
    """What decides the answers, where there are no boundaries to."""
    results: Sequence[Result] = ()
    """Where each is judged apart. After the answer, `solve` then gives the doubts of each math,
    or those that all share."""
    may_be_undefined: bool = False
    """Whether an item that gives NaN is drawn again with positive floats, as for a logarithm."""
    _examples: dict[tuple[int, Math], Examples] = field(default_factory=dict)

    @classmethod
    def of_boundary(cls, boundary: Boundary) -> "Oracle":
        if near_ties.quantises(boundary):  # On the edge between two steps, either is right.
            solve = partial(near_ties.boundary_with_doubts, boundary)
            results = [Result(boundary.name, boundary.output.item_shape)]
            identity = code_hash([Path(near_ties.__file__)])
            return cls(boundary.inputs, boundary.output, [boundary], solve, (), identity, results)
        solve = partial(reference.exact_boundary, boundary)
        return cls(boundary.inputs, boundary.output, [boundary], solve)

    @classmethod
    def of_model(
        cls, graph: Graph, samples: Sequence[Array] = (), for_peer: bool = False
    ) -> "Oracle":
        inputs = [port.tensor for port in graph.inputs]
        if near_ties.is_judged_by_result(graph):
            limits = [model_limit(graph, math, for_peer) for math in MATHS]
            solve = partial(near_ties.solved_with_doubts, graph, limits)
            identity = f"{limits} {code_hash([Path(near_ties.__file__)])}"
            output, results = graph.output.tensor, graph.results
            return cls(inputs, output, graph.boundaries, solve, samples, identity, results, True)
        return cls(
            inputs,
            graph.output.tensor,
            graph.boundaries,
            partial(reference.exact_model, graph),
            samples,
            f"{graph.unsupported.identity} {graph.structure}" if graph.unsupported else "",
            may_be_undefined=graph.imported,
        )

    @property
    def is_exact(self) -> bool:
        """Whether the output is a ranking, in which no error is small."""
        return not self.results and any(isinstance(each.op, TopK) for each in self.boundaries)

    def items(self, batch: int) -> range:
        return range(len(self.samples[0]) if self.samples else min(batch, DISTINCT_ITEMS))

    def examples(self, batch: int, math: Math) -> Examples:
        """Made once, so that a job can have them ready before it takes its device."""
        if (batch, math) not in self._examples:
            items = self.items(batch)
            types = [numpy_type(tensor.layout(1, math).element) for tensor in self.inputs]
            inputs = [list(map(np.asarray, self.given(item), types)) for item in items]
            answers = np.stack([self.answer(item) for item in items])
            made = Examples(inputs, answers)
            if self.results:
                doubts = answers[:, min(1 + MATHS.index(math), answers.shape[1] - 1)]
                made = Examples(inputs, answers[:, 0].copy(), doubts.copy())
            self._examples[batch, math] = made
        return self._examples[batch, math]

    def given(self, item: int) -> list[Array]:
        return self._drawn(self._draw_for(item))

    def answer(self, item: int) -> Array:
        return self._solved(self._draw_for(item))

    def is_undefined(self, batch: int) -> bool:
        return self.may_be_undefined and any(
            np.isnan(self.answer(n)).any() for n in self.items(batch)
        )

    def _draw_for(self, item: int) -> int:
        """A few outputs may all nearly cancel, and then no kernel has a small relative error."""
        if self.samples:
            return item
        if self.may_be_undefined and np.isnan(self._solved(item)).any():
            return FIRST_POSITIVE_DRAW + item
        if prod(self.output.item_shape) >= FEW_OUTPUTS:
            return item
        draws = range(item, FIRST_POSITIVE_DRAW, DISTINCT_ITEMS)
        return max(draws, key=lambda draw: float(np.abs(self._solved(draw)).max()))

    def _drawn(self, draw: int) -> list[Array]:
        if self.samples:
            return [values[draw] for values in self.samples]
        rng = np.random.default_rng(draw)
        inputs = self.inputs if draw < FIRST_POSITIVE_DRAW else map(_positive, self.inputs)
        return [random_inputs.sample_item(tensor, rng) for tensor in inputs]

    def _solved(self, draw: int) -> Array:
        """Computed in float64, and kept as float32, which is 300 times finer than any limit."""

        def solve() -> bytes:
            answer = self.solve([x[None] for x in self._drawn(draw)])[0]
            np.save(content := io.BytesIO(), np.asarray(answer, np.float32))
            return content.getvalue()

        return np.asarray(np.load(io.BytesIO(cached(f"references/{self.key}-{draw}.npy", solve))))

    @cached_property
    def key(self) -> str:
        return digest(self._deciding())

    def _deciding(self) -> Iterator[bytes | memoryview]:
        """All that the answers depend on, with one weight in memory at a time."""
        yield code_hash([*reference.FILES, Path(random_inputs.__file__)]).encode()
        yield np.__version__.encode()  # Its generators may change between versions.
        yield f"{self.identity} {self.inputs}".encode()
        for boundary in self.boundaries:
            yield f"{boundary.signature()} {boundary.inputs}".encode()
            if stamp := boundary.weights.stamp:
                yield stamp.encode()
            else:
                yield from (weight.data for weight in boundary.weights.values())
        yield from (values.data for values in self.samples)
