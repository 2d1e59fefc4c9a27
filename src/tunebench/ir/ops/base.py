"""What every operation has: attributes, an output shape, a cost and a formula."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from math import prod
from typing import Any, ClassVar

from tunebench.ir.precision import Array

Shape = tuple[int, ...]
Pair = tuple[int, int]
Weights = Mapping[str, Array]
Bands = tuple[tuple[str, int], ...]
"""The rows of a quantised matrix in turn, as GGML's name for a type and how many have it."""


@dataclass(frozen=True)
class Op(ABC):
    """It holds no weights, so equal operations on equal shapes are the same work.

    Shapes are those of one item, with channels last. No operation mixes the items of a batch.
    """

    flops_per_element: ClassVar[int] = 1
    """Of the first input."""
    has_float32_weights: ClassVar[bool] = False
    """Whether its weights stay float32 in every math, and may be the infinities of a mask."""

    def output_shape(self, x: Shape, /) -> Shape:
        """The output's shape, given the first input's. By default they are the same."""
        return x

    @abstractmethod
    def formula(self, weights: Weights, x: Array, /, *more: Array) -> Any:
        """Its meaning for a batch, in the arguments' precision. In float64 it is the reference."""

    def flops(self, x: Shape, /) -> int:
        """Floating-point operations an item. Outside matrix products this is a rough count."""
        return self.flops_per_element * prod(x)

    @property
    def options(self) -> set[str]:
        """The keyword-only attributes that are set. A kernel must decline those that it lacks."""
        return {f.name for f in fields(self) if f.kw_only and getattr(self, f.name) != f.default}
