"""The operators that may take the batch size as an argument, in a shape or as a bound."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from tunebench.frontends.onnx.batch_axis.dependence import Dependence, MayMix, require
from tunebench.frontends.onnx.batch_axis.labels import Labels, carried, from_the_right
from tunebench.frontends.onnx.nodes import Node
from tunebench.ir.values import known

Given = Sequence[Dependence]
TO_THE_END = (1 << 31) - 1
"""How exporters write an open end of a slice, at the least."""


def _growing(node: Node, given: Given, place: int) -> int | None:
    """Which of the sizes in that input is a multiple of the batch. The others must be fixed."""
    require(place >= len(given) or given[place].axis is None)
    if place >= len(given) or (step := given[place].step) is None:
        return None
    first, *others = np.flatnonzero(step)
    require(not others and step.flat[first] == node.integers(place)[first] > 0)
    return int(first)


def _axis(x: Dependence) -> int:
    if x.axis is None:
        raise MayMix
    return x.axis


def _regrouped(node: Node, x: Dependence, axis: int) -> Dependence:
    """The same elements in the output's shape, in which `axis` is the one that grows."""
    old, new = node.inputs[0].shape[_axis(x) :], node.outputs[0].shape[axis:]
    if (old[0], prod(old)) == (new[0], prod(new)):
        return Dependence(axis, x.run)
    run, left = divmod((x.run or old[0]) * prod(old[1:]), prod(new[1:]))
    require(not left and new[0] % run == 0)
    return Dependence(axis, run)


def _reshape(node: Node, given: Given) -> Dependence:
    sizes, old, axis = node.integers(1), _axis(given[0]), _growing(node, given, 1)
    if sizes[old : old + 1] == [0]:  # It copies the size.
        require(axis is None and not node.attributes.get("allowzero"))
        axis = old
    require(axis is not None or -1 in sizes)
    return _regrouped(node, given[0], sizes.index(-1) if axis is None else axis)


def _flatten(node: Node, given: Given) -> Dependence:
    leading = range(node.inputs[0].rank)[: node.attributes.get("axis", 1)]
    return _regrouped(node, given[0], 0 if given[0].axis in leading else 1)


def _expand(node: Node, given: Given) -> Dependence:
    shapes = node.inputs[0].shape, tuple(node.integers(1))
    terms, result = [from_the_right(len(each)) for each in shapes], node.outputs[0].rank
    wanted = Dependence(_growing(node, given, 1))
    return carried(Labels(terms, [from_the_right(result)], True), shapes, [given[0], wanted])[0]


def _tile(node: Node, given: Given) -> Dependence:
    if (axis := _growing(node, given, 1)) is None:
        return given[0]
    require(given[0].is_fixed)
    run = None if node.inputs[0].shape[axis] == 1 else node.outputs[0].shape[axis]
    return Dependence(axis, run)


def _slice(node: Node, given: Given) -> Dependence:
    """Along the batch it must take everything, in order."""
    x, starts, ends = node.inputs[0], node.integers(1, "starts"), node.integers(2, "ends")
    axes = node.integers(3, "axes") or range(len(starts))
    strides, growing = node.integers(4) or [1] * len(starts), _growing(node, given, 2)
    require(all(each.is_fixed for each in (*given[1:2], *given[3:])))
    for place, axis in enumerate(axes):
        if axis % x.rank == _axis(given[0]):
            far = x.shape[axis] if place == growing else TO_THE_END
            require((starts[place], strides[place]) == (0, 1) and ends[place] >= far)
        else:
            require(place != growing)
    return given[0]


def _resize(node: Node, given: Given) -> Dependence:
    x, axis, attributes = node.inputs[0], _axis(given[0]), node.attributes
    require(all(each.is_fixed for each in given[1:3]))
    require(attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    require(attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    axes = [each % x.rank for each in attributes.get("axes") or range(x.rank)]
    place = axes.index(axis) if axis in axes else None
    if sizes := node.integers(3):
        require(_growing(node, given, 3) == place)
        require(place is None or sizes[place] == x.shape[axis])
    elif place is not None:
        require(known(node.inputs[1 if node.opset < 11 else 2], "scales")[place] == 1)
    return given[0]


def _affine_grid(node: Node, given: Given) -> Dependence:
    require(given[0].axis == 0 == _growing(node, given, 1))
    return given[0]


def _constant_of_shape(node: Node, given: Given) -> Dependence:
    return Dependence(_growing(node, given, 0))


def _range(node: Node, given: Given) -> Dependence:
    require(given[0].is_fixed and given[2].is_fixed and _growing(node, given, 1) == 0)
    require([known(x, "bounds").item() for x in node.inputs[::2]] == [0, 1])
    (length,) = node.outputs[0].shape
    return Dependence(0, length, np.full(length, float(length)))


Rule = Callable[[Node, Given], Dependence]
RESHAPERS: dict[str, Rule] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Expand": _expand,
    "Tile": _tile,
    "Slice": _slice,
    "Resize": _resize,
    "Upsample": _resize,
    "AffineGrid": _affine_grid,
}
"""These give their first input another shape."""
MAKERS: dict[str, Rule] = {"ConstantOfShape": _constant_of_shape, "Range": _range}
