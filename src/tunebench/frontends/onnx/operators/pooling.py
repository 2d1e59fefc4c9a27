"""Pooling, and the norms over windows and lengths that are built like it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.resampling import as_bytes, resampled
from tunebench.frontends.onnx.operators.windows import Slide, slides
from tunebench.ir import ops
from tunebench.ir.precision import Array
from tunebench.ir.reductions import summed
from tunebench.ir.values import Declined, Value, apply, computed, transposed
from tunebench.limits import COMPUTED_ELEMENTS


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


def _max_pool(
    x: Value, *, types: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> Value:
    axes = slides(x, **window)
    even = all(a.dilation == 1 and a.before == a.after <= a.window // 2 for a in axes)
    if len(axes) == 2 and even and all(a.steps() == a.steps(bool(ceil_mode)) for a in axes):
        (a, b), image = axes, transposed(x, (0, 2, 3, 1))
        op = ops.MaxPool((a.window, b.window), (a.stride, b.stride), (a.before, b.before))
        return as_bytes(transposed(computed(op, image, image.shape), (0, 3, 1, 2)), types[0])
    for axis, slide in enumerate(axes, 2):
        places, inside = _under(slide, ceil_mode)
        real = np.take_along_axis(places, inside.argmax(1)[:, None], 1)
        x = resampled(x, axis, np.where(inside, places, real), np.ones(places.shape), "maximum")
    return as_bytes(x, types[0])


def _average_pool(
    x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    for axis, slide in enumerate(slides(x, **window), 2):
        places, inside = _under(slide, ceil_mode)
        counted = places < slide.length + slide.after if count_include_pad else inside
        if count_include_pad and slide.dilation > 1 and not counted.all():
            # ONNX's own cases count the overhang of such a window, and ONNX Runtime does not.
            raise Declined("with dilations, ceil_mode and count_include_pad together")
        x = resampled(x, axis, places, inside / counted.sum(1, keepdims=True))
    return x


def _window_sums(x: Value, axis: int, slide: Slide, ceil_mode: int = 0) -> Value:
    places, inside = _under(slide, ceil_mode)
    return resampled(x, axis, places, inside * 1.0)


def _lp(x: Value, p: float, total: Callable[[Value], Value]) -> Value:
    """The p-norm of what `total` adds up."""
    if p == 2:
        return apply("sqrt", total(x * x))
    x = apply("abs", x)
    return total(x) if p == 1 else apply("power", total(apply("power", x, p)), 1 / p)


def _lp_pool(x: Value, *, ceil_mode: int = 0, p: float = 2, **window: Any) -> Value:
    def total(y: Value) -> Value:
        for axis, slide in enumerate(slides(x, **window), 2):
            y = _window_sums(y, axis, slide, ceil_mode)
        return y

    return _lp(x, p, total)


def _lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = _lp(x, p, lambda y: summed(y, [axis]))
    return apply("where", apply("equal", norm, 0), 0.0, x / norm)


def _local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    """The squares are scaled before they are stored, so that they fit fp16."""
    around = Slide(x.shape[1], size, before=(size - 1) // 2, after=size // 2)
    return x / apply("power", _window_sums(x * x * (alpha / size), 1, around) + bias, beta)


OPERATORS: dict[str, Callable[..., Any]] = {
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalLpPool": lambda x, *, p=2: _lp(x, p, lambda y: summed(y, range(2, x.rank))),
    "LpNormalization": _lp_normalization,
    "LRN": _local_response_norm,
}
