"""Joins the linears that make queries, keys and values, where a rotation comes before attention.

Without one, the rules that find attention join them themselves.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tunebench.ir.ops import Linear, MatMul
from tunebench.ir.values import (
    Apply,
    Computed,
    SideBySide,
    Value,
    in_order,
    reshaped,
    scalar,
    sliced,
    unreshaped,
    with_inputs,
)
from tunebench.lowering.products import as_one


def _is_scaling(x: Apply) -> bool:
    return x.function in ("multiply", "divide") and any(scalar(each) for each in x.inputs)


def _groups(order: Sequence[Value]) -> list[list[Computed]]:
    """Linears of one input that only products of activations read, some after more than a scale."""
    read_otherwise, is_changed = {order[-1]}, set[Value]()
    for x in reversed(order):
        if not isinstance(x, Computed):
            changes = x in is_changed or (isinstance(x, Apply) and not _is_scaling(x))
            read_otherwise.update(x.inputs if x in read_otherwise else ())
            is_changed.update(x.inputs if changes else ())
        elif not isinstance(x.op, MatMul):
            read_otherwise.update(x.inputs)
    found = defaultdict[Hashable, list[Computed]](list)
    for x in (x for x in order if isinstance(x, Computed) and x not in read_otherwise):
        if isinstance(x.op, Linear) and x.op == Linear(x.op.channels) and not x.inputs[1:]:
            found[unreshaped(x.inputs[0]), x.forms].append(x)
    return [group for group in found.values() if group[1:] and is_changed.intersection(group)]


def _as_slices(group: Sequence[Computed], source: Value) -> dict[Value, Value]:
    widths = [x.op.output_shape(x.forms[0])[-1] for x in group]
    whole = SideBySide(shape=(group[0].size // widths[0], sum(widths)), name=group[0].name)
    linear = as_one([replace(x, inputs=(source,)) for x in group], whole)
    assert linear
    spans = (slice(sum(widths[:n]), sum(widths[: n + 1])) for n in range(len(group)))
    return {
        x: reshaped(sliced(linear, {1: span}), x.shape)
        for x, span in zip(group, spans, strict=True)
    }


def with_siblings_joined(root: Value) -> Value:
    order, now = in_order(root), dict[Value, Value]()
    group_of: dict[Value, list[Computed]] = {group[0]: group for group in _groups(order)}
    for old in order:
        inputs = tuple(map(now.__getitem__, old.inputs))
        if old in group_of:
            now |= _as_slices(group_of[old], inputs[0])
        elif old not in now:
            now[old] = with_inputs(old, inputs)
    return now[root]
