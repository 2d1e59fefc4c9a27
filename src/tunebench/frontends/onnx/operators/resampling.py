"""Pooling and resizing, one axis at a time, by tables of the rows that each output draws on."""

from collections.abc import Callable
from math import floor
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.windows import Integers, Slide, slides
from tunebench.ir import ops
from tunebench.ir.axes import Along
from tunebench.ir.ops import Combiner, Resample
from tunebench.ir.precision import EXACT_INTEGERS, Array
from tunebench.ir.values import (
    Constant,
    Declined,
    Value,
    computed,
    constant,
    known,
    memory_order,
    transposed,
)
from tunebench.limits import COMPUTED_ELEMENTS

TIE = 1e-6
"""ONNX Runtime takes what is this near to a half for a tie."""
ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resampled(x: Value, axis: int, places: Array, shares: Array, by: Combiner = "add") -> Value:
    length, taps = places.shape
    own = (places == np.arange(length)[:, None]) & (shares == 1)
    if length == x.shape[axis] and (own | (shares == 0)).all() and own.any(1).all():
        return x
    if x.shape[axis] > EXACT_INTEGERS:  # The table of places is kept in float32.
        raise Declined(f"along {x.shape[axis]:,} elements")
    tables = {"places": places.clip(0, x.shape[axis] - 1), "shares": shares}
    return Along.axes(x, [axis]).through(Resample(length, taps, by), length, **tables)


def picked(x: Value, axis: int, places: Array) -> Value:
    if isinstance(x, Constant):
        return constant(x.array.take(places.astype(np.int64), axis, mode="clip"))
    return _resampled(x, axis, places[:, None], np.ones((len(places), 1)))


def _under(slide: Slide, ceil_mode: int) -> tuple[Array, Array]:
    """The places under each position of a window, and whether each is in the input."""
    steps = slide.steps(bool(ceil_mode))
    COMPUTED_ELEMENTS.check(max(steps, 1) * slide.window, "The table of a pooling's windows")
    starts = np.arange(steps) * slide.stride - slide.before
    places = starts[:, None] + np.arange(slide.window) * slide.dilation
    inside = (places >= 0) & (places < slide.length)
    if not inside.any(1).all():
        raise Declined("with a window that holds only padding")
    return places, inside


def _max_pool(x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Value:
    axes = slides(x, **window)
    even = all(a.dilation == 1 and a.before == a.after <= a.window // 2 for a in axes)
    if len(axes) == 2 and even and all(a.steps() == a.steps(bool(ceil_mode)) for a in axes):
        (a, b), image = axes, transposed(x, (0, 2, 3, 1))
        op = ops.MaxPool((a.window, b.window), (a.stride, b.stride), (a.before, b.before))
        return transposed(computed(op, image, image.shape), (0, 3, 1, 2))
    for axis, slide in enumerate(axes, 2):
        places, inside = _under(slide, ceil_mode)
        real = np.take_along_axis(places, inside.argmax(1)[:, None], 1)
        x = _resampled(x, axis, np.where(inside, places, real), np.ones(places.shape), "maximum")
    return x


def _average_pool(
    x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    for axis, slide in enumerate(slides(x, **window), 2):
        places, inside = _under(slide, ceil_mode)
        counted = places < slide.length + slide.after if count_include_pad else inside
        if count_include_pad and slide.dilation > 1 and not counted.all():
            # ONNX's own cases count the overhang of such a window, and ONNX Runtime does not.
            raise Declined("with dilations, ceil_mode and count_include_pad together")
        x = _resampled(x, axis, places, inside / counted.sum(1, keepdims=True))
    return x


def _origins(mode: str, length: int, resized: int, scale: float) -> Any:
    """Where each output lies in the input.

    In float32, as in ONNX Runtime and PyTorch. There 1 / (1/3) is 3, and in float64 just under it.
    """
    steps, scale = np.arange(resized, dtype=np.float32), float(np.float32(scale))
    centred = (steps + 0.5) / scale - 0.5
    match mode:
        case "asymmetric":
            return steps / scale
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred * (resized > 1)
        case "half_pixel_symmetric":
            offset = length / 2 * (1 - resized / (np.float32(scale) * length))
            return (offset + (np.arange(resized) + 0.5) / scale - 0.5).astype(np.float32)
        case "align_corners":
            return steps * (length - 1) / max(1, resized - 1)
    raise Declined(f"with coordinate_transformation_mode={mode}")


def _cubic(d: Array, a: float) -> Array:
    """Keys' kernel at a distance."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a)


def _resize(
    x: Value,
    region: Value | None = None,
    factors: Value | None = None,
    sizes: Value | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Integers = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if opset < 11:
        factors, coordinate_transformation_mode, nearest_mode = region, "asymmetric", "floor"
    if mode not in ("nearest", "linear", "cubic"):
        raise Declined(f"with mode={mode}")
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise Declined("with antialias" if antialias else "with keep_aspect_ratio_policy")
    axes = [axis % x.rank for axis in axes or range(x.rank)]
    if sizes and sizes.size:
        lengths = dict(zip(axes, known(sizes, "sizes").tolist(), strict=True))
        scales = {axis: lengths[axis] / x.shape[axis] for axis in axes}
    elif factors:
        scales = dict(zip(axes, known(factors, "scales").tolist(), strict=True))
        lengths = {axis: floor(np.float32(x.shape[axis] * scales[axis])) for axis in axes}
    else:
        raise ValueError("it has neither scales nor sizes")
    if all(lengths[axis] == x.shape[axis] for axis in axes):
        return x  # Whatever the scales, in ONNX Runtime and PyTorch.

    for axis in (axis for axis in memory_order(x)[::-1] if axis in axes):
        length = x.shape[axis]
        COMPUTED_ELEMENTS.check(lengths[axis], "The table of a resizing's places")
        at = _origins(coordinate_transformation_mode, length, lengths[axis], scales[axis])
        at = at.astype(np.float64)
        if mode == "nearest":
            shrinks_the_old_way = opset < 11 and scales[axis] < 1
            x = picked(x, axis, ROUNDINGS["ceil" if shrinks_the_old_way else nearest_mode](at))
            continue
        places = np.floor(at)[:, None] + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
        distance = np.abs(places - at[:, None])
        shares = 1 - distance if mode == "linear" else _cubic(distance, cubic_coeff_a)
        if exclude_outside:
            shares *= (places >= 0) & (places < length)
            shares /= shares.sum(1, keepdims=True)
        x = _resampled(x, axis, places, shares)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Resize": _resize,
    "Upsample": lambda x, scales, *, mode="nearest": _resize(x, scales, opset=9, mode=mode),
}
