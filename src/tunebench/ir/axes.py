"""Lets an operation on [length, inner] work along any axes of a value."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

from tunebench.ir.ops import Op, Shape
from tunebench.ir.precision import Array
from tunebench.ir.values import Declined, Value, computed, memory_order, transposed, untransposed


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
        shape, start, end = self.value.shape, self.start, self.end
        return prod(shape[:start]), prod(shape[start:end]), prod(shape[end:])

    def through(self, op: Op, length: int | None = None, **weights: Array) -> Value:
        """With a `length`, each of the axes comes out that long."""
        shape = list(self.value.shape)
        if length is not None:
            shape[self.start : self.end] = [length] * (self.end - self.start)
        if not self.value.size:
            raise Declined("of an empty tensor")
        y = computed(op, self.value, self.form, tuple(shape), **weights)
        return untransposed(y, self.order)
