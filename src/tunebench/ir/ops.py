"""Operations: their parameters, output shapes and arithmetic.

Shapes are those of one item, with channels last. No operation mixes the items of a batch.
Operations hold no weights, so equal ones on equal shapes are the same work.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Literal

from tunebench.errors import InvalidGeometryError

Shape = tuple[int, ...]
Pair = tuple[int, int]
Activation = Literal["none", "relu", "leaky_relu", "abs", "gelu", "log_softmax"]

LEAKY_SLOPE = 0.01


class Op(ABC):
    @abstractmethod
    def output_shape(self, x: Shape, /) -> Shape:
        """The output's shape, given the first input's."""

    def flops(self, x: Shape, /) -> int:
        """Floating-point operations an item. Outside matrix products this is a rough count."""
        return prod(x)


def _slide(op: Op, x: Shape, window: Pair, stride: Pair, padding: Pair) -> Pair:
    height, width = ((x[i] + 2 * padding[i] - window[i]) // stride[i] + 1 for i in range(2))
    if min(height, width) < 1:
        raise InvalidGeometryError(f"{op} has no output for an input of shape {x}.")
    return height, width


@dataclass(frozen=True)
class ChannelsLast(Op):
    """[C, H, W] to [H, W, channels]. The added channels are zero; they align the pixels."""

    channels: int

    def output_shape(self, x: Shape) -> Shape:
        return x[1], x[2], self.channels

    def flops(self, x: Shape) -> int:
        return 0


@dataclass(frozen=True)
class Conv(Op):
    """Convolution, bias, optional residual (a second input), activation, max-pool along W.

    Weights: `weight` [K, R, S, C], `bias` [K].
    """

    channels: int
    window: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    activation: Activation = "none"
    pool: int = 1

    def output_shape(self, x: Shape) -> Shape:
        height, width = _slide(self, x, self.window, self.stride, self.padding)
        return height, width // self.pool, self.channels

    def flops(self, x: Shape) -> int:
        return 2 * prod(self.output_shape(x)) * self.pool * prod(self.window) * x[-1]


@dataclass(frozen=True)
class Linear(Op):
    """Matrix product over the last axis, bias, optional residual (a second input), activation.

    Weights: `weight` [N, K], `bias` [N].
    """

    channels: int
    activation: Activation = "none"

    def output_shape(self, x: Shape) -> Shape:
        return *x[:-1], self.channels

    def flops(self, x: Shape) -> int:
        return 2 * prod(x) * self.channels


@dataclass(frozen=True)
class Activate(Op):
    activation: Activation

    def output_shape(self, x: Shape) -> Shape:
        return x


@dataclass(frozen=True)
class MaxPool(Op):
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)

    def output_shape(self, x: Shape) -> Shape:
        return *_slide(self, x, self.window, self.stride, self.padding), x[2]

    def flops(self, x: Shape) -> int:
        return prod(self.output_shape(x)) * prod(self.window)


@dataclass(frozen=True)
class MeanPool(Op):
    """[H, W, C] to [C]."""

    def output_shape(self, x: Shape) -> Shape:
        return x[-1:]


@dataclass(frozen=True)
class LayerNorm(Op):
    """Normalises over the last axis. Weights: `scale`, `shift`."""

    eps: float

    def output_shape(self, x: Shape) -> Shape:
        return x

    def flops(self, x: Shape) -> int:
        return 7 * prod(x)


@dataclass(frozen=True)
class InstanceNorm(Op):
    """Normalises each channel over all other axes, then activates. Weights: `scale`, `shift`.

    With `eps` None it only subtracts the mean, and has no weights.
    """

    eps: float | None
    activation: Activation = "none"

    def output_shape(self, x: Shape) -> Shape:
        return x

    def flops(self, x: Shape) -> int:
        return 7 * prod(x)


@dataclass(frozen=True)
class Attention(Op):
    """Self-attention, [T, 3D] (queries, keys, values) to [T, D].

    An optional second input [T] is zero at the keys to leave out.
    """

    heads: int

    def output_shape(self, x: Shape) -> Shape:
        return x[0], x[1] // 3

    def flops(self, x: Shape) -> int:
        return 4 * x[0] * prod(self.output_shape(x))


@dataclass(frozen=True)
class TokenEmbedding(Op):
    """Token ids [T] to [T, channels]. Weights: `words`, `positions`.

    With a `padding_id`, positions count the other tokens from `padding_id + 1`, as in RoBERTa.
    """

    vocabulary: int
    channels: int
    padding_id: int | None = None

    def output_shape(self, x: Shape) -> Shape:
        return x[0], self.channels

    def flops(self, x: Shape) -> int:
        return x[0] * self.channels


@dataclass(frozen=True)
class ClassToken(Op):
    """Patches [H, W, D] to tokens [1 + HW, D]: a zero token goes first; adds `positions`."""

    def output_shape(self, x: Shape) -> Shape:
        return 1 + x[0] * x[1], x[2]


@dataclass(frozen=True)
class FirstToken(Op):
    """[T, D] to [D]."""

    def output_shape(self, x: Shape) -> Shape:
        return x[-1:]

    def flops(self, x: Shape) -> int:
        return 0


@dataclass(frozen=True)
class Lstm(Op):
    """Stacked bidirectional LSTM, [1, T, C] to [1, T, 2 * hidden], forward half first.

    Weights of layer n, with both directions' gates in the order i, f, g, o:
    `n.weight` [8 * hidden, C], `n.bias` [8 * hidden], `n.recurrent` [2, 4 * hidden, hidden].
    """

    hidden: int
    layers: int

    def output_shape(self, x: Shape) -> Shape:
        return *x[:-1], 2 * self.hidden

    def flops(self, x: Shape) -> int:
        depth = x[-1] + (self.layers - 1) * 2 * self.hidden + self.layers * self.hidden
        return 2 * prod(x[:-1]) * 8 * self.hidden * depth


@dataclass(frozen=True)
class Filterbank(Op):
    """Kaldi's log mel filterbank less each bin's mean, [samples] to [frames, bins, 1].

    Weights: `window` [frame], which also scales the samples; `mel` [bins, fft / 2 + 1].
    """

    bins: int = 80
    frame: int = 400
    hop: int = 160
    fft: int = 512
    preemphasis: float = 0.97
    floor: float = 2.0**-23

    def output_shape(self, x: Shape) -> Shape:
        return (x[0] - self.frame) // self.hop + 1, self.bins, 1

    def flops(self, x: Shape) -> int:
        return self.output_shape(x)[0] * 5 * self.fft * (self.fft.bit_length() - 1)


@dataclass(frozen=True)
class StatsPool(Op):
    """Weighted means, then standard deviations, over time: [T, F, C] to [masks, 2 * F * C].

    The second input [masks, L] holds the weights; frame t takes column floor(L t / T).
    """

    masks: int
    variance_floor: float = 1e-10

    def output_shape(self, x: Shape) -> Shape:
        return self.masks, 2 * prod(x[1:])

    def flops(self, x: Shape) -> int:
        return 6 * self.masks * prod(x)
