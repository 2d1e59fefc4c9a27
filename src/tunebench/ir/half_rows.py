"""A matrix as its file has it in 16 bits, which can be checked and uploaded without widening."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import getitem
from typing import Any

import numpy as np

from tunebench.ir.precision import BLOCK_ELEMENTS, Array, ElementType


@dataclass(frozen=True, eq=False)
class HalfRows:
    """Some rows of a stored matrix, in any order."""

    element: ElementType
    width: int
    numbers: Array
    read: Callable[[Array], Array]
    """The bits of the rows with these numbers, in a new array."""
    scale: Any = None
    """A factor for each column or for all, such as that of the norm before a product."""

    @cached_property
    def factors(self) -> Array:
        return np.full(self.width, 1 if self.scale is None else np.asarray(self.scale), np.float32)

    def blocks(self) -> list[Array]:
        """The numbers, in runs that are worth one read."""
        step = max(1, BLOCK_ELEMENTS // self.width)
        return np.split(self.numbers, range(step, len(self.numbers), step))

    def bound(self, numbers: Array) -> float:
        """What no scaled value in these rows exceeds in magnitude, or NaN if there is one."""
        magnitudes = self.read(numbers)
        magnitudes &= 0x7FFF
        bits = magnitudes.max()  # They are in the order of their bits.
        is_fp16 = self.element == "float16"
        greatest = bits.view(np.float16) if is_fp16 else (np.uint32(bits) << 16).view(np.float32)
        return float(greatest) * float(np.abs(self.factors).max())


def joined(*arrays: Array) -> Array:
    return np.concatenate(arrays)


def half_rows(weight: Any) -> list[HalfRows]:
    """The parts of a lazy array that only moves, joins and scales such rows, or else none."""
    if stored := getattr(weight, "stored", None):
        return [stored]
    function, *operands = getattr(weight, "recipe", ()) or [None]
    if function is joined:
        each = list(map(half_rows, operands))
        return [part for parts in each for part in parts] if all(each) else []
    if function not in (getitem, np.multiply) or len(operands) != 2:
        return []
    parts, other = half_rows(operands[0]), operands[1]
    if function is getitem:
        by_rows = len(parts) == 1 and (isinstance(other, slice) or getattr(other, "ndim", 0) == 1)
        return [replace(parts[0], numbers=parts[0].numbers[other])] if by_rows else []
    scales = all(x.scale is None and np.shape(other) in ((), (x.width,)) for x in parts)
    return [replace(part, scale=other) for part in parts] if scales else []
