"""Evaluates arithmetic on sizes, such as `past + 1` or `height % 2 == 0`.

It comes from a file, so it is never run as Python.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
_MATH = math.floor, math.ceil, math.trunc, math.sqrt, math.log2
FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (min, max, abs, round, int, float, *_MATH)
}


def names_in(formula: ast.expr) -> list[str]:
    """Those of sizes, and not of functions."""
    parts = list(ast.walk(formula))
    called = {x for each in parts if isinstance(each, ast.Call) for x in ast.walk(each.func)}
    return [x.id for x in parts if isinstance(x, ast.Name) and x not in called]


def value_of(formula: ast.expr, sizes: Mapping[str, int]) -> Any:
    """Raises `KeyError` at a name with no size, and at anything but arithmetic."""
    match formula:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(kind, operand):
            return OPERATORS[type(kind)](value_of(operand, sizes))
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            return OPERATORS[type(kind)](value_of(left, sizes), value_of(right, sizes))
        case ast.BoolOp(kind, operands):
            return OPERATORS[type(kind)]([value_of(each, sizes) for each in operands])
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            function = FUNCTIONS[name.lower().rpartition("sym_")[2]]  # `Max`, or `torch.sym_max`.
            return function(*(value_of(each, sizes) for each in operands))
    raise KeyError(ast.unparse(formula))
