"""General operations on arrays, for imported networks. See ops.py for what an operation is."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from tunebench.ir.ops import Op, Pair, Shape

Combiner = Literal["add", "multiply", "maximum", "minimum"]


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


@dataclass(frozen=True)
class Load:
    source: int | str
    """The number of an input, or the name of a weight."""
    access: Access
    index: int | None = None
    """The step that chooses the row. One that names no row gives NaN."""


@dataclass(frozen=True)
class Call:
    function: str
    """One of `array_formulas.FUNCTIONS`."""
    arguments: tuple[int, ...]
    """Earlier steps, by number."""


MapStep = Load | Call | float


@dataclass(frozen=True)
class Map(Op):
    """Computes each element on its own, by a list of steps whose last is the result.

    Its loads also transpose, broadcast, slice, pad and look up.
    """

    shape: Shape
    steps: tuple[MapStep, ...]

    def output_shape(self, x: Shape) -> Shape:
        return self.shape

    def flops(self, x: Shape) -> int:
        return prod(self.shape) * sum(isinstance(step, Call) for step in self.steps)


@dataclass(frozen=True)
class Reduce(Op):
    """[L, C] to [C]."""

    function: Combiner
    averaged: bool = False

    def output_shape(self, x: Shape) -> Shape:
        return x[1:]


@dataclass(frozen=True)
class Softmax(Op):
    """Along the first axis of [L, C]."""

    logarithm: bool = False

    def output_shape(self, x: Shape) -> Shape:
        return x

    def flops(self, x: Shape) -> int:
        return 5 * prod(x)


@dataclass(frozen=True)
class Resample(Op):
    """[L, C] to [length, C]: each row combines `taps` rows of the input, each times a share.

    A share of 0 gives 0, even of an infinity.
    It pools, resizes and reflects, one axis at a time. Weights: `places`, `shares` [length, taps].
    """

    length: int
    taps: int
    function: Combiner = "add"

    def output_shape(self, x: Shape) -> Shape:
        return self.length, x[1]

    def flops(self, x: Shape) -> int:
        return 2 * self.taps * prod(self.output_shape(x))


@dataclass(frozen=True)
class MatMul(Op):
    """The product of two inputs, [M, K] and [K, columns]."""

    columns: int

    def output_shape(self, x: Shape) -> Shape:
        return x[0], self.columns

    def flops(self, x: Shape) -> int:
        return 2 * prod(x) * self.columns


@dataclass(frozen=True)
class GroupedConv(Op):
    """Convolution in groups of channels or with a dilated window, bias, activation.

    Weights: `weight` [K, R, S, C / groups], `bias` [K].
    """

    channels: int
    window: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    activation: Literal["none", "relu"] = "none"
    dilation: Pair = (1, 1)
    groups: int = 1

    def output_shape(self, x: Shape) -> Shape:
        height, width = (
            (x[i] + 2 * self.padding[i] - self.dilation[i] * (self.window[i] - 1) - 1)
            // self.stride[i]
            + 1
            for i in range(2)
        )
        return height, width, self.channels

    def flops(self, x: Shape) -> int:
        return 2 * prod(self.output_shape(x)) * prod(self.window) * x[-1] // self.groups


@dataclass(frozen=True)
class Recurrence(Op):
    """One direction of an LSTM of any width, [1 + T, 4H] to [T + 1, H].

    The input's first row starts with the first state and cell, and the others drive the gates
    i, f, g, o. The output has each state, and then the last cell. Weights: `recurrent` [4H, H].
    """

    def output_shape(self, x: Shape) -> Shape:
        return x[0], x[1] // 4

    def flops(self, x: Shape) -> int:
        return (x[0] - 1) * x[1] * x[1] // 2
