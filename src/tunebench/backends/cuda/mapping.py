"""Writes the `Source` of kernels/source.cuh: a tensor as it is, or a map's steps."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import vector_width
from tunebench.devices.compiler import C_TYPES
from tunebench.devices.launches import Argument, check_indexable
from tunebench.ir.ops import Call, Load, Map, MapStep
from tunebench.ir.precision import WIDE_TYPES
from tunebench.ir.problem import Problem
from tunebench.ir.weights import element_of

MOST_PARTS = 64
"""That one expression chooses among."""


def float_literal(value: float) -> str:
    """By its bits, which also spells infinity."""
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"


def _double(value: float) -> str:
    return f"__longlong_as_double({struct.unpack('Q', struct.pack('d', value))[0]:#x}ull)"


def _loads(steps: Iterable[MapStep]) -> list[Load]:
    return [step for step in steps if isinstance(step, Load)]


def _widest_vector(op: Map) -> int:
    """The maps inside it are computed a whole vector at a time."""
    inner = ((x.source, x.access) for x in _loads(op.steps) if isinstance(x.source, Map))
    return gcd(op.shape[-1], *(gcd(_widest_vector(x), access.alignment) for x, access in inner))


def _are_apart(a: Load, b: Load) -> bool:
    spans = zip(a.access.box or (), b.access.box or (), strict=True)
    return any(end <= other or other_end <= start for (start, end), (other, other_end) in spans)


@dataclass(frozen=True)
class _Writer:
    op: Map
    problem: Problem
    vector: int

    def statements(self, result: str = "{}") -> str:
        """They start from `item`, and from the `place` in it."""
        shape, steps = self.op.shape, self.op.steps
        places = (
            f"i{axis} = place / {prod(shape[axis + 1 :])} % {n}" for axis, n in enumerate(shape)
        )
        inner = (
            _Writer(each, self.problem, self.vector).statements() for each in self.op.inner_maps
        )
        values = [f"m{n} = unstored([&](unsigned place) {{ {x} }})" for n, x in enumerate(inner)]
        values += [f"v{number} = {self._expression(number)}" for number in self._needed()]
        return " ".join(
            [
                f"[[maybe_unused]] const int {', '.join(places)};",
                *(f"const auto {each};" for each in values),
                f"return {result.format(f'v{len(steps) - 1}')};",
            ]
        )

    def _as_floats(self, number: int) -> str:
        is_typed = getattr(self.op.steps[number], "element", None)
        return f"all_as<float>(v{number})" if is_typed else f"v{number}"

    def _expression(self, number: int) -> str:
        if number in self._parts:
            return self._one_of(self._parts[number])
        step = self.op.steps[number]
        if isinstance(step, Call) and step.element:
            kind = C_TYPES[step.element]
            arguments = ", ".join(f"all_as<{kind}>(v{n})" for n in step.arguments)
            return f"each_typed<typed::{step.function}<{kind}>>({arguments})"
        if isinstance(step, Call):
            return f"each<fn::{step.function}>({', '.join(map(self._as_floats, step.arguments))})"
        return (
            self._load(step) if isinstance(step, Load) else f"filled<VECTOR>({float_literal(step)})"
        )

    @cached_property
    def _parts(self) -> dict[int, list[Load]]:
        """By step, those of a concatenation or a roll: a sum of parts with zeros around each."""
        found = dict[int, list[Load]]()
        for number, step in enumerate(self.op.steps):
            if isinstance(step, Load):
                if step.access.box and not step.access.fill and self._is_whole(step):
                    found[number] = [step]
            elif isinstance(step, Call) and step.function == "add" and not step.element:
                first, second = (found.get(each, []) for each in step.arguments)
                if first and second and self._can_join(first, second):
                    found[number] = first + second
        return found

    def _can_join(self, first: list[Load], second: list[Load]) -> bool:
        alike = self._pointer_type(first[0]) == self._pointer_type(second[0])
        few = len(first) + len(second) <= MOST_PARTS
        return alike and few and all(_are_apart(a, b) for a in first for b in second)

    def _needed(self) -> list[int]:
        """The steps to write. One that has parts reads them itself."""
        needed = {len(self.op.steps) - 1}
        for number, step in reversed(list(enumerate(self.op.steps))):
            if number in needed and isinstance(step, Call) and number not in self._parts:
                needed.update(step.arguments)
            elif number in needed and isinstance(step, Load) and step.index is not None:
                needed.add(step.index)
        return sorted(needed)

    def _one_of(self, parts: list[Load]) -> str:
        """One load from the part that has this place, where a sum would load from each."""
        pointers = [f"{self._name(each)} + ({self._index(each)})" for each in parts]
        tests = [self._inside(each.access.box) for each in parts]
        chosen = "".join(f"{test} ? {x} : " for test, x in zip(tests[:-1], pointers, strict=False))
        covered = sum(prod(end - start for start, end in x.access.box or ()) for x in parts)
        inside = "true" if covered == prod(self.op.shape) else " || ".join(tests)
        return f"read_whole({chosen}{pointers[-1]}, {inside})"

    def _pointer_type(self, load: Load) -> object:
        if isinstance(load.source, int):
            return self.problem.inputs[load.source].element
        return load.source

    def _name(self, load: Load) -> str:
        if isinstance(load.source, Map):
            return f"m{self.op.inner_maps.index(load.source)}"
        return f"x{load.source}" if isinstance(load.source, int) else load.source

    def _item_size(self, load: Load) -> int:
        return self.problem.inputs[load.source].item_size if isinstance(load.source, int) else 0

    def _index(self, load: Load) -> str:
        terms = (f"i{axis} * {stride}" for axis, stride in enumerate(load.access.strides) if stride)
        return " + ".join([f"{load.access.origin} + item * {self._item_size(load)}", *terms])

    def _inside(self, box: Iterable[tuple[int, int]] | None) -> str:
        spans = ((n, a, b) for n, (a, b) in enumerate(box or ()) if b - a < self.op.shape[n])
        return f"({' && '.join(f'{a} <= i{n} && i{n} < {b}' for n, a, b in spans) or 'true'})"

    def _is_whole(self, load: Load) -> bool:
        aligned = gcd(load.access.alignment, self._item_size(load)) % self.vector == 0
        return aligned and load.index is None and not load.element

    def _load(self, load: Load) -> str:
        access, name, index = load.access, self._name(load), self._index(load)
        if self._is_whole(load):
            outside = f"{self._inside(access.box)}, {float_literal(access.fill)}"
            return f"read_whole({name} + ({index}), {outside})"
        *outer, stride = access.strides
        alignment = gcd(access.origin, self._item_size(load), access.choice_stride, *outer)
        whole = alignment % self.vector == 0 and stride == 1 and self._shares_its_row(load)
        read, look_up, shape = "read", "look_up", f"{stride}, {int(whole)}"
        if load.element:
            read, look_up, shape = "read_as", "look_up_as", f"{C_TYPES[load.element]}, {stride}"
        if load.index is not None:
            rows = f"{access.choices}, {access.choice_stride}"
            return f"{look_up}<{shape}, {rows}>({name}, {index}, {self._as_floats(load.index)})"
        if not access.box:
            return f"{read}<{shape}>({name}, {index})"
        *around, (start, end) = access.box
        span = f"{start} - i{len(around)}, {self._inside(around)} ? {end} - i{len(around)} : 0"
        outside = _double(access.fill) if load.element else float_literal(access.fill)
        return f"{read}<{shape}>({name}, {index}, {span}, {outside})"

    def _shares_its_row(self, load: Load) -> bool:
        """Whether neighbours along the last axis are sure to look up the same row."""
        if load.index is None:
            return True
        index = self.op.steps[load.index]
        if not isinstance(index, Load) or index.index is not None:
            return False
        return not (index.access.strides[-1] or index.access.box)


@dataclass(frozen=True)
class Source:
    """What a kernel reads of a problem's inputs: the result of a map, or else the first of them."""

    problem: Problem
    op: Map | None = None

    @property
    def _weights(self) -> list[str]:
        loads = _loads(step for each in self.op.maps for step in each.steps) if self.op else []
        return sorted({load.source for load in loads if isinstance(load.source, str)})

    def vector_width(self, length: int) -> int:
        """The widest that it can give, of rows of this length."""
        return vector_width(self.problem, gcd(length, _widest_vector(self.op) if self.op else 0))

    def macros(self, vector: int) -> dict[str, int | str]:
        types = (C_TYPES[layout.element] for layout in self.problem.inputs)
        inputs = [f"const {kind}* x{number};" for number, kind in enumerate(types)]
        tables = (f"const {C_TYPES[element_of(name)]}* {name};" for name in self._weights)
        members = " ".join([*inputs, *tables])
        return {"VECTOR": vector, "SOURCES": members, "STEPS": self._statements(vector)}

    def _statements(self, vector: int) -> str:
        if not self.op:
            return "return load<VECTOR>(x0 + at);"
        size = prod(self.op.shape)
        start = (
            f"[[maybe_unused]] const int item = at / {size}; const unsigned place = at % {size};"
        )
        is_typed = self.op.is_typed or self.problem.output.element in WIDE_TYPES
        writer = _Writer(self.op, self.problem, vector)
        return f"{start} {writer.statements('stored_as<OUT>({})' if is_typed else '{}')}"

    def argument(self, site: Site) -> Argument:
        for name in self._weights:
            check_indexable("The table", site.weights[name].shape)
        return *site.inputs, *map(site.weight, self._weights)
