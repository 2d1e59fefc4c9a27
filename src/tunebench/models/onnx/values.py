"""The values of a model being imported. Each says how it follows from others; none is computed.

Transposes, slices and broadcasts are views, which compose, and elementwise work is done in the
order in which its operands lie in memory. So ONNX's channels-first tensors stay channels-last
from one convolution to the next.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tunebench.graph.array_formulas import FUNCTIONS
from tunebench.graph.array_ops import Access
from tunebench.graph.ops import Op, Pair, Shape
from tunebench.graph.precision import Array

Operand: TypeAlias = "Value | float | Array"
GIVE_INTEGERS = {"less", "less_equal", "equal", "floor", "trunc", "rint"}
KEEP_INTEGERS = {"add", "subtract", "multiply", "maximum", "minimum", "abs", "relu", "where"}
EXACT_INTEGERS = 1 << 24
"""Integers, and so indices, pass through float32."""


class Declined(Exception):
    """An operator is not implemented for these arguments. The text goes on from its name."""


@dataclass(eq=False, kw_only=True, repr=False)
class Value:
    shape: Shape
    inputs: tuple["Value", ...] = ()
    name: str = ""
    integral: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __add__(self, other: Operand) -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return apply("subtract", self, other)

    def __mul__(self, other: Operand) -> "Value":
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return apply("divide", self, other)


@dataclass(eq=False, kw_only=True, repr=False)
class Input(Value):
    """What the caller gives."""


@dataclass(eq=False, kw_only=True, repr=False)
class Constant(Value):
    array: Array

    @property
    def compact(self) -> Array:
        """With one element along each axis that it was broadcast along."""
        return self.array[..., *(slice(None if stride else 1) for stride in self.array.strides)]


@dataclass(eq=False, kw_only=True, repr=False)
class View(Value):
    """Elements of its first input. A second input holds the indices that choose among them."""

    access: Access

    @property
    def is_strided(self) -> bool:
        return not (self.access.box or self.access.choices)


@dataclass(eq=False, kw_only=True, repr=False)
class Apply(Value):
    """An elementwise function of inputs that all have its shape."""

    function: str


@dataclass(eq=False, kw_only=True, repr=False)
class Computed(Value):
    """The output of a boundary."""

    op: Op
    forms: tuple[Shape, ...]
    """Each input's shape as the operation sees it: a count, and then the shape of one item."""
    weights: Mapping[str, Array] = field(default_factory=dict)


def constant(values: Any) -> Constant:
    array = np.asarray(values)
    return Constant(shape=array.shape, array=array, integral=array.dtype.kind in "biu")


def known(value: Value, what: str) -> Array:
    if not isinstance(value, Constant):
        raise Declined(f"with {what} computed at run time")
    return value.array


def scalar(value: Value) -> float | None:
    """The number, where it is the same constant everywhere."""
    if not isinstance(value, Constant) or not value.size:
        return None
    first = value.array.flat[0]
    uniform = value.array.flat[-1] == first and (value.compact == first).all()
    return float(first) if uniform else None


def in_order(root: Value, inputs_of: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """Everything that `root` needs, each after its inputs. Models are too deep for recursion."""
    ordered, seen, stack = [], {root}, [(root, iter(inputs_of(root)))]
    while stack:
        _, waiting = stack[-1]
        if following := next((each for each in waiting if each not in seen), None):
            seen.add(following)
            stack.append((following, iter(inputs_of(following))))
        else:
            ordered.append(stack.pop()[0])
    return ordered


def all_inputs(value: Value) -> tuple[Value, ...]:
    return value.inputs


def dense(shape: Shape) -> Access:
    """An axis of one element has a stride of 0 throughout, so that equal views compare equal."""
    return Access(tuple(prod(shape[i + 1 :]) * (n > 1) for i, n in enumerate(shape)))


def unreshaped(value: Value) -> Value:
    """What it is another shape of, or else itself."""
    while isinstance(value, View) and value.access == dense(value.shape):
        if value.size != value.inputs[0].size:
            break
        value = value.inputs[0]
    return value


def source_of(x: Value) -> tuple[Value, Access]:
    return (x.inputs[0], x.access) if isinstance(x, View) and x.is_strided else (x, dense(x.shape))


def _view(source: Value, shape: Shape, access: Access, *indices: Value) -> Value:
    if not prod(shape):
        return constant(np.empty(shape, np.float32))
    if (shape, access) == (source.shape, dense(shape)):
        return source
    integral = source.integral and float(access.fill).is_integer()
    return View(shape=shape, inputs=(source, *indices), access=access, integral=integral)


def rearranged(x: Value, move: Callable[[Array], Array]) -> Value:
    """`move` makes a NumPy view. NumPy works out its strides, on memory that is never touched."""
    if isinstance(x, Constant):
        return constant(move(x.array))
    source, access = source_of(x)
    memory = np.empty(source.size, np.int8)
    moved = move(np.ndarray(x.shape, np.int8, memory.data, access.offset, access.strides))
    strides = tuple(stride * (n > 1) for stride, n in zip(moved.strides, moved.shape, strict=True))
    return _view(source, moved.shape, Access(strides, moved.ctypes.data - memory.ctypes.data))


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    shape = np.broadcast_to(0, x.shape).reshape(shape).shape  # Resolves a -1.
    if isinstance(x, Constant):
        return constant(x.array.reshape(shape))
    try:
        return x if shape == x.shape else rearranged(x, lambda a: a.reshape(shape, copy=False))
    except ValueError:  # No strides give this order, so `x` has to be written out.
        return _view(x, shape, dense(shape))


def transposed(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else rearranged(x, lambda a: a.transpose(order))


def untransposed(x: Value, order: Sequence[int]) -> Value:
    return transposed(x, np.argsort(order).tolist())


def sliced(x: Value, spans: Mapping[int, slice]) -> Value:
    index: list[Any] = [
        spans.get(axis, spans.get(axis - x.rank, slice(None))) for axis in range(x.rank)
    ]
    return rearranged(x, lambda a: a[..., *index])


def broadcast(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else rearranged(x, lambda a: np.broadcast_to(a, shape))


def memory_order(*values: Value) -> list[int]:
    """The axes from the outermost in, of the first value that is neither constant nor broadcast."""
    for x in values:
        strides = source_of(x)[1].strides
        long = [axis for axis, n in enumerate(x.shape) if n > 1]
        if not isinstance(x, Constant) and all(strides[axis] for axis in long):
            outward = sorted(long, key=lambda axis: -abs(strides[axis]))
            if outward == long:
                break
            return [axis for axis in range(x.rank) if axis not in long] + outward
    return list(range(values[0].rank))


def padded(x: Value, margins: Sequence[Pair], fill: float = 0, as_listed: bool = False) -> Value:
    """`margins` go before and after each axis, and a negative one cuts.

    It keeps the order of `x` in memory, unless its reader wants the axes `as_listed`.
    """
    shape = [n + before + after for (before, after), n in zip(margins, x.shape, strict=True)]
    cuts = [
        slice(max(0, -a), max(0, n + min(0, b))) for (a, b), n in zip(margins, x.shape, strict=True)
    ]
    x, order = sliced(x, dict(enumerate(cuts))), range(x.rank) if as_listed else memory_order(x)
    if not x.size:  # A cut may reach into the padding at the other end.
        return broadcast(constant(fill), tuple(shape))
    margins = [(max(0, before), max(0, after)) for before, after in margins]
    if not any(map(any, margins)):
        return x
    if isinstance(x, Constant):
        return constant(np.pad(x.array, margins, constant_values=fill))
    return untransposed(_boxed(transposed(x, order), [margins[i] for i in order], fill), order)


def _boxed(x: Value, margins: Sequence[Pair], fill: float) -> Value:
    if isinstance(x, Constant):
        return constant(np.pad(x.array, margins))
    source, access = source_of(x)
    box = tuple((before, before + n) for (before, _), n in zip(margins, x.shape, strict=True))
    shape = tuple(end + after for (_, end), (_, after) in zip(box, margins, strict=True))
    return _view(source, shape, replace(access, box=box, fill=float(fill)))


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    """The sum of the parts, each padded with zeros to its place."""
    first, *others = [part for part in parts if part.size] or parts
    if not others:
        return first
    order, total = memory_order(first, *others), sum(x.shape[axis] for x in (first, *others))
    start, placed = 0, []
    for part in (first, *others):
        end = start + part.shape[axis]
        margins = [(start, total - end) if i == axis % part.rank else (0, 0) for i in order]
        placed.append(_boxed(transposed(part, order), margins, 0))
        start = end
    return untransposed(sum(placed[1:], placed[0]), order)


def gathered(table: Value, indices: Value, axis: int) -> Value:
    """As `np.take`."""
    axis %= table.rank
    strides = source_of(table)[1].strides
    shape = *table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]
    spread = reshaped(indices, (*indices.shape, *[1] * (table.rank - axis - 1)))
    strides = *strides[:axis], *[0] * indices.rank, *strides[axis + 1 :]
    return _looked_up(table, axis, broadcast(spread, shape), strides)


def gathered_along(table: Value, indices: Value, axis: int) -> Value:
    """As `np.take_along_axis`, where `indices` may be shorter along the other axes too."""
    strides = list(source_of(table)[1].strides)
    for place, (n, most) in enumerate(zip(indices.shape, table.shape, strict=True)):
        if place == axis % table.rank or n == 1:
            strides[place] = 0
        elif n > most:
            raise ValueError(f"its indices are longer than its data along axis {place}")
    return _looked_up(table, axis, indices, tuple(strides))


def _looked_up(table: Value, axis: int, indices: Value, strides: Shape) -> Value:
    (source, access), choices = source_of(table), table.shape[axis]
    if not 0 < choices <= EXACT_INTEGERS:
        raise Declined(f"along {choices:,} elements")
    rows = Access(strides, access.offset, choices=choices, choice_stride=access.strides[axis])
    return _view(source, indices.shape, rows, indices)


def indices_among(values: Iterable[Value]) -> dict[Value, int]:
    """What `values` look up by, and the fewest rows that each of those chooses from."""
    rows: dict[Value, int] = {}
    for view in (x for x in values if isinstance(x, View) and x.access.choices):
        index, choices = source_of(view.inputs[1])[0], view.access.choices
        rows[index] = min(choices, rows.get(index, choices))
    return rows


def _is_inexact(x: Value) -> bool:
    if not (isinstance(x, Constant) and x.integral and x.size):
        return False
    return max(int(x.compact.max()), -int(x.compact.min())) > EXACT_INTEGERS


def apply(function: str, *operands: Operand) -> Value:
    given = [each if isinstance(each, Value) else constant(each) for each in operands]
    if all(isinstance(each, Constant) for each in given):
        with np.errstate(all="ignore"):
            return constant(FUNCTIONS[function](*(known(each, "") for each in given)))
    if function in ("add", "subtract", "multiply") and any(map(_is_inexact, given)):
        raise Declined(f"with an integer beyond {EXACT_INTEGERS:,}")
    shape = np.broadcast_shapes(*(each.shape for each in given))
    if not prod(shape):
        return constant(np.empty(shape, np.float32))
    given = [broadcast(each, shape) for each in given]
    order = memory_order(*given)
    inputs = tuple(transposed(each, order) for each in given)
    kept = function in KEEP_INTEGERS and all(each.integral for each in inputs)
    integral = kept or function in GIVE_INTEGERS
    result = Apply(shape=inputs[0].shape, inputs=inputs, function=function, integral=integral)
    return untransposed(result, order)


def computed(
    op: Op, x: Value, form: Shape, shape: Shape | None = None, **weights: Array
) -> Computed:
    """An operation of one input. `shape` is any that holds its output's elements in order."""
    shape = (form[0], *op.output_shape(form[1:])) if shape is None else shape
    return Computed(shape=shape, inputs=(x,), op=op, forms=(form,), weights=weights)


@dataclass(frozen=True)
class Along:
    """A value as [outer, length, inner], with some of its axes joined into `length`."""

    value: Value
    order: Sequence[int]
    """How `value` was transposed."""
    start: int
    end: int

    @classmethod
    def axes(cls, x: Value, axes: Iterable[int]) -> "Along":
        """It keeps the order in memory wherever those axes are neighbours there."""
        chosen, order = {axis % x.rank for axis in axes}, memory_order(x)
        long = [place for place, axis in enumerate(order) if axis in chosen and x.shape[axis] > 1]
        cut = long[-1] if long else x.rank
        outer = [axis for axis in order[:cut] if axis not in chosen]
        inner = [axis for axis in order[cut:] if axis not in chosen]
        order = [*outer, *(axis for axis in order if axis in chosen), *inner]
        return cls(transposed(x, order), order, len(outer), x.rank - len(inner))

    @property
    def form(self) -> Shape:
        shape = self.value.shape
        return (
            prod(shape[: self.start]),
            prod(shape[self.start : self.end]),
            prod(shape[self.end :]),
        )

    def through(self, op: Op, length: int | None = None, **weights: Array) -> Value:
        """With a `length`, each of the axes comes out that long."""
        shape = list(self.value.shape)
        if length is not None:
            shape[self.start : self.end] = [length] * (self.end - self.start)
        if not self.value.size:
            raise Declined("of an empty tensor")
        return untransposed(
            computed(op, self.value, self.form, tuple(shape), **weights), self.order
        )
