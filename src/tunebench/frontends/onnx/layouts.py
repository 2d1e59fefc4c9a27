"""Chooses the order in memory around norms, since the elementwise work that follows keeps it."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from tunebench.ir.ops import GroupNorm
from tunebench.ir.values import (
    Constant,
    Value,
    View,
    computed,
    dense,
    reshaped,
    transposed,
    unreshaped,
    untransposed,
)

ADDED_IN = 2
"""The version of the lowering's rules from which files get these layouts."""
WIDEST_GROUP = 1024
"""A block has a thread for each channel of a group."""


def _floats_with_strides(x: Value) -> View | None:
    return x if isinstance(x, View) and x.is_strided and not (x.integral or x.wide) else None


def channels_last_norm(
    operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> Value | None:
    """A group norm of an image that lies channels-last, which it then still does.

    PyTorch writes one as an instance norm of the image reshaped to [count, groups, the rest].
    """
    if operator not in ("GroupNormalization", "InstanceNormalization"):
        return None
    x, *affine = inputs
    image = _floats_with_strides(x if operator == "GroupNormalization" else unreshaped(x))
    if not image or min(x.rank, image.rank) < 3 or image.access.strides[1] != 1:
        return None
    (count, channels, *pixels), groups = image.shape, attributes.get("num_groups", x.shape[1])
    if count != x.shape[0] or not 0 < groups < channels:
        return None
    if channels % groups or channels // groups > WIDEST_GROUP:
        return None
    if not all(isinstance(w, Constant) and w.shape in ((groups,), (channels,)) for w in affine):
        return None
    scale, shift = (np.repeat(w.array, channels // w.size) for w in affine)
    order = 0, *range(2, image.rank), 1
    last, form = transposed(image, order), (count, prod(pixels), channels)
    op = GroupNorm(groups, attributes.get("epsilon", 1e-5))
    normed = computed(op, last, form, last.shape, scale=scale, shift=shift)
    return reshaped(untransposed(normed, order), x.shape)


def with_whole_rows(
    operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> Value | None:
    """The input of a layer norm as it is written out, if its rows would be strided otherwise.

    A transformer's residual stream then stays in the order that its products need.
    """
    if operator not in ("LayerNormalization", "RMSNormalization"):
        return None
    x = _floats_with_strides(inputs[0])
    if not x or not x.rank or attributes.get("axis", -1) not in (-1, x.rank - 1):
        return None
    if abs(x.access.strides[-1]) <= 1:
        return None
    return View(shape=x.shape, inputs=(x,), access=dense(x.shape))
