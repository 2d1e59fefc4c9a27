"""Interpolation at places that the model computes, and grids of such places."""

from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import add, mul
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.arithmetic import equal, less, where
from tunebench.ir.indexing import gathered_along
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Declined,
    Value,
    apply,
    broadcast,
    known,
    reshaped,
    sliced,
    transposed,
)

TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
"""The elements that are read along each axis, counted from the one at or before the place."""
PADDINGS = "zeros", "border", "reflection"
CUBIC = -0.75


def _clamped(place: Value, length: int) -> Value:
    return apply("minimum", apply("maximum", place, 0), length - 1)


def _reflected(place: Value, length: int, align_corners: int) -> Value:
    """The mirror stands on the outermost element if `align_corners`, and else just past it."""
    period = max(1, 2 * (length - align_corners))
    place = place - apply("floor", (place + 0.5) / period) * period
    return where(less(place, length), place, place * -1 + (period - 1 + align_corners))


def _share(distance: Value, mode: str) -> Value:
    d = apply("abs", distance)
    if mode == "linear":
        return d * -1 + 1
    near, far = (d * (CUBIC + 2) - (CUBIC + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * CUBIC
    return where(less(d, 1), near, far)


def _grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    """A kernel each finds the first elements, all elements, their shares, and the sums.

    Places are worked out anew wherever they are needed, since fp16 could not store them.
    """
    mode, (count, channels, *lengths) = mode.removeprefix("bi"), x.shape
    if mode not in TAPS or padding_mode not in PADDINGS:
        raise Declined(f"with mode={mode} and padding_mode={padding_mode}")
    taps = np.array(list(product(TAPS[mode], repeat=len(lengths)))).T  # [axes, taps]
    points = sliced(reshaped(grid, (count, -1, len(lengths))), {2: slice(None, None, -1)})

    def unscaled(at: Value, length: int | Array) -> Value:
        return (at + 1) / 2 * (length - 1) if align_corners else ((at + 1) * length - 1) / 2

    def for_each_tap(by_axis: Value, axis: int) -> Value:
        column = sliced(by_axis, {2: slice(axis, axis + 1)})
        return broadcast(column, (*points.shape[:2], taps.shape[1]))

    first = apply("rint" if mode == "nearest" else "floor", unscaled(points, np.array(lengths)))
    numbers, shares = [], []
    for axis, length in enumerate(lengths):
        read, weighed = (for_each_tap(first, axis) + taps[axis] for _ in range(2))
        if padding_mode == "reflection":
            read = _reflected(read, length, align_corners)
        numbers.append(_clamped(read, length) * int(np.prod(lengths[axis + 1 :])))
        if mode != "nearest":
            shares.append(_share(unscaled(for_each_tap(points, axis), length) - weighed, mode))
        if padding_mode == "zeros":
            shares.append(equal(weighed, _clamped(weighed, length)))

    table = transposed(reshaped(x, (count, channels, -1)), (0, 2, 1))
    number, share, terms = reduce(add, numbers), reduce(mul, shares) if shares else None, []
    for tap in ({2: slice(n, n + 1)} for n in range(taps.shape[1])):
        rows = broadcast(sliced(number, tap), (*points.shape[:2], channels))
        found = gathered_along(table, rows, 1)
        terms.append(found * sliced(share, tap) if share else found)
    y = reshaped(reduce(add, terms), (*grid.shape[:-1], channels))
    return transposed(y, (0, y.rank - 1, *range(1, y.rank - 1)))


def _affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    count, _, *lengths = known(size, "a size").tolist()

    def column(place: int) -> Value:
        return reshaped(
            sliced(theta, {2: slice(place, place + 1)}), (count, *[1] * len(lengths), -1)
        )

    grid = column(len(lengths))
    for place, n in enumerate(lengths[::-1]):  # The last axis is the first coordinate.
        at = np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1
        grid = column(place) * at.reshape(n, *[1] * (place + 1)) + grid
    return grid


OPERATORS: dict[str, Callable[..., Any]] = {"GridSample": _grid_sample, "AffineGrid": _affine_grid}
