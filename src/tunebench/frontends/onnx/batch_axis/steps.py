"""Arithmetic on the batch size and on row numbers, followed for as long as it stays linear."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunebench.frontends.onnx.batch_axis.dependence import require
from tunebench.frontends.onnx.nodes import Node, evaluated
from tunebench.ir.precision import Array
from tunebench.ir.values import Constant

MOVE_THEIR_FIRST_INPUT = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather"),
)
COMPARISONS = "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"
WIDE_TYPES = np.int32, np.int64, np.float32, np.float64
UNEVEN = np.array(np.nan)
"""The step of what depends on the row's number in any other way."""


def _is_linear(node: Node, values: Sequence[Array], steps: Sequence[Array]) -> Any:
    """For each element, whether its first step is also all its later ones."""
    match node.operator, values, steps:
        case (("Concat" | "Add" | "Sub" | "Neg" | "Floor" | "Ceil"), _, _):
            return True
        case (("Cast" | "CastLike"), _, _):
            return node.outputs[0].array.dtype in WIDE_TYPES
        case "Where", _, [of_condition, _, _]:
            return of_condition == 0
        case "Abs", [x], [step]:
            return x * step >= 0
        case "Mul", _, [da, db]:
            return da * db == 0
        case "ReduceProd", _, _:
            return sum(map(np.count_nonzero, steps)) == np.count_nonzero(steps[0]) == 1
        case (("Div" | "Mod"), [a, b], [da, db]):
            divides = (db == 0) & ((da == 0) | ((a % b == 0) & (da % b == 0)))
            return divides | ((a == da) & (b == db) & (node.operator == "Div"))
        case (("Max" | "Min"), [a, b], [da, db]):
            return (a - b) * (da - db) >= 0
        case operator, [a, b], [da, db] if operator in COMPARISONS:
            return (da == db) | ((a - b) * (da - db) > 0)  # They never meet.
    return node.operator in MOVE_THEIR_FIRST_INPUT and not any(map(np.any, steps[1:]))


def _beside_data(node: Node, given: Sequence[Array | None]) -> list[Array | None]:
    """Row numbers that join integers from the data. Their steps are added and moved as they are."""
    joins = node.operator in ("Add", "Concat")
    require((joins or node.operator in MOVE_THEIR_FIRST_INPUT) and node.outputs[0].integral)
    feeds = {}
    for place, (name, x, step) in enumerate(zip(node.proto.input, node.inputs, given, strict=True)):
        if joins or not place:
            feeds[name] = np.zeros(x.shape) if step is None else step
        elif x:
            require(isinstance(x, Constant) and step is None)
            feeds[name] = x.array
    return [step if step.any() else None for step in evaluated(node.proto, node.opset, feeds)]


def steps_of(node: Node, given: Sequence[Array | None]) -> list[Array | None]:
    """The steps of its outputs, from those of its inputs."""
    if all(step is None for step in given):
        return [None] * len(node.outputs)
    require(not any(step is UNEVEN for step in given))
    operands = [each for each in zip(node.proto.input, node.inputs, given, strict=True) if each[1]]
    if not all(isinstance(x, Constant) for x in (*node.inputs, *node.outputs) if x):
        return _beside_data(node, given)
    values = [x.array.astype(float) for _, x, _ in operands]
    steps = [np.zeros(x.shape) if step is None else step for _, x, step in operands]
    with np.errstate(all="ignore"):
        require(np.all(_is_linear(node, values, steps)))

    feeds = {
        name: x.array if step is None else np.asarray(x.array + step.astype(x.array.dtype))
        for name, x, step in operands
    }
    found: list[Array | None] = []
    for y, following in zip(node.outputs, evaluated(node.proto, node.opset, feeds), strict=True):
        moved = following != y.array
        require(np.all(following[moved] % 1 == 0) and np.all(y.array[moved] % 1 == 0))
        step = np.subtract(following, y.array, np.zeros(y.shape), where=moved, dtype=float)
        found.append(step if moved.any() else None)
    return found
