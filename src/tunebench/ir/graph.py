"""A model as a list of boundaries, each one operation with its fused epilogue."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal

import numpy as np

from tunebench.errors import Fp16RangeError, NonFiniteError
from tunebench.files import cached, digest
from tunebench.ir import ops
from tunebench.ir.keys import key_of
from tunebench.ir.ops import Op, Shape
from tunebench.ir.other_engines import Tail, UnsupportedModel
from tunebench.ir.precision import (
    BYTE_RANGES,
    EIGHT_BIT,
    LARGEST_HALF,
    PRECISIONS,
    WIDE_TYPES,
    ByteType,
    ElementType,
    Math,
)
from tunebench.ir.problem import Layout, Problem
from tunebench.ir.results import Result
from tunebench.ir.weights import AnyArray, LazyArray, LazyWeights

WHOLE_MODEL = "model"
SELECTIONS = ops.FirstToken, ops.TokenEmbedding, ops.LastToken
Content = Literal[
    "values",
    "waveform",
    "tokens",
    "padding_mask",
    "spans",
    "frame_weights",
    "cache",
    "position",
    "integers",
    "amounts",  # Integers of a narrow type that choose no rows. Their vocabulary bounds them.
    "divisors",  # Amounts that are not tried as 0.
    "coarse",
    "fine",
    "positive",
    "negative",
    "small",
    "counts",
    "large",
    "lengths",  # Of sequences that fill their vocabulary.
]
STATE: tuple[Content, ...] = ("cache", "position")
"""What a decoder keeps between steps. Boundaries take it as input, and callers never see it."""


@dataclass(frozen=True)
class Tensor:
    """One item's worth of a value. With no fixed element type, the math mode chooses it."""

    name: str
    shape: Shape
    element: ElementType | None = None
    content: Content = "values"
    vocabulary: int = 0
    """How many values a token or a position can take, or rows an integer can choose from."""
    count: int = 1
    """How many of `shape` an item holds. To an operation, each of them is an item."""
    depth: int = 0
    """Of a cache or a position: the tokens that are there before a run."""
    twin: ByteType | None = None
    """Of an output that only some of its readers take in 8 bits: it is stored in both types."""

    @property
    def item_shape(self) -> Shape:
        return self.shape if self.count == 1 else (self.count, *self.shape)

    def layout(self, batch: int, math: Math) -> Layout:
        element = self.element or PRECISIONS[math].activations
        return Layout((batch * self.count, *self.shape), element, self.twin)


@dataclass(frozen=True)
class Port:
    """A tensor as callers see it: `rows` rows of `shape` an item, over the same memory."""

    tensor: Tensor
    shape: Shape
    rows: int = 1
    unsigned: bool = False
    """Whether a file takes it in a type that has no negative numbers."""


@dataclass(frozen=True, eq=False)
class Boundary:
    op: Op
    inputs: tuple[Tensor, ...]
    output: Tensor
    weights: LazyWeights
    variants: Mapping[str, str] = field(default_factory=dict)
    """A hash of each weight that is not the same at every size, as one folded at import may be."""

    @classmethod
    def alone(cls, name: str, op: Op, *inputs: Tensor, **weights: AnyArray) -> "Boundary":
        """One that is part of no model."""
        return cls(op, inputs, Tensor(name, op.output_shape(inputs[0].shape)), LazyWeights(weights))

    @property
    def name(self) -> str:
        return self.output.name

    def computes_in(self, math: Math) -> Math:
        """In an 8-bit plan, a boundary whose input is not in 8 bits runs as in fp16."""
        has_codes = any(x.element in BYTE_RANGES for x in self.inputs[:1])
        return "fp16" if math in EIGHT_BIT and not has_codes else math

    def problem(self, batch: int, math: Math) -> Problem:
        inputs = tuple(tensor.layout(batch, math) for tensor in self.inputs)
        return Problem(self.op, inputs, self.output.layout(batch, math), self.computes_in(math))

    def traffic(self, batch: int, math: Math) -> int:
        """The fewest bytes that it must move: each tensor once."""
        problem = self.problem(batch, math)
        if isinstance(self.op, SELECTIONS):
            return 2 * problem.output.nbytes  # These read only the rows that they select.
        tensors = sum(layout.nbytes for layout in (*problem.inputs, problem.output))
        if isinstance(self.op, ops.Map):  # It may read a few rows of a large table.
            sizes = [x.nbytes for x in problem.inputs]
            sizes += [4 * w.size for w in self.weights.data.values()]
            return problem.output.nbytes + sum(min(n, 4 * problem.output.size) for n in sizes)
        if isinstance(self.op, ops.Conv):  # A stride wider than the window skips pixels.
            sides = zip(self.op.window, self.op.stride, strict=True)
            tensors -= round(problem.x.nbytes * (1 - prod(min(1, w / s) for w, s in sides)))
        if isinstance(self.op, ops.Attention) and problem.inputs[2:]:
            cache, capacity = problem.inputs[1].nbytes, problem.inputs[1].shape[3]
            seen = min((self.op.depth + capacity) / 2, self.op.window or capacity)  # On average.
            tensors -= cache - round(cache * seen / capacity)
        return tensors + self.weight_bytes(math)

    def weight_bytes(self, math: Math) -> int:
        """The fewest that its weights take on the device."""
        return self.weights.nbytes_in(PRECISIONS[self.computes_in(math)].weights)

    def signature(self, in_decoder: bool = False) -> str:
        """Equal for boundaries that are the same work."""
        tensors = [(tensor.item_shape, tensor.element) for tensor in (*self.inputs, self.output)]
        return f"{key_of(self.op, in_decoder)} {tensors}{self.output.twin or ''}"

    def untyped(self, wide: Container[str]) -> "Boundary":
        """As format 1 knew it, when its steps had no types and the `wide` tensors were float32."""

        def narrowed(x: Tensor) -> Tensor:
            return replace(x, element="float32") if x.name in wide else x

        if not wide and not (isinstance(self.op, ops.Map) and self.op.is_typed):
            return self
        if isinstance(op := self.op, ops.Map):
            steps = (x if isinstance(x, float) else replace(x, element=None) for x in op.steps)
            op = replace(op, steps=tuple(steps))
        inputs = tuple(map(narrowed, self.inputs))
        return replace(self, op=op, inputs=inputs, output=narrowed(self.output))


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Port, ...]
    boundaries: tuple[Boundary, ...]
    output: Port
    at_once: "Graph | None" = None
    """Where the boundaries are one step of many, a graph with the same result in one pass."""
    results: tuple[Result, ...] = ()
    """An imported model's outputs, which lie one after another in each item of `output`."""
    unsupported: UnsupportedModel | None = None
    batched: bool = True
    """False for an imported model whose file takes one item at a time."""
    imported: bool = False
    """Whether it is from an ONNX file. Its constants may then differ from one size to another."""
    token_types: LazyArray | None = None
    """What each type adds to the first boundary's output, where a call may give token types."""
    tail: Tail | None = None
    quantised: bool = False
    """Whether it is from a file that holds or rounds values in 8 bits or fewer."""
    index_checks: tuple[str, ...] = ()
    """The nodes whose computed indices are checked. If there are any, one more number ends each
    item of `output`: 0, or the place from 1 of a node that met an index out of range."""
    gives_features: bool = False
    """Of one of our own architectures: whether its output is embeddings, and not class scores."""
    rules: int = 1
    """Of an import, the earliest version of the lowering's rules that gives these boundaries."""

    @property
    def unchecked(self) -> str | None:
        return self.unsupported.unchecked if self.unsupported else None

    @cached_property
    def needs_decoding(self) -> bool:
        """Whether its output holds anything but the float32 that callers get."""
        return bool(self.index_checks) or any(x.element != "float32" for x in self.results)

    @cached_property
    def state(self) -> tuple[Tensor, ...]:
        """The caches in their order, and then the position."""
        used = dict.fromkeys(x for boundary in self.boundaries for x in boundary.inputs)
        return tuple(x for content in STATE for x in used if x.content == content)

    @property
    def steps(self) -> int:
        """How many passes over the boundaries make one run. The output is that of the last."""
        return next((x.vocabulary - x.depth for x in self.state if x.content == "position"), 1)

    @property
    def depth(self) -> int:
        """The tokens that are in a decoder's caches before a run."""
        return self.state[0].depth if self.state else 0

    @cached_property
    def groups(self) -> list[list[Boundary]]:
        """The boundaries by equal work. The first of a group is measured for all of it."""
        groups: dict[str, list[Boundary]] = {}
        for boundary in self.boundaries:
            groups.setdefault(boundary.signature(), []).append(boundary)
        return list(groups.values())

    @cached_property
    def structure(self) -> str:
        """A hash of names, operations, shapes and wiring, but not of the weights' values."""
        if self.unsupported:
            return digest([f"{key_of(self.inputs)} {key_of(self.results)}".encode()])
        decoder = bool(self.state)
        wide = {each.name for each in self.boundaries if each.output.element in WIDE_TYPES}
        wide |= {port.tensor.name for port in self.inputs if port.tensor.element == "float64"}
        return digest(
            f"{each.name} {each.signature(decoder)} {[x.name for x in each.inputs]}".encode()
            for each in (each.untyped(wide) for each in self.boundaries)
        )

    @cached_property
    def identity(self) -> str:
        """Tells a model's graphs apart. Two sizes may differ only in their folded weights."""
        variants = (hashed for each in self.boundaries for hashed in each.variants.values())
        return " ".join([self.structure, *variants])

    def at_length(self, length: int, depth: int = 0) -> "Graph":
        """A decoder's graph for another number of tokens, which follow `depth` in the caches."""
        (ids,), boundaries, total = self.inputs, [], depth + length
        # A step looks its token up by its position.
        given = total if self.at_once else length
        tensors = {ids.tensor.name: replace(ids.tensor, shape=(given,))}
        for x in self.state:
            cache = replace(x, shape=(*x.shape[:2], total, x.shape[-1]))
            resized = cache if x.content == "cache" else replace(x, vocabulary=total)
            tensors[x.name] = replace(resized, depth=depth)
        for each in self.boundaries:
            if isinstance(op := each.op, ops.Attention):
                op = replace(op, length=total, depth=depth)
            inputs = tuple(tensors[x.name] for x in each.inputs)
            tensors[each.name] = y = replace(each.output, shape=op.output_shape(inputs[0].shape))
            boundaries.append(Boundary(op, inputs, y, each.weights))
        at_once = self.at_once and self.at_once.at_length(length, depth)
        port = Port(tensors[ids.tensor.name], (given,))
        resized_graph = Graph((port,), tuple(boundaries), Port(y, y.shape), at_once)
        return replace(resized_graph, gives_features=self.gives_features)

    def require_own(self, origin: str) -> None:
        if self.unsupported:
            advice = "Load it with backend='onnxruntime', and without driver_only."
            raise UnsupportedModel.refusal(origin, self.unsupported.reasons, advice)

    def check_weights(self, maths: Iterable[Math]) -> None:
        """Read each in turn, and refuse one that is not finite, or that `maths` cannot hold."""
        narrow = any(PRECISIONS[math].activations == "float16" for math in maths)
        limit = LARGEST_HALF if narrow else float(np.finfo(np.float32).max)
        checked = [x for x in self.boundaries if x.weights and not x.op.has_float32_weights]
        if checked and all(stamps := [each.weights.stamp for each in checked]):
            key = f"weights/{digest([ascii(stamps).encode()])}-reach"
            reach = cached(key, lambda: b"%r" % float(np.max([x.weights.reach for x in checked])))
            if float(reach) <= limit:
                return
        for boundary in checked:
            if boundary.weights.reach <= limit:
                continue
            name, weight = next(x for x in boundary.weights.items() if not abs(x[1]).max() <= limit)
            index = np.argwhere(~(abs(weight) <= limit))[0].tolist()
            found = (
                f"Tensor {boundary.name}.{name} (channels last, norms folded in) holds "
                f"{weight[*index]:g} at index {index}"
            )
            if not np.isfinite(weight[*index]):
                raise NonFiniteError(f"{found}, which is not finite. Export the model again.")
            raise Fp16RangeError(
                f"{found}, outside fp16's range of ±{limit:g}. Use fp32, tf32 or bf16 for this "
                "model."
            )
