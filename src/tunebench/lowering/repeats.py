"""Finds work that a graph does twice, such as a mask that each layer builds anew."""

from collections.abc import Hashable

from tunebench.ir.values import (
    Apply,
    Computed,
    Value,
    View,
    in_order,
    scalar,
    unreshaped,
    with_inputs,
)


def _key(x: Value) -> Hashable:
    """Equal for values that hold the same, if their inputs have been merged."""
    about = x.shape, x.inputs, x.integral, x.reach, x.wide, x.is_scale
    match x:
        case Apply():
            return about, x.function, x.element
        case View():
            return about, x.access
        case Computed():  # The copies that a rule makes of one operation share its weights.
            return about, x.op, x.forms, tuple(map(id, x.weights.values()))
    return x if x.wide or (number := scalar(x)) is None else (about, repr(number))


def without_repeats(root: Value) -> Value:
    """`root` itself, if only numbers and views that are never stored repeat."""
    order, first, now, merged = in_order(root), dict[Hashable, Value](), dict[Value, Value](), False
    operands = (x for each in order if isinstance(each, Computed) for x in each.inputs)
    copied = {x for x in operands if unreshaped(x) is x}
    for old in order:
        new = with_inputs(old, tuple(map(now.__getitem__, old.inputs)))
        now[old] = first.setdefault(_key(new), new)
        merged |= now[old] is not new and (isinstance(new, Apply | Computed) or old in copied)
    return now[root] if merged else root
