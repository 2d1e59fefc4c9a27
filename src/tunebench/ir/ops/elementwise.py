"""Operations that compute each element on its own, or only move elements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import gcd, prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tunebench.ir.ops.base import Op, Pair, Shape, Weights
from tunebench.ir.ops.functions import Activation, activate, called, converted
from tunebench.ir.precision import Array, WideType

PIXEL_ALIGNMENT = 4
"""The channels of an input image are padded to a multiple of this."""


@dataclass(frozen=True)
class Activate(Op):
    activation: Activation

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        return activate(x, self.activation)


@dataclass(frozen=True)
class SoftCap(Op):
    """cap tanh(x / cap). Unlike a `Map`, it holds no shape, so a decoder's graph can be resized."""

    cap: float

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        return self.cap * np.tanh(x / self.cap)


@dataclass(frozen=True)
class ChannelsLast(Op):
    """[C, H, W] to [H, W, channels]. The added channels are zero; they align the pixels."""

    channels: int

    flops_per_element = 0

    def output_shape(self, x: Shape) -> Shape:
        return x[1], x[2], self.channels

    def formula(self, weights: Weights, x: Array, *_: Array) -> Any:
        added = self.channels - x.shape[1]
        return np.pad(np.moveaxis(x, 1, 3), ((0, 0), (0, 0), (0, 0), (0, added)))


@dataclass(frozen=True)
class Access:
    """Where each element of a result lies in a dense tensor, in elements."""

    strides: Shape
    offset: int = 0
    box: tuple[Pair, ...] | None = None
    """The start and end along each axis, counted from which it reads. Outside is `fill`."""
    fill: float = 0
    choices: int = 0
    """Where an index chooses among rows, how many there are. A negative one counts from the end."""
    choice_stride: int = 0

    @property
    def origin(self) -> int:
        """Where the result's first element would lie, if the box reached that far."""
        spans = zip(self.box or (), self.strides, strict=False)
        return self.offset - sum(start * stride for (start, _), stride in spans)

    @property
    def alignment(self) -> int:
        """Vectors whose width divides this are contiguous, aligned, and all in the box or out."""
        *outer, stride = self.strides
        return gcd(self.origin, *outer, *(self.box[-1] if self.box else ())) if stride == 1 else 1


def with_fewest_axes(shape: Shape, accesses: Sequence[Access]) -> tuple[Shape, list[Access]]:
    """The same elements along as few axes as every access allows."""
    boxes = [each.box or [(0, n) for n in shape] for each in accesses]
    axes: list[tuple[int, list[tuple[int, int, int]]]] = []  # A length; stride, start and end.
    for axis, n in enumerate(shape):
        own = [(each.strides[axis], *box[axis]) for each, box in zip(accesses, boxes, strict=True)]
        pairs = list(zip(axes[-1][1], own, strict=True)) if axes else []
        if n == 1:
            continue
        if axes and all(outer[0] == s * n and (a, b) == (0, n) for outer, (s, a, b) in pairs):
            own = [(s, start * n, end * n) for (_, start, end), (s, _, _) in pairs]
            axes.append((axes.pop()[0] * n, own))
        else:
            axes.append((n, own))
    axes = axes or [(1, [(0, 0, 1)] * len(accesses))]

    def shortened(place: int, access: Access) -> Access:
        box = tuple(own[place][1:] for _, own in axes) if access.box else None
        return replace(access, strides=tuple(own[place][0] for _, own in axes), box=box)

    return tuple(n for n, _ in axes), [shortened(*each) for each in enumerate(accesses)]


@dataclass(frozen=True)
class Load:
    source: "int | str | Map"
    """The number of an input, the name of a weight, or a map of those that is never stored."""
    access: Access
    index: int | None = None
    """The step that chooses the row. One that names no row gives NaN, or 0 as an integer."""
    element: WideType | None = None
    """What it is read as, if not as a float."""

    @property
    def input_number(self) -> int:
        assert isinstance(self.source, int)
        return self.source


@dataclass(frozen=True)
class Call:
    function: str
    """One of `FUNCTIONS`."""
    arguments: tuple[int, ...]
    """Earlier steps, by number."""
    element: str | None = None
    """The NumPy type that it converts its arguments to and computes in, if not floats."""


MapStep = Load | Call | float


@dataclass(frozen=True)
class Map(Op):
    """Computes each element on its own, by a list of steps whose last is the result.

    Its loads also transpose, broadcast, slice, pad and look up.
    """

    has_float32_weights = True

    shape: Shape
    steps: tuple[MapStep, ...]

    def output_shape(self, x: Shape) -> Shape:
        return self.shape

    def flops(self, x: Shape) -> int:
        return sum(prod(x.shape) * isinstance(s, Call) for x in self.maps for s in x.steps)

    @property
    def inner_maps(self) -> "list[Map]":
        """Those that it loads from."""
        sources = dict.fromkeys(step.source for step in self.steps if isinstance(step, Load))
        return [source for source in sources if isinstance(source, Map)]

    @property
    def maps(self) -> "list[Map]":
        """Itself, and all that are inside it."""
        return [self, *(each for inner in self.inner_maps for each in inner.maps)]

    @property
    def is_typed(self) -> bool:
        return any(step.element for step in self.steps if isinstance(step, Load | Call))

    def formula(self, weights: Weights, x: Array, *more: Array) -> Any:
        return np.broadcast_to(self.values(weights, (x, *more))[-1], (len(x), *self.shape))

    def values(self, weights: Weights, inputs: Sequence[Array]) -> list[Array]:
        """That of each step."""
        real = np.result_type(*inputs, np.float32)
        values: list[Array] = []

        @cache
        def whole(source: "int | str | Map") -> Any:
            if isinstance(source, Map):
                return source.formula(weights, *inputs)
            return weights[source][None] if isinstance(source, str) else inputs[source]

        def evaluate(step: MapStep) -> Any:
            match step:
                case Call(function, arguments, element):
                    return call_on(function, [values[each] for each in arguments], element, real)
                case Load(source, _, index, element):
                    rows = None if index is None else values[index]
                    return np.asarray(self.loaded(step, whole(source), rows), element or real)
            return np.full((1,) * (1 + len(self.shape)), step, real)

        with np.errstate(all="ignore"):  # A branch that `where` drops may be undefined.
            for step in self.steps:
                values.append(evaluate(step))  # noqa: PERF401
        return values

    def loaded(self, load: Load, tensor: Array, index: Array | None) -> Array:
        flat = np.ascontiguousarray(tensor).reshape(len(tensor), -1)
        flat = converted(flat, load.element) if load.element else flat
        dtype = np.dtype(load.element or np.result_type(flat, np.float32))
        if index is None:
            return strided(flat, load.access, self.shape, dtype)
        return _gathered(flat, load.access, self.shape, index, dtype)


@dataclass(frozen=True)
class AfterMap(Op):
    """A layer norm or a reduction of a map's result, which is never stored. Weights: both's."""

    first: Map
    then: Op
    form: Shape
    """The map's result as `then` sees it: a count, and the shape of one item."""

    def output_shape(self, x: Shape) -> Shape:
        return self.form[0], *self.then.output_shape(self.form[1:])

    def flops(self, x: Shape) -> int:
        return self.first.flops(x) + self.form[0] * self.then.flops(self.form[1:])

    def formula(self, weights: Weights, x: Array, *more: Array) -> Any:
        mapped = self.first.formula(weights, x, *more).reshape(-1, *self.form[1:])
        return self.then.formula(weights, mapped).reshape(len(x), *self.output_shape(x.shape[1:]))


def call_on(function: str, arguments: Sequence[Array], element: str | None, real: Any) -> Array:
    """A `Call` in a map whose floats are of type `real`."""
    if element:
        return called(function, arguments, element)
    return np.asarray(called(function, [np.asarray(x, real) for x in arguments]), real)


def _gathered(flat: Array, access: Access, shape: Shape, index: Array, dtype: Any) -> Array:
    named = (index >= -access.choices) & (index < access.choices)
    at = np.where(named, index, 0).astype(np.int64) % access.choices * access.choice_stride
    axes = np.indices(shape, sparse=True)
    at = at + access.offset + sum(a * s for a, s in zip(axes, access.strides, strict=True))
    found = np.take_along_axis(flat, at.reshape(len(at), -1), axis=1)
    return np.where(named, found.reshape(-1, *shape), np.nan if dtype.kind == "f" else 0)


def strided(flat: Array, access: Access, shape: Shape, dtype: Any = None) -> Array:
    """`dtype` is the result's, where it is padded."""
    sizes = [end - start for start, end in access.box] if access.box else shape
    strides = flat.strides[0], *(stride * flat.itemsize for stride in access.strides)
    inside: Array = as_strided(flat[:, access.offset :], (len(flat), *sizes), strides)
    if not access.box:
        return inside
    whole = np.full((len(flat), *shape), access.fill, dtype)
    whole[:, *(slice(*span) for span in access.box)] = inside
    return whole
