"""Launches kernels/squeeze_excite.cu."""

from collections.abc import Iterator
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, vector_width
from tunebench.backends.cuda.mapping import float_literal
from tunebench.backends.cuda.two_passes import TwoPasses
from tunebench.devices.base import Buffer
from tunebench.devices.launches import Argument, round_up
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.precision import Array, converted, zero_padded
from tunebench.ir.problem import Problem


def _statements(function: ops.Function) -> str:
    def expression(step: ops.Call | float) -> str:
        if isinstance(step, ops.Call):
            return f"fn::{step.function}({', '.join(f'v{n}' for n in step.arguments)})"
        return float_literal(step)

    values = (f"const float v{n} = {expression(step)};" for n, step in enumerate(function, 1))
    return " ".join([*values, f"return v{len(function)}"])


def passes_of(op: ops.SqueezeExcite, problem: Problem) -> TwoPasses:
    vector = vector_width(problem, problem.x.shape[-1])
    pitch = round_up(op.hidden, vector)

    def members(site: Site) -> tuple[Argument, ...]:
        def transposed(name: str, added: int) -> Buffer:
            def make() -> Array:
                padded = zero_padded(site.weights[name].T, ((0, 0), (0, added)))
                return converted(padded, problem.x.element)

            return site.constant((name, pitch), make)

        matrices = transposed("squeeze", pitch - op.hidden), transposed("excite", 0)
        biases = site.weight("squeeze_bias"), site.weight("excite_bias")
        return site.x, site.second_input, site.output, *matrices, *biases, op.hidden

    functions = {"BETWEEN": _statements(op.between), "GATE": _statements(op.gate)}
    epilogue = {"RESIDUAL": len(problem.inputs) > 1, "ACTIVATION": op.activation}
    kernel = partial(kernel_for, "squeeze_excite", problem, VECTOR=vector, **functions, **epilogue)
    return TwoPasses(
        problem, kernel, vector, vector, lambda _: pitch, members, weights_a_channel=pitch
    )


def candidates(op: ops.SqueezeExcite, problem: Problem, target: Target) -> Iterator[Candidate]:
    return passes_of(op, problem).candidates(target)
