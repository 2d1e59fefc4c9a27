"""Gives the work that a node makes the node's own type, wherever float32 would not be exact.

Integers stay in float32 while they cannot pass 2^24, as masks, bytes and indices cannot.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from tunebench.ir.ops import COMPARISONS, ROUNDINGS
from tunebench.ir.precision import EXACT_INTEGERS, WideType
from tunebench.ir.values import Apply, Computed, Constant, Value, View, in_order

DType = np.dtype[Any]


def wide_type(dtype: DType) -> WideType | None:
    """What holds any number of this type, where float32 does not."""
    if dtype.kind in "iu" and dtype.itemsize >= 4:
        return "uint64" if dtype == np.uint64 else "int64"
    return "float64" if dtype == np.float64 else None


def reach_of_type(dtype: DType) -> float:
    if dtype.kind not in "iu":
        return 1 if dtype.kind == "b" else inf
    return max(np.iinfo(dtype).max, -np.iinfo(dtype).min)


def reach_of(x: Value) -> float:
    """How far from 0 its integers may lie."""
    if isinstance(x, View):
        return max(reach_of(x.inputs[0]), abs(x.access.fill))
    if isinstance(x, Constant) and x.integral:
        return max(int(x.compact.max(initial=0)), -int(x.compact.min(initial=0)))
    return x.reach


def _reach_of_call(function: str, operands: Sequence[float]) -> float:
    """If it does not wrap."""
    match function:
        case "add" | "subtract":
            return sum(operands)
        case "multiply":
            return prod(operands) if all(operands) else 0
        case "maximum" | "minimum" | "where":
            return max(operands[-2:])
        case "abs" | "relu" | "cast" | "quotient" | "right_shift":
            return operands[0]
        case "fmod" | "modulo":
            return max(operands[1] - 1, 0)
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            return 2 * max(operands)
    return 1 if function in COMPARISONS else inf


def _needs_its_type(x: Apply, dtype: DType, operands: Sequence[float]) -> bool:
    if x.function in COMPARISONS:  # Rounding keeps a large number on its side of a small one.
        return min(operands) >= EXACT_INTEGERS
    return dtype not in (np.int32, np.int64) or max(x.reach, *operands) > EXACT_INTEGERS


def _type_call(x: Apply, dtype: DType, of_integers: bool) -> None:
    operands = [reach_of(each) if each.integral else inf for each in x.inputs]
    x.reach = _reach_of_call(x.function, operands)
    is_integer_work = of_integers and dtype.kind in "iu"
    if dtype == np.float64 or (is_integer_work and _needs_its_type(x, dtype, operands)):
        x.element = x.element or dtype.name
    if not x.element or x.function in COMPARISONS:
        return
    own = np.dtype("int64" if x.function == "bits" else x.element)
    x.reach = reach_of_type(own) if own.kind == "u" else min(x.reach, reach_of_type(own))
    x.wide = wide_type(own) if own.kind == "f" or x.reach > EXACT_INTEGERS else None


def _type_constant(x: Constant, of_doubles: bool) -> None:
    if x.integral:
        x.wide = wide_type(x.array.dtype) if reach_of(x) > EXACT_INTEGERS else None
    elif of_doubles:
        with np.errstate(over="ignore"):
            x.wide = None if np.array_equal(x.compact, np.float32(x.compact)) else "float64"


def _carried(x: Value) -> Sequence[Value]:
    """The inputs whose numbers it takes, if it is new. Indices only choose among those."""
    return () if x.name else x.inputs[: {View: 1, Computed: 2}.get(type(x))]


def assign_types(result: Value, dtype: DType, given: DType) -> None:
    """For the values that have no name yet. `result` is of `dtype`, and what is compared or
    rounded on the way is of the type `given`."""
    of_doubles = np.float64 in (dtype, given)
    if not of_doubles and dtype.kind not in "biu" and given.kind not in "biu":
        return
    from_floats: set[Value] = set()
    for x in in_order(result, _carried):
        if not x.integral or from_floats.intersection(_carried(x)):
            from_floats.add(x)  # As in a quantiser, which clips them to its type itself.
        if isinstance(x, Constant):
            _type_constant(x, of_doubles)
        elif isinstance(x, View) and not x.name:
            x.wide = x.inputs[0].wide
        elif isinstance(x, Apply) and not x.name:
            own = given if x.function in COMPARISONS | ROUNDINGS else dtype
            _type_call(x, own, of_integers=not from_floats.intersection(x.inputs))
            from_floats -= {x} if x.function in COMPARISONS else set()
    made = result
    while isinstance(made, View) and not made.name:
        made = made.inputs[0]
    if not made.name:
        made.reach = min(made.reach, reach_of_type(dtype))
