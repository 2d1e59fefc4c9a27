"""Rewrites a graph for products in 8 bits. Which tensors are stored so follows from their readers.

The kernel that makes a tensor also rounds it, so a product has 8-bit operands only where its input
comes from a kernel that can. Every other boundary runs as in fp16.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tunebench.files import digest
from tunebench.ir import ops
from tunebench.ir.graph import Boundary, Graph, Tensor
from tunebench.ir.precision import BYTE_RANGES, PRECISIONS, Array, ByteType, Math
from tunebench.ir.scales import Scale, rounded
from tunebench.ir.weights import LazyArray, LazyWeights, derived

ALIGNMENT = 16
"""Rows of bytes are copied in pieces of this many."""
NEVER_NEGATIVE = "relu", "relu6"
INT8_STEPS, TRIED_ON_A_GRID = 127, 32

Scales = Mapping[str, Scale]
"""By tensor."""
Maths = Mapping[str, Math]
"""By boundary."""


def _is_product(boundary: Boundary) -> bool:
    """Of the kind that has 8-bit kernels."""
    op = boundary.op
    return (
        isinstance(op, ops.Conv | ops.Linear)
        and not op.options
        and op.activation != "log_softmax"
        and getattr(op, "pool", 1) == 1
        and not (op.channels % ALIGNMENT or boundary.inputs[0].shape[-1] % ALIGNMENT)
        and all(x.element is None for x in boundary.inputs)
    )


def _can_write_twins(op: ops.Op) -> bool:
    """Whether its kernels can store a result both in fp16 and in 8 bits."""
    last = op.then if isinstance(op, ops.AfterMap) else op
    first = op.first if isinstance(op, ops.AfterMap) else op
    is_typed = isinstance(first, ops.Map) and first.is_typed
    return isinstance(last, ops.LayerNorm | ops.Map) and not is_typed


def _can_round(boundary: Boundary, channels: int) -> bool:
    """Whether its kernels can store a result in 8 bits, for a reader of so many channels."""
    op = boundary.op
    if boundary.output.element is not None:
        return False
    if isinstance(op, ops.Attention):
        return not op.length and boundary.output.shape[-1] == channels
    if _is_product(boundary):
        return boundary.output.shape[-1] == channels
    return isinstance(op, ops.MaxPool) or _can_write_twins(op)


class Readers:
    """Who reads each tensor of a graph, and so which of them can be stored in 8 bits."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.writers = graph, {each.name: each for each in graph.boundaries}
        self._of: dict[str, list[tuple[Boundary, int]]] = {}
        for each in graph.boundaries:
            for place, x in enumerate(each.inputs):
                self._of.setdefault(x.name, []).append((each, place))

    def products_of(self, name: str) -> list[Boundary]:
        """Those that could multiply this tensor in 8 bits. The model's last one stays in fp16."""
        readers = (each for each, place in self._of.get(name, ()) if not place)
        return [x for x in readers if _is_product(x) and x is not self.graph.boundaries[-1]]

    def channels(self, name: str) -> int:
        """As its first product sees it, or else its first reader."""
        reader, place = next(((x, 0) for x in self.products_of(name)), self._of[name][0])
        return reader.inputs[place].shape[-1]

    def is_added(self, name: str) -> bool:
        """Whether a product may take its codes as a residual."""
        has_twin = _can_write_twins(self.writers[name].op)
        return not has_twin and any(place == 1 for _, place in self._of[name])

    def is_never_negative(self, name: str) -> bool:
        op = (writer := self.writers.get(name)) and writer.op
        if writer and isinstance(op, ops.MaxPool):
            return self.is_never_negative(writer.inputs[0].name)
        return isinstance(op, ops.Conv | ops.Linear) and op.activation in NEVER_NEGATIVE

    def element(self, name: str, math: Math) -> ByteType:
        """A tensor with no sign has one more bit for its size."""
        if math == "fp8":
            return "float8_e4m3fn"
        return "quint8" if self.is_never_negative(name) else "qint8"

    @cached_property
    def roundable(self) -> list[str]:
        """The tensors that some plan could store in 8 bits."""
        names = () if self.graph.state else self.writers.keys() & self._of.keys()
        found = {
            name
            for name in names
            if _can_round(self.writers[name], self.channels(name))
            and (self.products_of(name) or self._is_a_shortcut(name))
        }
        return [name for name in self.writers if name in found]

    def _is_a_shortcut(self, name: str) -> bool:
        """From one product to the residual of another, and to nothing else."""
        (reader, place), *others = self._of[name]
        return place == 1 and not others and _is_product(reader) and _is_product(self.writers[name])

    def stored(self, maths: Maths, scales: Scales) -> Iterator[tuple[str, list[tuple[str, int]]]]:
        """Each tensor that is to be in 8 bits, with the readers and places that get it so."""
        in_halves = {x for x, math in maths.items() if PRECISIONS[math].activations == "float16"}
        usable = [
            name
            for name in self.roundable
            if name in scales
            and name in in_halves
            and len(scales[name].notches) in (0, self.channels(name))
        ]
        alone, multiplying = set[str](), set[str]()
        for name in usable:
            scale, channels, readers = scales[name], self.channels(name), self._of[name]
            products = [
                (each.name, 0)
                for each in self.products_of(name)
                if maths[each.name] == scale.math
                and each.inputs[0].shape[-1] == channels
                and not (scale.zero and any(getattr(each.op, "padding", ())))  # Padding is code 0.
            ]
            adding = [
                (each.name, place)
                for each, place in readers
                if place == 1 and _is_product(each) and each.name in in_halves
                if each.inputs[place].shape[-1] == channels and not scale.zero
            ]
            # A residual stream that can stay in fp16 does: its rounding would add up.
            taking = products if _can_write_twins(self.writers[name].op) else products + adding
            if len(taking) == len(readers):
                alone.add(name)
            if products and (name in alone or _can_write_twins(self.writers[name].op)):
                multiplying |= {reader for reader, _ in products}
                yield name, taking
        for name in filter(self._is_a_shortcut, usable):
            reader = self._of[name][0][0].name
            if {name, reader} <= multiplying and reader in alone and self.products_of(reader):
                yield name, [(reader, 1)]

    def is_same_tensor(self, name: str, other: "Readers") -> bool:
        """Whether a name stands for the same values in the model's graph at another size.

        An imported model may be split otherwise there, and its names then shift.
        """

        def products(graph: Readers) -> set[tuple[str, int]]:
            return {(x.name, place) for x, place in graph._of.get(name, ()) if _is_product(x)}

        if not (name in self.writers and products(self) & products(other)):
            return False
        return _is_product(self.writers[name]) == _is_product(other.writers[name])

    def has_twin(self, name: str, taking: list[tuple[str, int]]) -> bool:
        return len(taking) < len(self._of[name])


def _grid_sizes(rows: Array) -> Array:
    """How many steps each row's largest weight has. Those of a quantised file keep their own."""
    sizes = np.array([*range(INT8_STEPS, 0, -1), INT8_STEPS + 1], np.float32)
    shares = rows / np.abs(rows).max(1, keepdims=True, initial=np.finfo(np.float32).tiny)

    def is_whole(codes: Array) -> Any:  # Within fp16's rounding of the weight and of the largest.
        return ((np.abs(codes - np.rint(codes)) <= np.abs(codes) / 1000) & (codes < 127.5)).all(-1)

    few = shares[:, None, :TRIED_ON_A_GRID]
    found = sizes[is_whole(few * sizes[:, None]).argmax(1)]
    return np.where(is_whole(shares * found[:, None]), np.asarray(found), sizes[0])


def _balanced(codes: Array) -> Array:
    """Rounds [filters, taps, channels] so that the errors of a window's taps nearly cancel.

    Neighbouring pixels are alike, so those errors would otherwise add up.
    """
    whole = np.floor(codes)
    fractions = np.sort(codes - whole, 1)
    raised = np.rint(fractions.sum(1, keepdims=True)).astype(int)
    least = np.take_along_axis(fractions, -raised, 1)
    return np.asarray(whole + ((codes - whole >= least) & (raised > 0)))


def _folded(scale: Scale, weight: Array) -> Array:
    """[filters, taps, channels], times the input's scale. A pack may hold no more than halves."""
    filters = weight.astype(np.float16).reshape(len(weight), -1, weight.shape[-1])
    return filters * scale.by_channel(weight.shape[-1])


def _weight_scale(op: ops.Op, scale: Scale, filters: Array) -> Array:
    rows = filters.reshape(len(filters), -1)
    reach: Array = np.maximum(rows.max(1), -rows.min(1))
    if scale.math == "int8":
        return reach / (INT8_STEPS if scale.notches else _grid_sizes(rows))
    # A linear's rows are alike enough for a float's range, and cuBLASLt takes one scale.
    reach = np.full_like(reach, reach.max()) if isinstance(op, ops.Linear) else reach
    return reach / BYTE_RANGES[scale.element][1]


def _weight_codes(op: ops.Op, scale: Scale, weight: Array) -> Array:
    filters = _folded(scale, weight)
    steps = _weight_scale(op, scale, filters)
    filters /= np.where(steps > 0, steps, 1)[:, None, None]
    if scale.math == "int8" and filters.shape[1] > 1:
        filters = _balanced(filters)
    return rounded(filters, PRECISIONS[scale.math].weights).reshape(weight.shape)


def _multiplying(boundary: Boundary, scale: Scale) -> dict[str, Any]:
    """The weights that change where a product's input has this scale."""
    op, (weight, bias) = boundary.op, (boundary.weights.data[x] for x in ("weight", "bias"))
    lazy = LazyArray(weight.shape, partial(np.asarray, weight))
    codes = derived(weight.shape, partial(_weight_codes, op, scale), lazy)
    steps = derived(bias.shape, lambda x: _weight_scale(op, scale, _folded(scale, x)), lazy)
    if scale.zero:
        sums = derived(bias.shape, lambda x: x.reshape(len(x), -1).sum(1, np.float64), codes)
        bias = bias - scale.zero * sums * steps
    return {"weight": codes, "weight_scale": steps, "bias": bias}


def with_scales(
    boundary: Boundary,
    read: Mapping[int, Scale],
    output: Tensor,
    written: Scale | None = None,
    channels: int = 0,
) -> Boundary:
    """`read` is by the place of an input. `written` is for the output, seen as so many channels."""
    added: dict[str, Any] = _multiplying(boundary, read[0]) if 0 in read else {}
    if 1 in read:
        added["residual_scale"] = read[1].by_channel(boundary.inputs[1].shape[-1])
    if written:
        added["output_scale"] = written.by_channel(channels)
    if written and written.zero:
        added["output_zero"] = np.array([written.zero])
    # On a device, each form of a weight is kept under the scales that it came from.
    variants = dict.fromkeys(added, digest([repr((read, written)).encode()]))
    inputs = tuple(
        replace(x, element=read[place].element) if place in read else x
        for place, x in enumerate(boundary.inputs)
    )
    weights = LazyWeights(boundary.weights.data | added)
    return Boundary(boundary.op, inputs, output, weights, {**boundary.variants, **variants})


def in_eight_bits(graph: Graph, maths: Maths, scales: Scales) -> Graph:
    """With each tensor that has a scale stored in 8 bits, as far as `maths` let it be."""
    if not scales:
        return graph
    readers, read = Readers(graph), dict[str, dict[int, Scale]]()
    outputs: dict[str, Tensor] = {}
    for name, taking in readers.stored(maths, scales):
        output, element = readers.writers[name].output, scales[name].element
        has_twin = readers.has_twin(name, taking)
        outputs[name] = (
            replace(output, twin=element) if has_twin else replace(output, element=element)
        )
        for reader, place in taking:
            read.setdefault(reader, {})[place] = scales[name]

    def rewritten(each: Boundary) -> Boundary:
        given = read.get(each.name, {})
        if each.name in outputs:
            channels = readers.channels(each.name)
            return with_scales(each, given, outputs[each.name], scales[each.name], channels)
        return with_scales(each, given, each.output) if given else each

    return replace(graph, boundaries=tuple(map(rewritten, graph.boundaries)))
