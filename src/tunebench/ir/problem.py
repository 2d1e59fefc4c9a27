"""A problem is what a candidate solves: an operation on sized, typed tensors."""

from dataclasses import dataclass, replace
from math import prod

from tunebench.ir.ops import Op, Shape
from tunebench.ir.precision import ELEMENT_BYTES, PRECISIONS, ElementType, Math, Precision


@dataclass(frozen=True)
class Layout:
    """A dense, row-major tensor whose first axis is the batch."""

    shape: Shape
    element: ElementType

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def item_size(self) -> int:
        return prod(self.shape[1:])

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.element]

    @property
    def nbytes(self) -> int:
        return self.size * self.element_bytes

    def of(self, element: ElementType) -> "Layout":
        return replace(self, element=element)


@dataclass(frozen=True)
class Problem:
    op: Op
    inputs: tuple[Layout, ...]
    output: Layout
    math: Math

    @classmethod
    def derive(cls, op: Op, inputs: tuple[Layout, ...], out: ElementType, math: Math) -> "Problem":
        batch, *item = inputs[0].shape
        return cls(op, inputs, Layout((batch, *op.output_shape(tuple(item))), out), math)

    @property
    def precision(self) -> Precision:
        return PRECISIONS[self.math]

    @property
    def x(self) -> Layout:
        return self.inputs[0]

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def flops(self) -> int:
        return self.batch * self.op.flops(self.x.shape[1:])
