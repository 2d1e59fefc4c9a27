"""A problem is what a candidate solves: an operation on sized, typed tensors."""

from dataclasses import dataclass, replace
from math import prod

from tunebench.ir.ops import Op, Shape
from tunebench.ir.precision import ELEMENT_BYTES, PRECISIONS, ByteType, ElementType, Math, Precision


@dataclass(frozen=True)
class Layout:
    """A dense, row-major tensor whose first axis is the batch."""

    shape: Shape
    element: ElementType
    twin: ByteType | None = None
    """With one, the same values follow once more in this type."""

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
        return self.size * (self.element_bytes + bool(self.twin))

    @property
    def parts(self) -> list[tuple[int, "Layout"]]:
        """Itself and its twin, if it has one, each with the byte at which it starts."""
        first = Layout(self.shape, self.element)
        return [(0, first), *([(first.nbytes, first.of(self.twin))] if self.twin else [])]

    @property
    def has_codes(self) -> bool:
        return self.element_bytes == 1 or self.twin is not None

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
    def is_scaled(self) -> bool:
        """Whether it reads or writes 8 bits, and so has the weights that `scales` describes."""
        return any(each.has_codes for each in (*self.inputs, self.output))

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def flops(self) -> int:
        return self.batch * self.op.flops(self.x.shape[1:])
