"""The plain graph that every front end emits: unfused values, each defined by its inputs.

Transposes, slices and broadcasts are views, which compose, and elementwise work is done in the
order in which its operands lie in memory. So ONNX's channels-first tensors stay channels-last
from one convolution to the next.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import inf, prod
from typing import Any, TypeAlias

import numpy as np

from tunebench.ir.graph import Port, Tensor
from tunebench.ir.ops import COMPARISONS, ROUNDINGS, Access, Op, Shape, called
from tunebench.ir.precision import Array, WideType
from tunebench.ir.results import Result
from tunebench.ir.weights import AnyArray, LazyArray

Operand: TypeAlias = "Value | float | AnyArray"
InputsOf = Callable[["Value"], Iterable["Value"]]
GIVE_INTEGERS = COMPARISONS | ROUNDINGS
KEEP_INTEGERS = {"add", "subtract", "multiply", "maximum", "minimum", "abs", "relu", "where"}


class Declined(Exception):
    """An operator is not implemented for these arguments. The text goes on from its name."""


@dataclass(eq=False, kw_only=True, repr=False)
class Value:
    shape: Shape
    inputs: tuple["Value", ...] = ()
    name: str = ""
    integral: bool = False
    """Whether it holds whole numbers. They are never stored in a half type."""
    reach: float = inf
    """How far from 0 they may lie."""
    wide: WideType | None = None
    """The type that holds it, where float32 would not."""
    is_scale: bool = False
    """A quantiser's. It and its products with other scales may be too small for a half type."""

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
class Weight(Value):
    """A constant from a checkpoint. Rules may fold it into others, and do not read it."""

    array: LazyArray


class SideBySide(Value):
    """Its inputs joined along the last axis, as `Attention` takes its queries, keys and values."""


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
    element: str | None = None
    """As a `Call`'s."""


@dataclass(eq=False, kw_only=True, repr=False)
class Computed(Value):
    """The output of an operation that is more than elementwise."""

    op: Op
    forms: tuple[Shape, ...]
    """Each input's shape as the operation sees it: a count, and then the shape of one item."""
    weights: Mapping[str, AnyArray] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainGraph:
    """A model before it is lowered. The fields that `Graph` also has mean the same there."""

    inputs: Mapping[Value, Port]
    output: Value
    state: Mapping[Value, Tensor] = field(default_factory=dict)
    seen_as: Shape | None = None
    """The shape of each of the `rows` that callers get for an item, if not the output's own."""
    rows: int = 1
    results: tuple[Result, ...] = ()
    at_once: "PlainGraph | None" = None
    token_types: LazyArray | None = None
    imported: bool = False
    gives_features: bool = False


def constant(values: Any) -> Value:
    if isinstance(values, LazyArray):
        return Weight(shape=values.shape, array=values)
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


def in_order(root: Value, inputs_of: InputsOf = lambda x: x.inputs) -> list[Value]:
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


@lru_cache(maxsize=1024)
def dense(shape: Shape) -> Access:
    """An axis of one element has a stride of 0 throughout, so that equal views compare equal."""
    return Access(tuple(prod(shape[i + 1 :]) * (n > 1) for i, n in enumerate(shape)))


def with_inputs(value: Value, inputs: tuple[Value, ...]) -> Value:
    """`value` itself if those are its inputs, since values are told apart by identity."""
    return value if inputs == value.inputs else replace(value, inputs=inputs)


def unreshaped(value: Value) -> Value:
    """What it is another shape of, or else itself."""
    while isinstance(value, View) and value.access == dense(value.shape):
        if value.size != value.inputs[0].size:
            break
        value = value.inputs[0]
    return value


def source_of(x: Value) -> tuple[Value, Access]:
    return (x.inputs[0], x.access) if isinstance(x, View) and x.is_strided else (x, dense(x.shape))


def view_of(source: Value, shape: Shape, access: Access, *indices: Value) -> Value:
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
    return view_of(source, moved.shape, Access(strides, moved.ctypes.data - memory.ctypes.data))


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    if tuple(shape) == x.shape and not isinstance(x, Constant):
        return x
    shape = np.broadcast_to(0, x.shape).reshape(shape).shape  # Resolves a -1.
    if isinstance(x, Constant):
        return constant(x.array.reshape(shape))
    try:
        return x if shape == x.shape else rearranged(x, lambda a: a.reshape(shape, copy=False))
    except ValueError:  # No strides give this order, so `x` has to be written out.
        return view_of(x, shape, dense(shape))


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


def apply(function: str, *operands: Operand, element: str | None = None) -> Value:
    given = [each if isinstance(each, Value) else constant(each) for each in operands]
    if all(isinstance(each, Constant) for each in given):
        with np.errstate(all="ignore"):
            return constant(called(function, [known(each, "") for each in given], element))
    shape = np.broadcast_shapes(*(each.shape for each in given))
    if not prod(shape):
        return constant(np.empty(shape, np.float32))
    given = [broadcast(each, shape) for each in given]
    order = memory_order(*given)
    inputs = tuple(transposed(each, order) for each in given)
    kept = function in KEEP_INTEGERS and all(each.integral for each in inputs)
    integral = kept or function in GIVE_INTEGERS or "int" in (element or "")
    result = Apply(
        shape=inputs[0].shape, inputs=inputs, function=function, element=element, integral=integral
    )
    return untransposed(result, order)


def computed(
    op: Op, x: Value, form: Shape, shape: Shape | None = None, **weights: AnyArray
) -> Computed:
    """An operation of one input. `shape` is any that holds its output's elements in order."""
    shape = (form[0], *op.output_shape(form[1:])) if shape is None else shape
    return Computed(shape=shape, inputs=(x,), op=op, forms=(form,), weights=weights)


def operation(name: str, op: Op, *inputs: Value, **weights: AnyArray) -> Computed:
    """An operation on inputs whose first axis counts its items."""
    forms = tuple(x.shape for x in inputs)
    shape = forms[0][0], *op.output_shape(forms[0][1:])
    return Computed(shape=shape, inputs=inputs, name=name, op=op, forms=forms, weights=weights)
