"""NumPy operators for a tail. The reference evaluator's are slow, or wrong on empty arrays."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from tunebench.ir.precision import Array

BLOCK = 128
"""How many candidates are compared with each other at once."""


def _overlaps(boxes: Array, others: Array, limit: float) -> Array:
    """Whether each pair's intersection over union is past the limit. Corners are [4, count]."""
    (top, left, bottom, right), theirs = boxes[:, :, None], others[:, None]
    height = np.minimum(bottom, theirs[2]) - np.maximum(top, theirs[0])
    width = np.minimum(right, theirs[3]) - np.maximum(left, theirs[1])
    shared = np.maximum(height, 0) * np.maximum(width, 0)
    areas = (bottom - top) * (right - left) + (theirs[2] - theirs[0]) * (theirs[3] - theirs[1])
    return np.asarray(shared / (areas - shared) > limit)


def _survivors(corners: Array, order: Array, most: int, limit: float) -> list[int]:
    """Of one class. `order` has its candidates, the best first."""
    kept: list[int] = []
    for start in range(0, len(order), BLOCK):
        if len(kept) >= most:
            break
        block = order[start : start + BLOCK]
        if kept:
            block = block[~_overlaps(corners[:, block], corners[:, kept], limit).any(1)]
        suppresses = np.triu(_overlaps(corners[:, block], corners[:, block], limit), 1)
        alive = np.ones(len(block), bool)
        for place in np.flatnonzero(suppresses.any(1)):
            if alive[place]:
                alive[suppresses[place]] = False
        kept += block[alive].tolist()
    return kept[:most]


class NonMaxSuppression(OpRun):
    def _run(self, boxes: Array, scores: Array, *limits: Any, center_point_box: int = 0) -> Any:
        most, overlap, least = (
            default if given is None or not given.size else given.flat[0]
            for given, default in zip((*limits, None, None, None), (0, 0, -np.inf), strict=False)
        )
        first, second = boxes[..., :2], boxes[..., 2:]
        if center_point_box:
            first, second = first - second / 2, first + second / 2
        corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
        passing, selected = scores > least, []
        for image, kind in np.argwhere(passing.any(-1)).tolist():
            candidates = np.flatnonzero(passing[image, kind])
            order = candidates[np.argsort(-scores[image, kind, candidates], kind="stable")]
            kept = _survivors(corners[image].T, order, max(int(most), 0), overlap)
            selected += [(image, kind, box) for box in kept]
        return (np.array(selected, np.int64).reshape(-1, 3),)


class Gather(OpRun):
    def _run(self, x: Array, indices: Array, axis: int = 0) -> Any:
        return (np.asarray(np.take(x, indices, axis)),)


class GatherElements(OpRun):
    def _run(self, x: Array, indices: Array, axis: int = 0) -> Any:
        reach = [slice(n) for n in indices.shape]
        reach[axis] = slice(None)
        return (np.take_along_axis(x[*reach], indices, axis),)


class TopK(OpRun):
    def _run(self, x: Array, *count: Array, **given: Any) -> Any:
        axis, k = given["axis"], int(count[0].item() if count else given["k"])
        if not 0 <= k <= x.shape[axis]:
            raise ValueError(f"TopK cannot take {k} of {x.shape[axis]}")
        descending = -x if x.dtype.kind == "f" else ~x
        order = np.argsort(descending if given["largest"] else x, axis, kind="stable")
        order = np.take(order, np.arange(k), axis)
        return np.take_along_axis(x, order, axis), order


OPERATORS: list[type[OpRun]] = [Gather, GatherElements, NonMaxSuppression, TopK]
