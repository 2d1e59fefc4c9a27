"""A model's several outputs, and how they lie in its graph's one, which is all float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array

PIECES = 4
Convert = Callable[[Any, str], Any]


@dataclass(frozen=True)
class Result:
    """An output of an imported model: `rows` rows of `shape` an item.

    In a graph's output it lies as float32, whatever type callers get.
    """

    name: str
    shape: Shape
    rows: int = 1
    element: str = "float32"
    """The NumPy type that callers get."""
    in_pieces: bool = False
    """Whether float32 cannot hold it, so that each element lies as the `PIECES` int16 that its 64
    bits make."""

    @property
    def size(self) -> int:
        """Of its part of the output."""
        return self.rows * prod(self.shape) * (PIECES if self.in_pieces else 1)

    @property
    def wide(self) -> str:
        """The type whose bits the pieces are."""
        return "float64" if self.element == "float64" else "int64"


def parts_of(results: Sequence[Result], output: Any) -> list[Any]:
    """Each result's columns of `output`, which is [items, size]."""
    ends = accumulate(each.size for each in results)
    return [output[:, end - each.size : end] for each, end in zip(results, ends, strict=True)]


def decoded(
    results: Sequence[Result],
    output: Any,
    convert: Convert = np.ascontiguousarray,
    reinterpret: Convert = np.ndarray.view,
) -> list[Any]:
    """Each result as callers get it. The two functions are those of the array's library."""

    def one(result: Result, part: Any) -> Any:
        if result.in_pieces:  # Flat, since PyTorch keeps the odd stride of a single row.
            part = reinterpret(convert(part, "int16").reshape(-1), result.wide)
        return convert(part, result.element).reshape(len(output) * result.rows, *result.shape)

    return list(map(one, results, parts_of(results, output)))


def encoded(results: Sequence[Result], arrays: Sequence[Array], items: int) -> Array:
    """The output [items, size] that holds these. A graph with no `results` has one, of floats."""
    split = {place: each.wide for place, each in enumerate(results) if each.in_pieces}
    parts = (
        np.ascontiguousarray(y, split[place]).view(np.int16) if place in split else y
        for place, y in enumerate(arrays)
    )
    return np.ascontiguousarray(np.hstack([y.reshape(items, -1) for y in parts]), np.float32)


def numbers_in(result: Result, part: Array) -> Array:
    """A result's part as [items, elements]. Unless it is in pieces, it keeps any NaN."""
    if not result.in_pieces:
        return part.astype(np.float64)
    with np.errstate(invalid="ignore"):
        numbers: Array = part.astype(np.int16, order="C").view(result.wide)
    return numbers.astype(result.element)


def by_element(result: Result, part: Array) -> Array:
    """The largest of a figure that each piece has."""
    return part.reshape(len(part), -1, PIECES).max(-1) if result.in_pieces else part
