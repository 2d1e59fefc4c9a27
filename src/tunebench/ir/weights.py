"""Weights whose shapes are known, and whose values are read and computed only on demand."""

from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tunebench.ir.precision import WIDE_TYPES, Array


@dataclass(frozen=True, eq=False)
class LazyArray(NDArrayOperatorsMixin):
    """A float32 array that `np.asarray` makes anew each time, and that is never kept.

    Arithmetic, indexing and the methods below give other lazy arrays.
    """

    shape: tuple[int, ...]
    read: Callable[[], Array]
    read_rows: Callable[[Array], Array] | None = None
    """Where some rows can be had without the others."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with np.errstate(all="ignore"):  # `Graph.check_weights` names what is not finite.
            return np.asarray(self.read(), np.float32)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc.signature or "out" in options:
            return NotImplemented
        shape = np.broadcast_shapes(*map(np.shape, operands))
        return derived(shape, partial(ufunc, **options), *operands)

    def __getitem__(self, index: Any) -> "LazyArray":
        if self.read_rows and isinstance(index, np.ndarray):
            return LazyArray((*index.shape, *self.shape[1:]), partial(self.read_rows, index))
        return self._moved(lambda x: x[index])

    def reshape(self, *shape: int) -> "LazyArray":
        return self._moved(lambda x: x.reshape(shape))

    def transpose(self, *axes: int) -> "LazyArray":
        return self._moved(lambda x: x.transpose(axes))

    def _moved(self, move: Callable[[Array], Array]) -> "LazyArray":
        shape = move(np.broadcast_to(False, self.shape)).shape
        return LazyArray(shape, lambda: move(np.asarray(self)))


AnyArray = Array | LazyArray


def derived(shape: tuple[int, ...], function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of the operands: now, or on demand if one of them is lazy."""
    if not any(isinstance(x, LazyArray) for x in operands):
        return function(*operands)
    return LazyArray(
        shape,
        lambda: function(*(np.asarray(x) if isinstance(x, LazyArray) else x for x in operands)),
    )


def stacked(parts: Sequence[AnyArray]) -> Any:
    """The rows of each, one after another."""
    shape = sum(each.shape[0] for each in parts), *parts[0].shape[1:]
    return derived(shape, lambda *arrays: np.concatenate(arrays), *parts)


def element_of(name: str) -> str:
    """A weight is float32, unless its name ends in a wider type, as `w0_int64` does."""
    return ending if (ending := name.rpartition("_")[2]) in WIDE_TYPES else "float32"


class LazyWeights(UserDict[str, Any]):
    """A boundary's weights. Indexing gives an array, and `data` has them unread."""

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

    @cached_property
    def largest(self) -> float:
        """The greatest magnitude, or NaN if there is one. Finding it reads each weight once."""
        ends = [
            (x.max(initial=0), -1.0 * x.min(initial=0)) for x in map(np.asarray, self.data.values())
        ]
        return float(np.max(ends, initial=0))
