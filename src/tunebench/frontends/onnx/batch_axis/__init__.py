"""Shows from a model's operators that each row of any batch gives what it gives alone.

It follows the nodes of a translation at one row. Whatever no rule covers may mix rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunebench.frontends.onnx.batch_axis.dependence import FIXED, Dependence, MayMix, require
from tunebench.frontends.onnx.batch_axis.labels import LABELS, carried
from tunebench.frontends.onnx.batch_axis.own_rows import OWN_ROWS
from tunebench.frontends.onnx.batch_axis.shapes import MAKERS, RESHAPERS
from tunebench.frontends.onnx.batch_axis.steps import UNEVEN, steps_of
from tunebench.frontends.onnx.nodes import Node
from tunebench.frontends.onnx.ordering import subgraphs
from tunebench.frontends.onnx.translation import WRONG_ARGUMENTS, Translation
from tunebench.ir.values import Declined


def keeps_rows_apart(translation: Translation) -> bool:
    """The first axis of every input is the batch, and is one row long."""
    found: dict[str, Dependence | None] = {x.name: Dependence(0, 1) for x in translation.inputs}
    for node in translation.nodes:
        given = [found.get(name, FIXED) for name in node.proto.input]
        try:
            require(None not in given)
            made = _follow(node, [each for each in given if each])
        except (MayMix, Declined, *WRONG_ARGUMENTS):  # A declined node may be malformed.
            made = []
        found |= dict.fromkeys(node.proto.output) | dict(zip(node.proto.output, made, strict=False))
        found.pop("", None)  # The name of whatever is left out.

    def is_row_by_row(name: str) -> bool:
        y, shape = found.get(name), translation.outputs[name].shape
        return bool(y and y.axis == 0 and y.run in (None, *shape[:1]) and y.step is None)

    # A tail runs on the whole batch, with the constants of one row.
    if not all(
        (y := found.get(name, FIXED)) and y.is_fixed for name in translation.deferred.constants
    ):
        return False
    return bool(translation.outputs) and all(map(is_row_by_row, translation.outputs))


def _follow(node: Node, given: Sequence[Dependence]) -> list[Dependence]:
    """How its outputs depend on the batch. Those that it leaves off may mix rows."""
    if node.operator == "If" and given[1:]:  # The second is what the branch that was taken gives.
        require(given[0].is_fixed)
        return [given[1]]
    require(not subgraphs(node.proto))
    if all(each.is_fixed for each in given):
        return [FIXED] * len(node.outputs)
    require(node.has_all_shapes)

    if node.operator in ("Shape", "Size"):
        return [_of_shape(node, given[0])]
    if node.operator == "CastLike":
        return [replace(given[0], step=steps_of(node, [given[0].step, None])[0])]
    if node.operator in OWN_ROWS and given[1].step is not None:
        return [OWN_ROWS[node.operator](node, *given)]
    has_rows = any(each.axis is not None for each in given)
    moves_a_shape = not has_rows and all(each.is_fixed for each in given[1:])
    if node.operator in MAKERS:
        return [MAKERS[node.operator](node, given)]
    if node.operator in RESHAPERS and not moves_a_shape:
        require(given[0].axis is not None or given[0].step is None)
        (step,) = steps_of(node, [given[0].step, *[None] * len(given[1:])])
        return [replace(RESHAPERS[node.operator](node, given), step=step)]

    if not has_rows:
        return [Dependence(step=step) for step in steps_of(node, [each.step for each in given])]
    require(node.operator in LABELS)
    shapes = [x.shape if x else None for x in node.inputs]
    made = carried(LABELS[node.operator](node), shapes, given)
    try:
        steps = steps_of(node, [each.step for each in given])
    except MayMix:  # Its shape may be all that is read.
        steps = [UNEVEN] * len(made)
    return [replace(y, step=step) for y, step in zip(made, steps, strict=False)]


def _of_shape(node: Node, x: Dependence) -> Dependence:
    if x.axis is None:
        return FIXED
    if node.operator == "Size":
        return Dependence(step=np.array(node.inputs[0].size, float))
    step = np.array([n * (axis == x.axis) for axis, n in enumerate(node.inputs[0].shape)], float)
    step = step[node.attributes.get("start") : node.attributes.get("end")]
    return Dependence(step=step) if step.any() else FIXED
