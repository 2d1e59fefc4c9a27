"""Operators that only move elements: reshaping, slicing, joining, gathering and padding."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from operator import add
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebench.frontends.onnx.operators.arithmetic import FLOATS
from tunebench.frontends.onnx.operators.resampling import picked
from tunebench.frontends.onnx.operators.windows import Integers
from tunebench.ir.indexing import concatenated, gathered, gathered_along, padded
from tunebench.ir.ops import Shape
from tunebench.ir.precision import EXACT_INTEGERS, Array
from tunebench.ir.values import (
    Apply,
    Constant,
    Declined,
    Value,
    apply,
    broadcast,
    constant,
    known,
    rearranged,
    reshaped,
    sliced,
    transposed,
)
from tunebench.limits import COMPUTED_ELEMENTS


def integers(given: Value | None, attribute: Integers | None, what: str) -> list[int] | None:
    """Many an attribute has become an input in later opsets."""
    if given:
        return [int(each) for each in known(given, what).ravel()]
    return None if attribute is None else list(attribute)


def is_exact(element: int) -> bool:
    """Whether numbers of this type must not pass through the math mode's own."""
    return element not in FLOATS or element == TensorProto.DOUBLE


def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = known(shape, "a shape").tolist()
    return reshaped(x, [n if n or allowzero else x.shape[axis] for axis, n in enumerate(sizes)])


def _squeeze(x: Value, given: Value | None = None, *, axes: Integers | None = None) -> Value:
    chosen = integers(given, axes, "axes")
    return rearranged(x, lambda a: a.squeeze(tuple(chosen) if chosen else None))


def _unsqueeze(x: Value, given: Value | None = None, *, axes: Integers | None = None) -> Value:
    return rearranged(x, lambda a: np.expand_dims(a, integers(given, axes, "axes") or ()))


def _expand(x: Value, shape: Value) -> Value:
    return broadcast(x, np.broadcast_shapes(x.shape, tuple(known(shape, "a shape").tolist())))


def _tile(x: Value, repeats: Value) -> Value:
    pairs = list(zip(known(repeats, "repeats").tolist(), x.shape, strict=True))
    single = reshaped(x, [size for n in x.shape for size in (1, n)])
    return reshaped(broadcast(single, sum(pairs, ())), list(map(prod, pairs)))


def _slice(
    x: Value,
    first: Value | None = None,
    last: Value | None = None,
    along: Value | None = None,
    strides: Value | None = None,
    *,
    starts: Integers | None = None,
    ends: Integers | None = None,
    axes: Integers | None = None,
) -> Value:
    starts, ends = integers(first, starts, "starts") or [], integers(last, ends, "ends") or []
    axes = integers(along, axes, "axes") or range(len(starts))
    steps = integers(strides, None, "steps") or [1] * len(starts)
    # Going backwards from before the start, ONNX takes the first element and NumPy none.
    spans = {
        axis: slice(max(start, -x.shape[axis]), end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return sliced(x, spans)


def _split(
    x: Value,
    given: Value | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Integers | None = None,
    num_outputs: int = 0,
) -> list[Value]:
    sizes = integers(given, split, "sizes") or [-(-x.shape[axis] // outputs)] * outputs
    ends = accumulate(sizes)
    return [sliced(x, {axis: slice(end - n, end)}) for n, end in zip(sizes, ends, strict=True)]


def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    length = x.shape[axis]
    if isinstance(indices, Constant) and indices.size:
        places = indices.array.ravel().astype(np.int64)
        if not -length <= places.min() <= places.max() < length:
            raise ValueError(f"an index is outside an axis of {length}")
        if isinstance(x, Constant):
            return constant(np.take(x.array, indices.array, axis))
        first = int(places[0]) % length
        if np.array_equal(places % length, np.arange(first, first + len(places))):
            shape = *x.shape[:axis], *indices.shape, *x.shape[axis % x.rank + 1 :]
            return reshaped(sliced(x, {axis: slice(first, first + len(places))}), shape)
    while isinstance(indices, Apply) and indices.function == "cast":
        if indices.element not in ("int32", "float32"):
            break
        (indices,) = indices.inputs  # Those change no index that names a row.
    return gathered(x, indices, axis)


def _chosen(x: Value, choose: Callable[[Array], Array]) -> Value:
    """The elements whose numbers `choose` takes from an array of them all."""
    places = choose(np.arange(x.size).reshape(x.shape))
    return gather(reshaped(x, [-1]), constant(places))


def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if not isinstance(indices, Constant):
        return gathered_along(x, indices, axis)
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices.array
    return _chosen(x, lambda numbers: numbers[*index])


def row_numbers(indices: Value, lengths: Shape) -> Value:
    """Which row each tuple along the last axis names, if axes of these `lengths` were one.

    A table for each axis turns negative indices round, and gives NaN for one that is outside it.
    """
    if (max(lengths) if isinstance(indices, Constant) else prod(lengths)) > EXACT_INTEGERS:
        raise Declined(f"among {prod(lengths):,} rows")
    terms = (
        gather(
            constant(np.arange(n) * prod(lengths[axis + 1 :])),
            reshaped(sliced(indices, {-1: slice(axis, axis + 1)}), indices.shape[:-1]),
        )
        for axis, n in enumerate(lengths)
    )
    return reduce(add, terms)


def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    if isinstance(indices, Constant):
        index = np.moveaxis(indices.array, -1, 0)
        return _chosen(x, lambda numbers: numbers[*batches, *index])
    end = batch_dims + indices.shape[-1]
    rows = row_numbers(indices, x.shape[batch_dims:end])
    if prod(x.shape[:batch_dims]) > 1:
        rows += sum(at * prod(x.shape[axis + 1 : end]) for axis, at in enumerate(batches))
    return gathered(reshaped(x, (-1, *x.shape[end:])), rows, 0)


def _pad(
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    types: Sequence[int],
    mode: Any = "constant",
    pads: Integers | None = None,
    value: float = 0,
) -> Value:
    pads, margins = integers(given, pads, "pads") or [], [(0, 0)] * x.rank
    for place, axis in enumerate(integers(axes, None, "axes") or range(x.rank)):
        margins[axis] = pads[place], pads[place + len(pads) // 2]
    if mode == "constant":
        value = known(fill, "a value").item() if fill else value
        if isinstance(value, int) and abs(value) > EXACT_INTEGERS:  # A view's fill is a float.
            inside = padded(broadcast(constant(True), x.shape), margins)
            return apply("where", inside, padded(x, margins), np.array(value))
        return padded(x, margins, value)
    if min(pads) < 0:
        raise Declined(f"with negative pads in mode {mode}")
    for axis, margin in enumerate(margins):
        COMPUTED_ELEMENTS.check(x.shape[axis] + sum(margin), "The table of a padding's places")
        places = np.pad(np.arange(x.shape[axis]), margin, mode)
        x = (
            gather(x, constant(places), axis=axis)
            if is_exact(types[0])
            else picked(x, axis, places)
        )
    return x


def _center_crop_pad(x: Value, shape: Value, *, axes: Integers = ()) -> Value:
    margins = [(0, 0)] * x.rank
    for axis, n in zip(axes or range(x.rank), known(shape, "a shape").tolist(), strict=True):
        more = n - x.shape[axis]
        margins[axis] = int(more / 2), more - int(more / 2)
    return padded(x, margins)


def _trilu(x: Value, diagonal: Value | None = None, *, upper: int = 1) -> Value:
    shift = known(diagonal, "a diagonal").item() if diagonal else 0
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    return apply("where", columns - rows >= shift if upper else columns - rows <= shift, x, 0)


def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, _, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = transposed(reshaped(x, (n, b, b, -1, h, w)), (0, 4, 1, 5, 2, 3))
    else:
        x = transposed(reshaped(x, (n, -1, b, b, h, w)), (0, 4, 2, 5, 3, 1))
    return transposed(reshaped(x, (n, h * b, w * b, -1)), (0, 3, 1, 2))


def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    depth = (3, 5, 1) if mode == "DCR" else (1, 3, 5)
    x = transposed(reshaped(x, (n, c, h // b, b, w // b, b)), (0, 2, 4, *depth))
    return transposed(reshaped(x, (n, h // b, w // b, -1)), (0, 3, 1, 2))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Reshape": _reshape,
    "Flatten": lambda x, *, axis=1: reshaped(x, (prod(x.shape[:axis]), prod(x.shape[axis:]))),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, *, perm=(): transposed(x, perm or range(x.rank)[::-1]),
    "Expand": _expand,
    "Tile": _tile,
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: concatenated(parts, axis),
    "Gather": gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "CenterCropPad": _center_crop_pad,
    "EyeLike": lambda x, *, dtype=0, k=0: constant(np.eye(x.shape[0], x.shape[1], k, bool)),
    "Trilu": _trilu,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
