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
from tunebench.ir.problem import Problem


def _literal(value: float) -> str:
    """By its bits, which also spells infinity."""
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"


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
        types = (C_TYPES.get(layout.element, "long long") for layout in self.problem.inputs)
        inputs = [f"const {kind}* x{number}" for number, kind in enumerate(types)]
        return ", ".join([*inputs, *(f"const float* __restrict__ {name}" for name in self.weights)])

    def statements(self) -> str:
        shape, steps = self.op.shape, self.op.steps
        places = [f"item = at / {prod(shape)}"]
        places += [
            f"i{axis} = at / {prod(shape[axis + 1 :])} % {n}" for axis, n in enumerate(shape)
        ]
        values = [f"v{number} = {self._expression(step)}" for number, step in enumerate(steps)]
        values.append(f"result = v{len(steps) - 1}")
        return f"[[maybe_unused]] const int {', '.join(places)}; const Values {', '.join(values)};"

    def _expression(self, step: MapStep) -> str:
        if isinstance(step, Call):
            return f"each<fn::{step.function}>({', '.join(f'v{n}' for n in step.arguments)})"
        return self._load(step) if isinstance(step, Load) else f"filled<VECTOR>({_literal(step)})"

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
        if load.index is not None:
            rows = f"{access.choices}, {access.choice_stride}"
            return f"look_up<{shape}, {rows}>({place}, v{load.index})"
        if not access.box:
            return f"read<{shape}>({place})"
        *around, (start, end) = access.box
        inside = "".join(
            f"{a} <= i{axis} && i{axis} < {b} && " for axis, (a, b) in enumerate(around)
        )
        span = f"{start} - i{len(around)}, {inside}true ? {end} - i{len(around)} : 0"
        return f"read<{shape}>({place}, {span}, {_literal(access.fill)})"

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
