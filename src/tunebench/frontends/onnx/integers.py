"""Shows that a model's integer arithmetic comes out right in float32, from each value's range.

A result may be beyond the exact integers, so long as nothing is computed from it: it is then
rounded once, just as a cast to float rounds it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, inf, isfinite
from typing import Any

import numpy as np

from tunebench.ir.precision import EXACT_INTEGERS
from tunebench.ir.values import Apply, Computed, Constant, Declined, Value, View, in_order

BOUNDS = [EXACT_INTEGERS >> n for n in range(20)]
"""What an input of 32 or 64 bits may be held to. A model that needs under 32 is declined."""
ARITHMETIC, COMPARISONS = ("add", "subtract", "multiply"), ("less", "less_equal", "equal")


@dataclass(frozen=True)
class Range:
    low: float = -inf
    high: float = inf
    rounded: bool = False
    """Whether float32 may hold a neighbour of the true integer."""

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    def settled(self) -> "Range":
        """Exact again, if it is small."""
        return Range(self.low, self.high, self.rounded and self.reach > EXACT_INTEGERS)


def _either(*ranges: Range) -> Range:
    low, high = min(x.low for x in ranges), max(x.high for x in ranges)
    return Range(low, high, any(x.rounded for x in ranges))


def _of_constant(x: Constant) -> Range:
    values = x.compact.astype(np.float64)
    if not values.size or np.isnan(values).any():
        return Range()
    return Range(float(values.min()), float(values.max()), x.integral).settled()


def _of_type(dtype: np.dtype[Any]) -> Range:
    return Range(0, 1) if dtype.kind == "b" else Range(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _is_safe(function: str, operands: Sequence[Range]) -> bool:
    if not any(x.rounded for x in operands):
        return True
    if function in COMPARISONS:  # Rounding keeps a large number on its side of a small one.
        return any(x.reach < EXACT_INTEGERS for x in operands)
    return function not in ARITHMETIC


def _of_call(function: str, operands: Sequence[Range], in_integers: bool) -> Range:
    if function in ("where", "concat"):
        return _either(*operands[-2:])
    rounds = function in ARITHMETIC or any(x.rounded for x in operands)
    return Range(*_ends(function, operands), in_integers and rounds).settled()


def _ends(function: str, ranges: Sequence[Range]) -> tuple[float, float]:
    match function, ranges:
        case "add", [a, b]:
            return a.low + b.low, a.high + b.high
        case "subtract", [a, b]:
            return a.low - b.high, a.high - b.low
        case "multiply", [a, b]:
            corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
            return min(corners), max(corners)
        case "divide", [a, b] if b.low > 0:
            return _ends("multiply", [a, Range(1 / b.high, 1 / b.low)])
        case "maximum", [a, b]:
            return max(a.low, b.low), max(a.high, b.high)
        case "minimum", [a, b]:
            return min(a.low, b.low), min(a.high, b.high)
        case (("abs" | "relu"), [a]):
            return 0, a.reach
        case (("floor" | "trunc" | "rint"), [a]) if isfinite(a.reach):
            return floor(a.low), ceil(a.high)
        case (("floor" | "trunc" | "rint"), [a]):
            return a.low - 1, a.high + 1
        case (("sin" | "cos" | "tanh" | "erf" | "sigmoid"), _):
            return -1, 1
    return (0, 1) if function in COMPARISONS else (-inf, inf)


class IntegerWork:
    """What a model computes in integers. The translation fills it in."""

    def __init__(self) -> None:
        self.inputs: dict[Value, np.dtype[Any]] = {}
        self.operators: dict[Value, str] = {}
        """The operator behind each value that it computes from integers."""
        self.in_32_bits: dict[Value, str] = {}

    def bounds(self, outputs: Sequence[Value]) -> dict[Value, int]:
        """For each wide input, how far from 0 it may lie for `outputs` to be right."""
        wanted = in_order(Value(shape=(), inputs=tuple(outputs)))
        checked = tuple(x for x in wanted if x in self.operators or x in self.in_32_bits)
        root = Value(shape=(), inputs=checked)
        order = in_order(root, lambda x: () if isinstance(x, Computed) else x.inputs)
        fixed: dict[Value, Range] = {x: _of_constant(x) for x in order if isinstance(x, Constant)}
        fixed |= {x: _of_type(dtype) for x, dtype in self.inputs.items()}
        wide = [x for x, dtype in self.inputs.items() if dtype.itemsize >= 4]

        def fault(bounds: Mapping[Value, int]) -> str | None:
            return self._fault(order, fixed | {x: Range(-n, n - 1) for x, n in bounds.items()})

        if operator := fault(dict.fromkeys(wide, BOUNDS[-1])):
            raise Declined(f"{operator} with an integer that may be beyond {EXACT_INTEGERS:,}")
        bounds = next(each for n in BOUNDS if not fault(each := dict.fromkeys(wide, n)))
        for x in wide:  # Token ids need not suffer for a mask that is summed.
            bounds[x] = next(n for n in BOUNDS if not fault(bounds | {x: n}))
        return bounds

    def _fault(self, order: Sequence[Value], ranges: dict[Value, Range]) -> str | None:
        """The first operator that may go wrong."""
        for value in order:
            operator = self.operators.get(value)
            if isinstance(value, Apply):
                operands = [ranges[x] for x in value.inputs]
                function = "concat" if operator == "Concat" else value.function
                if operator and not _is_safe(function, operands):
                    return operator
                ranges[value] = _of_call(function, operands, in_integers=bool(operator))
            elif isinstance(value, View):
                fill = [Range(value.access.fill, value.access.fill, True).settled()]
                ranges[value] = _either(ranges[value.inputs[0]], *fill * bool(value.access.box))
            reach, operator = ranges.setdefault(value, Range()).reach, self.in_32_bits.get(value)
            # A cast from a float that does not fit is undefined, so nothing can rest on it.
            if operator and reach >= 1 << 31 and (reach < inf or operator in ("Mul", "Pow")):
                return operator
        return None
