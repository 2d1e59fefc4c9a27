"""What an export knows beyond its graph. It is kept in the ONNX file's metadata."""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from tunebench.errors import FormatVersionError, WeightsFileError

KEY = "tunebench.export"
FORMAT_VERSION = 1
BATCH = "batch"

_OPERATORS: dict[type, Callable[..., Any]] = {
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
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (min, max, abs, round, int, float, *_MATH)
}


@dataclass(frozen=True)
class ExportRecord:
    format_version: int
    identity: str
    """A hash of the traced program and its weights."""
    usual_sizes: dict[str, int]
    """Of each dynamic dimension, in the example."""
    conditions: tuple[str, ...]
    """On the sizes, such as `height % 2 == 0`. The trace has only the branches that they take."""
    any_batch: bool
    """Whether the conditions leave the batch free."""

    @classmethod
    def parse(cls, text: str, origin: str) -> "ExportRecord":
        try:
            if (version := msgspec.json.decode(text)["format_version"]) > FORMAT_VERSION:
                raise FormatVersionError(origin, version, FORMAT_VERSION)
            record = msgspec.json.decode(text, type=cls)
            for each in record.conditions:
                _holds(each, record.usual_sizes)
        except (msgspec.MsgspecError, SyntaxError, LookupError, TypeError, RecursionError) as error:
            raise WeightsFileError(
                f"{origin} has damaged metadata under {KEY} ({error}). Export it again."
            ) from error
        return record


def broken_condition(conditions: Iterable[str], sizes: Mapping[str, int]) -> str | None:
    """The first that these sizes do not meet.

    A trace assumes sizes of 2 or more. So 1 counts as 2, unless a condition excludes it by name.
    """
    traced = {name: max(size, 2) for name, size in sizes.items()}
    excluded = {not_one(name) for name, size in sizes.items() if size == 1}
    return next((x for x in conditions if x in excluded or not _holds(x, traced)), None)


def not_one(dimension: str) -> str:
    return f"{dimension} is not 1"


def _holds(condition: str, sizes: Mapping[str, int]) -> bool:
    try:
        return condition in map(not_one, sizes) or bool(_value(_parsed(condition), sizes))
    except (ArithmeticError, ValueError):
        return False


@cache
def _parsed(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    """A file's text is never run as Python, so this knows arithmetic and nothing else."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.BoolOp(op, operands):
            return _OPERATORS[type(op)]([_value(each, sizes) for each in operands])
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            function = _FUNCTIONS[name.rpartition("sym_")[2]]  # As in `torch.sym_max`.
            return function(*(_value(each, sizes) for each in operands))
    raise SyntaxError(f"{ast.unparse(node)} is not arithmetic")
