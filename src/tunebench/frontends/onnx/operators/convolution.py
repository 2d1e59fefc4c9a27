"""Convolutions in one to three dimensions, plain and transposed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.products import linear, matmul
from tunebench.frontends.onnx.operators.windows import Integers, Slide, halves, slides, windows
from tunebench.ir import ops
from tunebench.ir.indexing import padded
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Constant,
    Declined,
    Value,
    computed,
    constant,
    known,
    reshaped,
    transposed,
)
from tunebench.ir.weights import as_lazy


def _image(x: Value, weight: Value, axes: list[Slide]) -> tuple[Value, Array, list[Slide]]:
    """In two dimensions, a signal being one row, and with the channels last."""
    if len(axes) > 2:
        raise Declined(f"in {len(axes)} dimensions")
    filters = known(weight, "weights").astype(np.float32, copy=False)
    if len(axes) == 1:
        x = reshaped(x, (*x.shape[:2], 1, -1))
        filters, axes = filters[:, :, None], [Slide(1), *axes]
    return transposed(x, (0, 2, 3, 1)), filters.transpose(0, 2, 3, 1), axes


def _finished(y: Value, rank: int, bias: Value | None) -> Value:
    y = transposed(y + bias if bias else y, (0, 3, 1, 2))
    return y if rank == 4 else reshaped(y, (*y.shape[:2], -1))


def _convolved(x: Value, filters: Array, axes: Sequence[Slide], groups: int) -> Value:
    """The kernels pad both sides alike. Any more is written out first."""
    down, across = axes
    padding = tuple(max(0, min(a.before, a.after, a.reach - 1)) for a in axes)
    margins = [(a.before - both, a.after - both) for a, both in zip(axes, padding, strict=True)]
    added = ops.PIXEL_ALIGNMENT - 3 if (x.shape[-1], groups) == (3, 1) else 0
    x = padded(x, [(0, 0), *margins, (0, added)], as_listed=True)
    filters = np.pad(filters, ((0, 0), (0, 0), (0, 0), (0, added))) if added else filters
    if filters.shape[-1] * groups != x.shape[-1] or len(filters) % groups:
        raise ValueError(f"its filters do not fit {x.shape[-1] - added} channels")

    geometry: Any = (down.window, across.window), (down.stride, across.stride), padding
    op = ops.Conv(len(filters), *geometry)
    if groups > 1 or down.reach > down.window or across.reach > across.window:
        op = replace(op, dilation=(down.dilation, across.dilation), groups=groups)
    elif x.shape[1:3] == (1, 1) == geometry[0]:
        return linear(x, filters[:, 0, 0])
    bias = np.zeros(len(filters), np.float32)
    return computed(op, x, x.shape, weight=as_lazy(filters), bias=bias)


def _planes(x: Value, deep: Slide) -> Value:
    """A volume as an image for each position of the window, whose depth joins the channels."""
    under = transposed(windows(x, {2: deep}), (0, 2, 3, 4, 1, 5))
    images = reshaped(under, (-1, *x.shape[3:], x.shape[1] * deep.window))
    return transposed(images, (0, 3, 1, 2))


def _volume(planes: Value, count: int) -> Value:
    return transposed(reshaped(planes, (count, -1, *planes.shape[1:])), (0, 2, 1, 3, 4))


def _as_a_product(
    x: Value, weight: Value, bias: Value | None, axes: list[Slide], groups: int
) -> Value:
    """For weights that the model computes, which the kernels cannot have packed beforehand."""
    under, steps = windows(x, dict(enumerate(axes, 2))), [a.steps() for a in axes]
    under = transposed(under, (0, 1, *range(x.rank, under.rank), *range(2, x.rank)))
    columns = reshaped(under, (x.shape[0], groups, -1, prod(steps)))
    y = matmul(reshaped(weight, (groups, -1, prod(weight.shape[1:]))), columns)
    y = reshaped(y, (x.shape[0], weight.shape[0], *steps))
    return y + reshaped(bias, (-1, *[1] * len(axes))) if bias else y


def _plain(x: Value, weight: Value, bias: Value | None, axes: list[Slide], groups: int) -> Value:
    if not isinstance(weight, Constant):
        if weight.shape[1] * groups != x.shape[1]:
            raise ValueError(f"its filters do not fit {x.shape[1]} channels")
        return _as_a_product(x, weight, bias, axes, groups)
    if len(axes) == 3:
        flat = reshaped(weight, (weight.shape[0], -1, *weight.shape[3:]))
        return _volume(_plain(_planes(x, axes[0]), flat, bias, axes[1:], groups), x.shape[0])
    return _finished(_convolved(*_image(x, weight, axes), groups), x.rank, bias)


def _conv(
    x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **window: Any
) -> Value:
    return _plain(x, weight, bias, slides(x, weight, **window), group)


def _tiled(x: Value, filters: Array) -> Value:
    """A transposed convolution whose windows do not overlap: each pixel gives its own patch."""
    (count, height, width, depth), (_, down, across, channels) = x.shape, filters.shape
    patches = linear(x, filters.reshape(depth, -1).T)
    patches = reshaped(patches, (count, height, width, down, across, channels))
    rows = transposed(patches, (0, 1, 3, 2, 4, 5))
    return reshaped(rows, (count, height * down, width * across, channels))


def _spread(x: Value, filters: Array, axes: Sequence[Slide], groups: int) -> Value:
    """Any other: a plain convolution, mirrored, over the input with zeros between its pixels."""
    (count, height, width, depth), (down, across) = x.shape, axes
    gaps = [(0, 0), (0, 0), (0, down.stride - 1), (0, 0), (0, across.stride - 1), (0, 0)]
    x = padded(reshaped(x, (count, height, 1, width, 1, depth)), gaps, as_listed=True)
    x = reshaped(x, (count, height * down.stride, width * across.stride, depth))
    by_group = filters[:, ::-1, ::-1].reshape(groups, depth // groups, *filters.shape[1:])
    mirrored = by_group.swapaxes(1, 4).reshape(-1, down.window, across.window, depth // groups)
    return _convolved(x, mirrored, list(map(_over_gaps, axes)), groups)


def _over_gaps(a: Slide) -> Slide:
    return replace(a, stride=1, before=a.reach - 1 - a.before, after=a.reach - a.stride - a.after)


def _transposed(
    x: Value, weight: Value, bias: Value | None, axes: list[Slide], groups: int
) -> Value:
    if len(axes) == 3:
        (count, channels, depth, *plane), (deep, *others) = x.shape, axes
        gaps = [(0, deep.stride - 1) if axis == 3 else (0, 0) for axis in range(6)]
        x = padded(reshaped(x, (count, channels, depth, 1, *plane)), gaps, as_listed=True)
        planes = _planes(reshaped(x, (count, channels, -1, *plane)), _over_gaps(deep))
        mirrored = known(weight, "weights")[:, :, ::-1].swapaxes(1, 2)
        flat = constant(mirrored.reshape(-1, *mirrored.shape[2:]))
        return _volume(_transposed(planes, flat, bias, others, groups), count)
    image, filters, axes = _image(x, weight, axes)
    if groups == 1 and all(a == Slide(a.length, a.stride, a.stride) for a in axes):
        return _finished(_tiled(image, filters), x.rank, bias)
    return _finished(_spread(image, filters, axes, groups), x.rank, bias)


def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Integers = (),
    output_shape: Integers = (),
    **window: Any,
) -> Value:
    axes = slides(x, weight, **window)
    for place, a in enumerate(axes):
        extra, before, after = output_padding[place] if output_padding else 0, a.before, a.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[place - len(axes)] if output_shape else a.length * a.stride
            before, after = halves(a.stride * (a.length - 1) + a.reach + extra - wanted, auto_pad)
        axes[place] = replace(a, before=before, after=after - extra)
    return _transposed(x, weight, bias, axes, group)


def _col2im(x: Value, image: Value, block: Value, **window: Any) -> Value:
    """A transposed convolution of each channel, whose filters put each tap in its place."""
    lengths, taps = (known(each, "a shape").tolist() for each in (image, block))
    one_each = constant(np.eye(prod(taps), dtype=np.float32).reshape(-1, 1, *taps))
    over = slides(Value(shape=(1, 1, *lengths)), one_each, **window)
    columns = reshaped(x, (-1, prod(taps), *(a.steps() for a in over)))
    axes = [  # No window reaches what a stride leaves over.
        replace(
            a, length=a.steps(), after=(a.steps() - 1) * a.stride + a.reach - a.before - a.length
        )
        for a in over
    ]
    return reshaped(_transposed(columns, one_each, None, axes, 1), (x.shape[0], -1, *lengths))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Col2Im": _col2im,
}
