"""Resizing, one axis at a time, by tables of the rows that each output draws on."""

from collections.abc import Callable, Sequence
from math import ceil, floor
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebench.frontends.onnx.operators.windows import Integers
from tunebench.ir.axes import Along
from tunebench.ir.ops import Combiner, Resample
from tunebench.ir.precision import EXACT_INTEGERS, Array
from tunebench.ir.values import (
    Constant,
    Declined,
    Value,
    apply,
    constant,
    known,
    memory_order,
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
ASPECT_POLICIES = {"not_larger": min, "not_smaller": max}


def as_bytes(y: Value, element: int) -> Value:
    """Elements chosen among a tensor's. If those are of 8 bits, every math mode has kept them."""
    is_small = element in (TensorProto.UINT8, TensorProto.INT8, TensorProto.BOOL)
    return apply("rint", y) if is_small and not y.integral else y


def resampled(x: Value, axis: int, places: Array, shares: Array, by: Combiner = "add") -> Value:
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
    return resampled(x, axis, places[:, None], np.ones((len(places), 1)))


def _origins(mode: str, length: int, resized: int, scale: float, span: Array) -> Any:
    """Where each output lies in the input. A crop keeps `span`, of the range from 0 to 1.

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
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "tf_crop_and_resize":
            start, end = span.astype(np.float32)
            if resized == 1:
                return (steps + 0.5) * (start + end) * (length - 1)
            return start * (length - 1) + steps * (end - start) * (length - 1) / (resized - 1)
        case "half_pixel_symmetric":
            offset = length / 2 * (1 - resized / (np.float32(scale) * length))
            return (offset + (np.arange(resized) + 0.5) / scale - 0.5).astype(np.float32)
        case "align_corners":
            return steps * (length - 1) / max(1, resized - 1)
    raise Declined(f"with coordinate_transformation_mode={mode}")


def _cubic(d: Array, a: float) -> Array:
    """Keys' kernel at a distance."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a)


def _taps(at: Array, mode: str, a: float, stretch: float) -> tuple[Array, Array]:
    """The places that each output draws on, and their shares. Antialiasing stretches the kernel."""
    radius = 1 if mode == "linear" else 2
    reach = ceil(radius * stretch)
    COMPUTED_ELEMENTS.check(2 * reach * len(at), "The table of a resizing's places")
    places = np.floor(at)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.minimum(np.abs(places - at[:, None]) / stretch, radius)
    shares = 1 - distance if mode == "linear" else _cubic(distance, a)
    return places, shares / shares.sum(1, keepdims=True) if stretch > 1 else shares


def _resize(
    x: Value,
    region: Value | None = None,
    factors: Value | None = None,
    sizes: Value | None = None,
    *,
    opset: int,
    types: Sequence[int],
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
    axes = [axis % x.rank for axis in axes or range(x.rank)]
    if sizes and sizes.size:
        lengths = dict(zip(axes, known(sizes, "sizes").tolist(), strict=True))
        scales = {axis: lengths[axis] / x.shape[axis] for axis in axes}
        if keep_aspect_ratio_policy != "stretch":
            scales = dict.fromkeys(axes, ASPECT_POLICIES[keep_aspect_ratio_policy](scales.values()))
            lengths = {axis: floor(x.shape[axis] * scales[axis] + 0.5) for axis in axes}
    elif factors:
        scales = dict(zip(axes, known(factors, "scales").tolist(), strict=True))
        lengths = {axis: floor(np.float32(x.shape[axis] * scales[axis])) for axis in axes}
    else:
        raise ValueError("it has neither scales nor sizes")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    spans = np.array([(0, 1)] * len(axes))
    if crops and region:
        spans = known(region, "a region").reshape(2, -1).T
    elif all(lengths[axis] == x.shape[axis] for axis in axes):
        return x  # Whatever the scales, in ONNX Runtime and PyTorch.

    for axis in (axis for axis in memory_order(x)[::-1] if axis in axes):
        length = x.shape[axis]
        COMPUTED_ELEMENTS.check(lengths[axis], "The table of a resizing's places")
        span, scale = spans[axes.index(axis)], scales[axis]
        at = _origins(coordinate_transformation_mode, length, lengths[axis], scale, span)
        at = at.astype(np.float64)
        if (lengths[axis], scale, *span) == (length, 1, 0, 1):
            continue
        if mode == "nearest":
            shrinks_the_old_way = opset < 11 and scale < 1
            x = picked(x, axis, ROUNDINGS["ceil" if shrinks_the_old_way else nearest_mode](at))
        else:
            places, shares = _taps(at, mode, cubic_coeff_a, max(1, 1 / scale) if antialias else 1)
            if exclude_outside:
                shares *= (places >= 0) & (places < length)
                shares /= shares.sum(1, keepdims=True)
            x = resampled(x, axis, places, shares)
        if crops and (outside := (at < 0) | (at > length - 1)).any():
            outside = outside.reshape(-1, *[1] * (x.rank - 1 - axis))
            x = apply("where", outside, extrapolation_value, x)
    return as_bytes(x, types[0]) if mode == "nearest" else x


def _upsample(
    x: Value,
    factors: Value | None = None,
    *,
    types: Sequence[int],
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Value:
    """The scales were an attribute until opset 9."""
    return _resize(x, factors or constant(scales), opset=9, types=types, mode=mode)


OPERATORS: dict[str, Callable[..., Any]] = {"Resize": _resize, "Upsample": _upsample}
