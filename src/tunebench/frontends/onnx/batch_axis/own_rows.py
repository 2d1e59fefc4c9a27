"""Look-ups and assignments in which each row names its own part: `x[arange(batch), places]`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tunebench.frontends.onnx.batch_axis.dependence import Dependence, MayMix, require
from tunebench.frontends.onnx.nodes import Node
from tunebench.ir.ops import TopK, strided
from tunebench.ir.precision import Array
from tunebench.ir.values import Apply, Computed, Constant, Value, View, in_order


def _followed(x: Value) -> Sequence[Value]:
    is_sum = isinstance(x, Apply) and x.function == "add"
    return x.inputs if is_sum or (isinstance(x, View) and not x.access.choices) else ()


def _bounds(indices: Value) -> Array:
    """The least and the most that each element can be, as [2, elements]."""
    found: dict[Value, Array] = {}
    for x in in_order(indices, _followed):
        operands = [found[each] for each in _followed(x)]
        if isinstance(x, Constant):
            ends = np.stack([x.array, x.array])
        elif isinstance(x, View) and operands:
            ends = strided(np.ascontiguousarray(operands[0]), x.access, x.shape)
        elif operands:
            ends = np.add(*operands)
        else:
            is_rank = isinstance(x, Computed) and isinstance(x.op, TopK)
            ends = np.repeat([0, x.reach] if is_rank else [-np.inf, np.inf], x.size)
        found[x] = ends.reshape(2, -1).astype(float)
    return found[indices]


def _named_by_row(node: Node, table: Dependence, chosen: Dependence) -> tuple[int, int]:
    """The batch axes of the data and of the indices, if each row's indices stay in its own part."""
    data, indices = node.inputs[:2]
    if table.axis is None or chosen.axis is None:
        raise MayMix
    length = data.shape[table.axis]
    require(table.step is None and table.run in (None, length))
    if node.operator == "Gather":
        require(node.attributes.get("axis", 0) % data.rank == table.axis)
        along_batch = np.array(True)
    else:
        require(not node.attributes.get("batch_dims") and chosen.axis < indices.rank - 1)
        along_batch = np.arange(indices.shape[-1]) == table.axis
    require(np.all(chosen.step == length * along_batch))
    least, most = _bounds(indices).reshape(2, *indices.shape)
    require(not np.any(((least < 0) | (most >= length)) & along_batch))
    return table.axis, chosen.axis


def _gather(node: Node, table: Dependence, chosen: Dependence) -> Dependence:
    of_table, of_indices = _named_by_row(node, table, chosen)
    return Dependence(of_indices + of_table * (node.operator == "Gather"), chosen.run)


def _scatter(node: Node, table: Dependence, chosen: Dependence, updates: Dependence) -> Dependence:
    of_table, of_indices = _named_by_row(node, table, chosen)
    require(updates.axis == of_indices and updates.run in (None, chosen.run))
    require(updates.step is None)
    return replace(table, run=node.inputs[0].shape[of_table])


OWN_ROWS: dict[str, Callable[..., Dependence]] = {
    "Gather": _gather,
    "GatherND": _gather,
    "ScatterND": _scatter,
}
"""For where the indices, the second input, count the rows."""
