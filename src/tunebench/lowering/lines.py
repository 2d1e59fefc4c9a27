"""Follows the rows or columns of a matrix back through views, to where they lie in memory."""

from dataclasses import dataclass, replace

import numpy as np

from tunebench.ir.ops import Access, Shape, with_fewest_axes
from tunebench.ir.precision import Array
from tunebench.ir.values import Constant, Value, View, constant, dense, unreshaped


@dataclass(frozen=True, eq=False)
class Lines:
    """Runs of `length` elements of a value, `step` apart. Places count through it in order."""

    value: Value
    starts: Array
    step: int
    length: int

    @classmethod
    def rows(cls, value: Value, width: int) -> "Lines":
        return cls(value, np.arange(0, value.size, width), 1, width)

    @classmethod
    def columns(cls, value: Value, height: int, width: int) -> "Lines":
        """Of each matrix in turn."""
        starts = np.arange(0, value.size, height * width)[:, None] + np.arange(width)
        return cls(value, starts.ravel(), width, height)

    @property
    def is_contiguous(self) -> bool:
        return self.step == 1 or self.length == 1

    def of(self, value: Value) -> "Lines":
        """The same places of another value."""
        return replace(self, value=value)

    def row_numbers(self, width: int) -> Array | None:
        """Which rows they are, if they are whole ones."""
        whole = self.is_contiguous and self.length == width and not (self.starts % width).any()
        return self.starts // width if whole else None

    def column_numbers(self, height: int, width: int) -> Array | None:
        """As `row_numbers`, counted through each matrix in turn."""
        matrix, column = np.divmod(self.starts, height * width)
        whole = (self.step, self.length) == (width, height) and (column < width).all()
        return matrix * width + column if whole else None

    def in_source(self) -> "Lines | None":
        """In what the value is a view of, if they are lines there too."""
        view = self.value
        if not (isinstance(view, View) and view.is_strided):
            return None
        source = view.inputs[0]
        return self.of(source) if unreshaped(view) is not view else self._at(source, view.access)

    def in_memory(self) -> "Lines":
        """Back through all the views that keep them lines, and through a constant's repeats."""
        if isinstance(self.value, Constant):
            compact = constant(self.value.compact)
            return self._at(compact, dense(compact.shape)) or self
        return inner.in_memory() if (inner := self.in_source()) else self

    def _at(self, source: Value, access: Access) -> "Lines | None":
        """A line stays straight if no step along it carries from one axis into another."""
        shape, (access,) = with_fewest_axes(self.value.shape, [access])
        step = self.step * (self.length > 1)
        if step < 0:
            return None
        first, moves = np.array(np.unravel_index(self.starts, shape)), np.unravel_index(step, shape)
        if (first.max(1) + np.multiply(moves, self.length - 1) >= shape).any():
            return None
        starts = access.offset + np.array(access.strides) @ first
        return Lines(source, starts, int(np.dot(access.strides, moves)), self.length)


def as_strides(places: Array) -> tuple[Shape, list[Access]] | None:
    """The fewest axes along which every row of `places` is evenly spaced, and each row's access."""
    offsets, axes, strides = places[:, 0], list[int](), list[Array]()
    while (count := places.shape[1]) > 1:
        steps = np.diff(places)
        breaks = np.flatnonzero((steps != steps[:, :1]).any(0)) + 1
        run = int(breaks[0]) if breaks.size else count
        if count % run or (breaks % run).any():
            return None
        axes, strides, places = [run, *axes], [steps[:, 0], *strides], places[:, ::run]
    accesses = [Access(tuple(int(s[n]) for s in strides), int(x)) for n, x in enumerate(offsets)]
    return tuple(axes), accesses
