"""Writes the body of kernels/map.cu for a chain of elementwise steps."""

import struct
from dataclasses import dataclass
from math import prod

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import KERNELS, by_block_size, vector_width
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.launches import Argument, check_indexable
from tunebench.devices.tiers import Target
from tunebench.ir.ops import Call, Load, Map, MapStep
from tunebench.ir.precision import WIDE_TYPES
from tunebench.ir.problem import Problem
from tunebench.ir.weights import element_of


def float_literal(value: float) -> str:
    """By its bits, which also spells infinity."""
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"


def _double(value: float) -> str:
    return f"__longlong_as_double({struct.unpack('Q', struct.pack('d', value))[0]:#x}ull)"


@dataclass(frozen=True)
class _Writer:
    op: Map
    problem: Problem
    vector: int

    @property
    def weights(self) -> list[str]:
        sources = (step.source for step in self.op.steps if isinstance(step, Load))
        return sorted({source for source in sources if isinstance(source, str)})

    def parameters(self) -> str:
        types = (C_TYPES[layout.element] for layout in self.problem.inputs)
        inputs = [f"const {kind}* x{number}" for number, kind in enumerate(types)]
        tables = (f"const {C_TYPES[element_of(w)]}* __restrict__ {w}" for w in self.weights)
        return ", ".join([*inputs, *tables])

    def statements(self) -> str:
        shape, steps = self.op.shape, self.op.steps
        places = [f"item = at / {prod(shape)}"]
        places += [
            f"i{axis} = at / {prod(shape[axis + 1 :])} % {n}" for axis, n in enumerate(shape)
        ]
        values = [f"v{number} = {self._expression(step)}" for number, step in enumerate(steps)]
        last, head = len(steps) - 1, f"[[maybe_unused]] const int {', '.join(places)};"
        if not self.op.is_typed and self.problem.output.element not in WIDE_TYPES:
            return f"{head} const Values {', '.join(values)}, result = v{last};"
        values.append(f"result = stored_as<OUT>(v{last})")
        return " ".join([head, *(f"const auto {each};" for each in values)])

    def _as_floats(self, number: int) -> str:
        is_typed = getattr(self.op.steps[number], "element", None)
        return f"all_as<float>(v{number})" if is_typed else f"v{number}"

    def _expression(self, step: MapStep) -> str:
        if isinstance(step, Call) and step.element:
            kind = C_TYPES[step.element]
            arguments = ", ".join(f"all_as<{kind}>(v{n})" for n in step.arguments)
            return f"each_typed<typed::{step.function}<{kind}>>({arguments})"
        if isinstance(step, Call):
            return f"each<fn::{step.function}>({', '.join(map(self._as_floats, step.arguments))})"
        return (
            self._load(step) if isinstance(step, Load) else f"filled<VECTOR>({float_literal(step)})"
        )

    def _load(self, load: Load) -> str:
        access, is_input = load.access, isinstance(load.source, int)
        item = self.problem.inputs[load.source].item_size if isinstance(load.source, int) else 0
        starts = [start for start, _ in access.box] if access.box else [0] * len(access.strides)
        origin = access.offset - sum(a * b for a, b in zip(starts, access.strides, strict=True))
        terms = [f"i{axis} * {stride}" for axis, stride in enumerate(access.strides) if stride]
        at = " + ".join([f"{origin} + item * {item}", *terms])
        place = f"{'x' * is_input}{load.source}, {at}"
        *outer, stride = access.strides
        aligned = all(n % self.vector == 0 for n in (origin, item, access.choice_stride, *outer))
        shape = f"{stride}, {int(aligned and stride == 1 and self._shares_its_row(load))}"
        read, look_up = "read", "look_up"
        if load.element:
            read, look_up, shape = "read_as", "look_up_as", f"{C_TYPES[load.element]}, {stride}"
        if load.index is not None:
            rows = f"{access.choices}, {access.choice_stride}"
            return f"{look_up}<{shape}, {rows}>({place}, {self._as_floats(load.index)})"
        if not access.box:
            return f"{read}<{shape}>({place})"
        *around, (start, end) = access.box
        inside = "".join(
            f"{a} <= i{axis} && i{axis} < {b} && " for axis, (a, b) in enumerate(around)
        )
        span = f"{start} - i{len(around)}, {inside}true ? {end} - i{len(around)} : 0"
        outside = _double(access.fill) if load.element else float_literal(access.fill)
        return f"{read}<{shape}>({place}, {span}, {outside})"

    def _shares_its_row(self, load: Load) -> bool:
        """Whether neighbours along the last axis are sure to look up the same row."""
        if load.index is None:
            return True
        index = self.op.steps[load.index]
        if not isinstance(index, Load) or index.index is not None:
            return False
        return not (index.access.strides[-1] or index.access.box)


def candidates(op: Map, problem: Problem, target: Target) -> list[Candidate]:
    writer = _Writer(op, problem, vector_width(problem, op.shape[-1]))
    count = problem.output.size // writer.vector

    def arguments(site: Site) -> tuple[Argument, ...]:
        for name in writer.weights:
            check_indexable("The table", site.weights[name].shape)
        return site.output, count, *site.inputs, *map(site.weight, writer.weights)

    kernel = Kernel.of(
        KERNELS / "map.cu",
        OUT=C_TYPES[problem.output.element],
        VECTOR=writer.vector,
        SOURCES=writer.parameters(),
        STEPS=writer.statements(),
    )
    return by_block_size("generated", kernel, count, arguments)
