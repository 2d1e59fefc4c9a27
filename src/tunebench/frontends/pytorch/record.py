"""What an export knows beyond its graph. It is kept in the ONNX file's metadata."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import msgspec

from tunebench.errors import FormatVersionError, WeightsFileError
from tunebench.frontends.onnx.formulas import value_of

KEY = "tunebench.export"
FORMAT_VERSION = 1
BATCH = "batch"


@dataclass(frozen=True)
class ExportRecord:
    format_version: int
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
        return condition in map(not_one, sizes) or bool(value_of(_parsed(condition), sizes))
    except (ArithmeticError, ValueError):
        return False


@cache
def _parsed(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body
