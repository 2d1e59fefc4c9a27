"""The operations of a Llama-style decoder.

They serve both a prompt, whose tokens pass at once, and a step of one token. In a step, the
operations that depend on where it stands take its position [1] as their last input.
"""

from dataclasses import dataclass
from math import prod

from tunebench.ir.ops import Op, Shape


@dataclass(frozen=True)
class WordEmbedding(Op):
    """Token ids [T] to [T, channels], or in a step the token at its position to [1, channels].

    Weights: `words`.
    """

    vocabulary: int
    channels: int
    step: bool = False

    def output_shape(self, x: Shape) -> Shape:
        return 1 if self.step else x[0], self.channels

    def flops(self, x: Shape) -> int:
        return 0


@dataclass(frozen=True)
class Projection(Op):
    """RMS norm if there is an `eps`, matrix product, then a gate or a residual (a second input).

    Weights: `weight` [N, K], with the norm's scale folded in, and `bias` [N] if `biased`.
    If `gated`, N is twice `channels`, and the result is SiLU of the first half times the second.
    """

    channels: int
    eps: float | None = None
    gated: bool = False
    biased: bool = False

    @property
    def columns(self) -> int:
        return self.channels * (1 + self.gated)

    def output_shape(self, x: Shape) -> Shape:
        return *x[:-1], self.channels

    def flops(self, x: Shape) -> int:
        return 2 * prod(x) * self.columns


@dataclass(frozen=True)
class CausalAttention(Op):
    """Rotary embedding and grouped-query attention, [T, (heads + 2 groups) D] to [T, heads D].

    The second input is the cache [2, groups, capacity, D]. The rotated keys and the values are
    written to it, from its start or at a step's position, and each query sees it up to its own.
    Weights: `frequencies` [D / 2], the radians a token by which elements 2i and 2i + 1 turn.
    """

    heads: int
    groups: int
    length: int
    """Of the whole sequence, which gives the mean work of a step."""

    def head_size(self, width: int) -> int:
        return width // (self.heads + 2 * self.groups)

    def output_shape(self, x: Shape) -> Shape:
        return x[0], self.heads * self.head_size(x[1])

    def flops(self, x: Shape) -> int:
        return 2 * (self.length + 1) * prod(self.output_shape(x))


@dataclass(frozen=True)
class LastToken(Op):
    """[T, D] to [1, D]."""

    def output_shape(self, x: Shape) -> Shape:
        return 1, x[1]

    def flops(self, x: Shape) -> int:
        return 0
