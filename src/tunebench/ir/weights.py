"""Weights whose shapes are known, and whose values are read and computed only on demand."""

from collections import UserDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, compress
from math import ceil, prod
from operator import getitem
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tunebench.ir.half_rows import HalfRows, half_rows, joined
from tunebench.ir.precision import (
    BLOCK_ELEMENTS,
    ELEMENT_BYTES,
    LARGEST_HALF,
    THREADS,
    WIDE_TYPES,
    Array,
    ElementType,
)

T = TypeVar("T")
DEEPEST = 50
"""Reading recurses through each step, so a longer chain of them is computed at once."""


@dataclass(frozen=True, eq=False)
class LazyArray(NDArrayOperatorsMixin):
    """A float32 array that `np.asarray` makes anew each time, and that is never kept.

    Arithmetic, indexing and the methods below give other lazy arrays.
    """

    shape: tuple[int, ...]
    read: Callable[[], Array]
    read_rows: Callable[[Array], Array] | None = None
    """Where some rows can be had without the others. It takes a vector of their numbers."""
    recipe: tuple[Any, ...] = field(default=(), repr=False)
    """The function and the operands that `read` stands for, where they are known."""
    depth: int = 0
    """The steps from the stored weights to it."""
    stored: HalfRows | None = None
    """Where it is a file's matrix in 16 bits."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def has_blocks(self) -> bool:
        return self.read_rows is not None and self.size >= 2 * BLOCK_ELEMENTS

    def map_blocks(self, function: Callable[[slice, Array], T]) -> list[T]:
        """`function` of each block's rows and values. Without blocks, all of it is the one."""
        if not self.has_blocks:
            return [function(slice(None), np.asarray(self))]
        height, errors = self.shape[0], np.geterr()
        step = max(1, min(BLOCK_ELEMENTS * height // self.size, ceil(height / THREADS)))

        def of_block(first: int) -> T:
            values = self[np.arange(first, min(first + step, height))]._whole()
            with np.errstate(**errors):  # Each thread has its own.
                return function(slice(first, first + step), values)

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(of_block, range(0, height, step)))

    def nbytes_in(self, element: ElementType) -> int:
        """What it takes on a GPU whose weights are of this type."""
        return self.size * ELEMENT_BYTES[element]

    def reach(self) -> float:
        """As `LazyWeights.reach`."""
        if self.has_blocks and (parts := half_rows(self)):
            with ThreadPoolExecutor(THREADS) as pool:
                bounds = [bound for x in parts for bound in pool.map(x.bound, x.blocks())]
            if (bound := float(np.max(bounds))) <= LARGEST_HALF:
                return bound
        return float(np.max(self.map_blocks(lambda _, values: _magnitude(values))))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not self.has_blocks:
            return self._whole()
        values = np.empty(self.shape, np.float32)
        self.map_blocks(values.__setitem__)
        return values

    def _whole(self) -> Array:
        with np.errstate(all="ignore"):  # `Graph.check_weights` names what is not finite.
            return np.asarray(self.read(), np.float32)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc.signature or "out" in options:
            return NotImplemented
        shape = np.broadcast_shapes(*map(np.shape, operands))
        has_rows = [len(np.shape(x)) == len(shape) and np.shape(x)[:1] != (1,) for x in operands]
        whole = derived(shape, ufunc, *operands, **options)
        if not (any(has_rows) and all(map(_gives_rows, compress(operands, has_rows)))):
            return whole

        def read_rows(rows: Array) -> Array:
            parts = (x[rows] if own else x for x, own in zip(operands, has_rows, strict=True))
            return np.asarray(derived((len(rows), *shape[1:]), ufunc, *parts, **options))

        return replace(whole, read_rows=read_rows)

    def __getitem__(self, index: Any) -> "LazyArray":
        by_number = isinstance(index, np.ndarray) and index.dtype.kind in "iu" and index.size
        if not ((read_rows := self.read_rows) and by_number):
            return self._moved(getitem, index)
        shape = *index.shape, *self.shape[1:]
        chosen = np.arange(self.shape[0])[index].ravel()
        return LazyArray(
            shape,
            lambda: read_rows(chosen).reshape(shape),
            (lambda rows: read_rows(chosen[rows])) if index.ndim == 1 else None,
            (getitem, self, chosen.reshape(index.shape)),
        )

    def reshape(self, *shape: int) -> "LazyArray":
        return self if shape == self.shape else self._moved(np.reshape, shape)

    def transpose(self, *axes: int) -> "LazyArray":
        return self._moved(np.transpose, axes)

    def _moved(self, move: Callable[[Array, Any], Array], how: Any) -> "LazyArray":
        shape = move(np.broadcast_to(False, self.shape), how).shape
        moved: LazyArray = derived(shape, move, self, how)
        return moved


AnyArray = Array | LazyArray


def _gives_rows(x: Any) -> bool:
    return isinstance(x, np.ndarray) or bool(getattr(x, "read_rows", None))


def derived(
    shape: tuple[int, ...], function: Callable[..., Any], *operands: Any, **options: Any
) -> Any:
    """`function` of the operands: now, or on demand if one of them is lazy."""

    def read() -> Any:
        given = (np.asarray(x) if isinstance(x, LazyArray) else x for x in operands)
        return function(*given, **options)

    if not (depths := [x.depth for x in operands if isinstance(x, LazyArray)]):
        return read()
    recipe = function, *operands, *options.items()
    lazy = LazyArray(shape, read, recipe=recipe, depth=1 + max(depths))
    return lazy if lazy.depth < DEEPEST else as_lazy(np.asarray(lazy))


def as_lazy(array: Array) -> LazyArray:
    """So that what is folded into it costs nothing until it is read."""
    return LazyArray(array.shape, lambda: array, recipe=(np.asarray, array))


def are_equal(a: AnyArray, b: AnyArray) -> bool:
    """Neither is read where both are made from the same memory in the same way."""
    return _is_same_recipe(a, b) or np.array_equal(a, b)


def _is_same_recipe(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, LazyArray):
        return bool(a.recipe) and _is_same_recipe(a.recipe, b.recipe)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same_recipe, a, b))
    if isinstance(a, np.ndarray):
        is_same_memory = a.__array_interface__ == b.__array_interface__
        return is_same_memory or (a.dtype == b.dtype and np.array_equal(a, b))
    return bool(a == b)


def stacked(parts: Sequence[AnyArray]) -> Any:
    """The rows of each, one after another."""
    shape = sum(each.shape[0] for each in parts), *parts[0].shape[1:]
    whole = derived(shape, joined, *parts)
    if not (isinstance(whole, LazyArray) and all(map(_gives_rows, parts))):
        return whole
    starts = list(accumulate((each.shape[0] for each in parts), initial=0))

    def read_rows(rows: Array) -> Array:
        values = np.empty((len(rows), *shape[1:]), np.float32)
        for part, start in zip(parts, starts, strict=False):
            if (own := (rows >= start) & (rows < start + part.shape[0])).all():
                return np.asarray(part[rows - start], np.float32)
            if own.any():
                values[own] = np.asarray(part[rows[own] - start])
        return values

    return replace(whole, read_rows=read_rows)


def _magnitude(values: Array) -> float:
    return float(np.max([values.max(initial=0), -1.0 * values.min(initial=0)]))


def element_of(name: str) -> str:
    """A weight is float32, unless its name ends in a wider type, as `w0_int64` does."""
    return ending if (ending := name.rpartition("_")[2]) in WIDE_TYPES else "float32"


class LazyWeights(UserDict[str, Any]):
    """A boundary's weights. Indexing gives an array, and `data` has them unread."""

    stamp: str | None = None
    """Stands for their values in the cache's keys, where reading them would take long."""

    def __setitem__(self, name: str, values: AnyArray) -> None:
        with np.errstate(over="ignore"):
            lazy = isinstance(values, LazyArray)
            self.data[name] = values if lazy else np.ascontiguousarray(values, element_of(name))

    def __getitem__(self, name: str) -> Array:
        return np.ascontiguousarray(self.data[name])

    @property
    def size(self) -> int:
        """The elements of them all."""
        return sum(each.size for each in self.data.values())

    def nbytes_in(self, element: ElementType) -> int:
        """What they take on a GPU whose weights are of this type."""
        return sum(
            x.nbytes_in(element) if isinstance(x, LazyArray) else x.size * ELEMENT_BYTES[element]
            for x in self.data.values()
        )

    @cached_property
    def reach(self) -> float:
        """The greatest magnitude, or NaN if there is one. Finding it reads each weight once.

        Within fp16's range, it may be only a bound.
        """
        ends = [
            x.reach() if isinstance(x, LazyArray) else _magnitude(x) for x in self.data.values()
        ]
        return float(np.max(ends, initial=0))
