"""Kernels that move or map elements."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from tunebench.backends.base import Candidate
from tunebench.backends.cuda import arrays
from tunebench.backends.cuda.launching import (
    activation_argument,
    by_block_size,
    kernel_for,
    vector_width,
)
from tunebench.backends.cuda.mapping import Source
from tunebench.backends.cuda.scaled import output_argument
from tunebench.devices.launches import ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

STRIP_BYTES = 64
IN_FLIGHT = 2
"""The vectors of a thread, where they are short and more than the card has threads for."""
RESIDENT_THREADS = 2048


class Strips(NamedTuple):
    """The order in which kernels/map.cu takes its vectors."""

    rows: int = 1
    columns: int = 1
    width: int = 1


def strips_of(op: ops.Map, vector: int, widest: int) -> Strips | None:
    """For a map that reads an input which is contiguous along another axis than its last."""
    for load in (x for x in op.steps if isinstance(x, ops.Load) and isinstance(x.source, int)):
        *outer, last = load.access.strides
        if abs(last) > 1 and 1 in outer:
            axis = outer.index(1)
            columns = prod(op.shape[axis + 1 :]) // vector
            width = next(n for n in range(widest, 0, -1) if columns % n == 0)
            return Strips(op.shape[axis], columns, width) if width < columns else None
    return None


def map_in(
    name: str, strips: Strips, in_flight: int, op: ops.Map, problem: Problem
) -> list[Candidate]:
    source = Source(problem, op)
    vector = source.vector_width(op.shape[-1])
    count = problem.output.size // vector
    order = {"ROWS": strips.rows, "COLUMNS": strips.columns, "STRIP": strips.width}
    return by_block_size(
        name,
        kernel_for("map", problem, **source.macros(vector), IN_FLIGHT=in_flight, **order),
        ceil_div(count, in_flight),
        lambda site: (source.argument(site), output_argument(site), count),
    )


def mapped(op: ops.Map, problem: Problem, target: Target) -> list[Candidate]:
    vector = Source(problem, op).vector_width(op.shape[-1])
    plain = map_in("generated", Strips(), 1, op, problem)
    nbytes, vectors = vector * problem.output.element_bytes, problem.output.size // vector
    if strips := strips_of(op, vector, ceil_div(STRIP_BYTES, nbytes)):
        return map_in("strips", strips, 1, op, problem)[:1] + plain
    if nbytes < 16 and vectors >= IN_FLIGHT * RESIDENT_THREADS * target.multiprocessors:
        return map_in("unrolled", Strips(), IN_FLIGHT, op, problem)[:1] + plain
    return plain


def activate(op: ops.Activate, problem: Problem, target: Target) -> list[Candidate]:
    if op.activation == "log_softmax":
        rows = replace(problem.x, shape=(prod(problem.x.shape[:-1]), problem.x.shape[-1], 1))
        by_row = replace(problem, inputs=(rows,))
        return list(arrays.softmax(ops.Softmax(logarithm=True), by_row, target))
    vector = vector_width(problem, problem.x.size)
    count, function = problem.x.size // vector, activation_argument(op.activation)
    kernel = kernel_for("activate", problem, VECTOR=vector)
    return by_block_size(
        "activate", kernel, count, lambda site: (site.x, site.output, count, function)
    )


def soft_cap(op: ops.SoftCap, problem: Problem, target: Target) -> list[Candidate]:
    """As a map of each row, so that one kernel serves every length."""
    rows = prod(problem.x.shape[:-1]), problem.x.shape[-1]
    calls = ops.Call("divide", (0, 1)), ops.Call("tanh", (2,)), ops.Call("multiply", (3, 1))
    spelled = ops.Map(rows[1:], (ops.Load(0, ops.Access((1,))), float(op.cap), *calls))
    x, y = (replace(each, shape=rows) for each in (problem.x, problem.output))
    return mapped(spelled, Problem(spelled, (x,), y, problem.math), target)


def channels_last(op: ops.ChannelsLast, problem: Problem, target: Target) -> list[Candidate]:
    _, channels, height, width = problem.x.shape
    vector = vector_width(problem, op.channels)
    count = problem.output.size // vector
    sizes = count, channels, divisor(op.channels // vector), divisor(height * width)
    kernel = kernel_for("channels_last", problem, VECTOR=vector)
    return by_block_size(
        "pixel_per_thread", kernel, count, lambda site: (site.x, site.output, *sizes)
    )
