"""Pools the tokens of each sentence, padded or packed."""

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import by_block_size, kernel_for, vector_width
from tunebench.devices.launches import Argument, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem


def candidates(op: ops.PoolTokens, problem: Problem, target: Target) -> list[Candidate]:
    if any(layout.element != "int64" for layout in problem.inputs[1:]):
        return []
    _, length, width = problem.x.shape
    vector = vector_width(problem, width)
    outputs = problem.output.size // vector

    def arguments(site: Site) -> tuple[Argument, ...]:
        x, kept, *places = site.inputs
        mask, spans = (None, kept) if op.sequences else (kept, None)
        sizes = outputs, length, op.sequences or 1, divisor(width // vector)
        return x, mask, spans, places[0] if places else None, site.output, *sizes

    kernel = kernel_for("pool_tokens", problem, VECTOR=vector, MODE=op.mode)
    return by_block_size("vector_per_warp", kernel, 32 * outputs, arguments)
