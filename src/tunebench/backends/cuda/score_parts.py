"""Splits the score of a `StridedAttention` into the parts of kernels/attention_strided.cuh.

Most scores are a scaled product plus a position bias and a padding mask. Taken apart, these cost
one load and one addition, where the steps as they stand would cost many of each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import e, inf, log2, prod

import numpy as np

from tunebench.backends.base import Site
from tunebench.backends.cuda.flash_attention import Rows, Scoring
from tunebench.backends.cuda.mapping import float_literal
from tunebench.devices.compiler import C_TYPES
from tunebench.devices.launches import Argument, check_indexable, round_up
from tunebench.ir.ops import Call, Load, MapStep, Shape, StridedAttention, Weights
from tunebench.ir.ops.elementwise import strided
from tunebench.ir.precision import ELEMENT_BYTES, Array, ElementType
from tunebench.ir.problem import Problem

BAND = 16
"""The queries of a warp."""
LARGEST_TABLE = 1 << 25
"""In elements. Constants along different axes can make a table far larger than themselves."""
TABLE_ELEMENT: ElementType = "float32"


def read(load: Load, site: Site) -> Rows:
    """An operand or a term, where it lies."""
    offset, strides = load.access.offset, load.access.strides[:-1]
    if isinstance(source := load.source, int):
        return Rows(site.inputs[source], offset, (site.problem.inputs[source].item_size, *strides))
    assert isinstance(source, str)
    check_indexable("The bias", site.weights[source].shape)
    return Rows(site.weight(source), offset, (0, *strides))


@dataclass(frozen=True)
class Table:
    """The sum of a score's constant biases, in the order of `TableTile`."""

    op: StridedAttention
    loads: tuple[Load, ...]
    tile_keys: int
    element: ElementType

    @property
    def shape(self) -> Shape:
        """It has only the axes along which a bias varies, and is padded to whole tiles."""
        *outer, length = self.op.axes
        varies = (any(x.access.strides[axis] for x in self.loads) for axis in range(len(outer)))
        kept = (size if each else 1 for size, each in zip(outer, varies, strict=True))
        return *kept, round_up(length, BAND), round_up(self.op.keys, self.tile_keys)

    def _values(self, weights: Weights) -> Array:
        shape = *self.shape[:-2], self.op.axes[-1], self.op.keys
        biases = (strided(weights[str(x.source)][None], x.access, shape)[0] for x in self.loads)
        table = np.zeros(self.shape, np.float32)
        table[..., self.op.keys :] = -inf
        with np.errstate(over="ignore", invalid="ignore"):
            total = sum(biases, np.zeros(shape, np.float32))
            table[..., : shape[-2], : shape[-1]] = np.maximum(total * log2(e), total - 1e30)
        # A lane's 16 bytes hold its two rows by two columns, of each of `run` groups of 8 keys.
        run = 4 // ELEMENT_BYTES[self.element]
        split = table.reshape(-1, 2, 8, self.shape[-1] // (8 * run), run, 4, 2)
        return np.ascontiguousarray(split.transpose(0, 3, 2, 5, 4, 1, 6), self.element)

    def rows(self, site: Site) -> Rows:
        shape = self.shape
        label = "table", shape, self.element
        strides = (prod(shape[n + 1 :]) * (size > 1) for n, size in enumerate(shape[:-1]))
        return Rows(site.constant(label, partial(self._values, site.weights)), 0, (0, *strides))


@dataclass(frozen=True)
class _Steps:
    """A score's steps, by their numbers. 0 is the product."""

    op: StridedAttention

    def __getitem__(self, number: int) -> MapStep | None:
        return self.op.score[number - 1] if number else None

    def addends(self, number: int) -> Iterator[int]:
        if isinstance(step := self[number], Call) and step.function == "add":
            for each in step.arguments:
                yield from self.addends(each)
        else:
            yield number

    def behind(self, numbers: Sequence[int]) -> list[int]:
        """These, and all that they are computed from."""
        calls = [x for n in numbers if isinstance(x := self[n], Call)]
        return sorted({*numbers, *(n for x in calls for n in self.behind(x.arguments))})

    def loads(self, numbers: Sequence[int]) -> list[Load]:
        return [x for n in self.behind(numbers) if isinstance(x := self[n], Load)]

    def is_by_key(self, number: int) -> bool:
        """Whether it is the same for all the queries of a head."""
        by_query = any(x.access.strides[-2] for x in self.loads([number]))
        return not by_query and 0 not in self.behind([number])

    def is_constant(self, number: int) -> bool:
        return isinstance(step := self[number], Load) and isinstance(step.source, str)

    def factor(self, number: int) -> float | None:
        """If it is only the product times a positive number."""
        if isinstance(step := self[number], Call) and step.function == "multiply":
            for a, b in (step.arguments, step.arguments[::-1]):
                if isinstance(by := self[b], float) and 0 < by < inf and (inner := self.factor(a)):
                    return inner * by
        return None if number else 1.0

    def statements(self, addends: Sequence[int], terms: list[Load], problem: Problem) -> str:
        """Their sum as `result`."""

        def expression(step: MapStep | None) -> str:
            if step is None:
                return "product"
            if isinstance(step, Call):
                return f"fn::{step.function}({', '.join(f'v{n}' for n in step.arguments)})"
            if not isinstance(step, Load):
                return float_literal(step)
            source, (*_, down, across) = step.source, step.access.strides
            kind = C_TYPES[problem.inputs[source].element] if isinstance(source, int) else "float"
            return f"term<{terms.index(step)}, {kind}, {int(down != 0)}, {across}>(query, key)"

        values = ", ".join(f"v{n} = {expression(self[n])}" for n in self.behind(addends))
        return f"const float {values}, result = {' + '.join(f'v{n}' for n in addends)};"


def scoring(op: StridedAttention, problem: Problem, tile_keys: int | None) -> Scoring:
    """With a table only for a kernel that has tiles of keys on the tensor cores."""
    steps = _Steps(op)
    addends = list(steps.addends(len(op.score)))
    by_key = [n for n in addends if steps.is_by_key(n)]
    rest, table = [n for n in addends if n not in by_key], None
    if tile_keys and (constants := [n for n in rest if steps.is_constant(n)]):
        whole = Table(op, tuple(steps.loads(constants)), tile_keys, TABLE_ELEMENT)
        if prod(whole.shape) <= LARGEST_TABLE:
            rest, table = [n for n in rest if n not in constants], whole
    factor = steps.factor(rest[0]) if len(rest) == 1 else None
    terms = steps.loads(rest + by_key)

    defines: dict[str, int | str] = {"STRIDED": True, "ZERO_IF_UNDEFINED": op.zero_if_undefined}
    defines["TERMS"] = len(terms) + bool(table)
    if not factor:
        defines["SCORE"] = steps.statements(rest, terms, problem)
    if by_key:
        defines["KEY_BIAS"] = steps.statements(by_key, terms, problem)
    if table:
        defines["TABLE"] = C_TYPES[table.element]

    def arguments(site: Site) -> Iterator[Argument]:
        yield from (read(term, site).argument for term in terms)
        if table:
            yield table.rows(site).argument

    roomy = not (table or steps.loads(rest))
    return Scoring(defines, log2(e) * (factor or 1), arguments, roomy)
