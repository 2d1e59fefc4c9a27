"""Weights in GGML's blocks of 4 to 8 bits. A GPU holds the blocks, and all else reads float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from tunebench.ir.ggml_blocks import BLOCK_TYPES
from tunebench.ir.ops import Bands
from tunebench.ir.precision import LARGEST_HALF, Array, ElementType
from tunebench.ir.weights import AnyArray, LazyArray, stacked

LARGEST_MULTIPLE = 4096
"""No weight exceeds its block's greater factor by more."""


@dataclass(frozen=True, eq=False)
class StoredRows:
    """Some rows of a stored matrix, in any order."""

    kind: str
    width: int
    numbers: Array
    read: Callable[[int, int], Array]
    """Some bytes of the matrix, given their offset and their count."""

    def __getitem__(self, index: slice | Array) -> "StoredRows":
        return replace(self, numbers=self.numbers[index])

    def blocks(self) -> Array:
        """[rows, blocks of a row, bytes of a block]"""
        block, numbers = BLOCK_TYPES[self.kind], self.numbers
        row_bytes = self.width // block.size * block.nbytes

        def rows(first: int, count: int) -> Array:
            return self.read(first * row_bytes, count * row_bytes).reshape(count, -1, block.nbytes)

        first, span = int(numbers.min()), int(np.ptp(numbers)) + 1
        if span > 2 * len(numbers):  # A few tokens of a table.
            return np.concatenate([rows(int(row), 1) for row in numbers])
        in_order = (np.diff(numbers) == 1).all()
        return rows(first, span)[slice(None) if in_order else numbers - first]

    def values(self) -> Array:
        kind = BLOCK_TYPES[self.kind]
        return kind.values(self.blocks().reshape(-1, kind.nbytes)).reshape(-1, self.width)

    def lazy(self) -> LazyArray:
        shape = len(self.numbers), self.width
        return LazyArray(shape, self.values, lambda rows: self[rows].values())


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantisedArray(LazyArray):
    """It stays quantised where whole rows are moved or joined, or columns are scaled.

    Any other change gives a plain lazy array of the same values.
    """

    parts: tuple[StoredRows, ...]
    scale: AnyArray | None
    """A factor for each column, such as that of the norm before a product."""

    @classmethod
    def of(cls, parts: Sequence[StoredRows], scale: AnyArray | None = None) -> "QuantisedArray":
        plain = stacked([each.lazy() for each in parts]) if parts[1:] else parts[0].lazy()
        plain = plain if scale is None else plain * scale
        return cls(plain.shape, plain.read, plain.read_rows, parts=tuple(parts), scale=scale)

    @classmethod
    def joined(cls, arrays: Sequence[Any]) -> "QuantisedArray | None":
        """The rows of each, one after another, if all are quantised and share their scale."""
        first = arrays[0]
        if not all(isinstance(x, cls) and x.scale is first.scale for x in arrays):
            return None
        return cls.of([part for x in arrays for part in x.parts], first.scale)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        factor, width = operands[-1], self.shape[-1]
        scales = ufunc is np.multiply and method == "__call__" and operands[0] is self
        if options or not scales or np.shape(factor) not in ((), (width,)):
            return super().__array_ufunc__(ufunc, method, *operands, **options)
        factor = factor if np.shape(factor) else np.full(width, factor, np.float32)
        return self.of(self.parts, factor if self.scale is None else self.scale * factor)

    def __getitem__(self, index: Any) -> LazyArray:
        chooses_rows = isinstance(index, slice) or getattr(index, "ndim", 0) == 1
        if self.parts[1:] or not chooses_rows:
            return super().__getitem__(index)
        return self.of([self.parts[0][index]], self.scale)

    @property
    def _by_band(self) -> list[list[StoredRows]]:
        return [list(parts) for _, parts in groupby(self.parts, lambda part: part.kind)]

    @property
    def bands(self) -> Bands:
        return tuple((band[0].kind, sum(len(x.numbers) for x in band)) for band in self._by_band)

    def blocks(self, band: int) -> Array:
        first, *others = (part.blocks() for part in self._by_band[band])
        return np.concatenate([first, *others]) if others else first

    def nbytes_in(self, element: ElementType) -> int:
        types = ((BLOCK_TYPES[kind], rows) for kind, rows in self.bands)
        return sum(rows * self.shape[-1] // each.size * each.nbytes for each, rows in types)

    def reach(self) -> float:
        """The blocks' factors nearly always show that it fits every type, with no unpacking."""
        factors = (x.blocks()[..., BLOCK_TYPES[x.kind].scales].view("<u2") for x in self.parts)
        # Magnitudes are in the order of their bits, with NaN last.
        greatest = max((bits & 0x7FFF).max() for bits in factors).view(np.float16)
        scale = 1 if self.scale is None else np.abs(np.asarray(self.scale)).max()
        bound = LARGEST_MULTIPLE * float(greatest) * float(scale)
        return bound if bound <= LARGEST_HALF else super().reach()
