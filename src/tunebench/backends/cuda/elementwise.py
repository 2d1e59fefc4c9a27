"""Kernels that move or map elements."""

from dataclasses import replace
from math import prod

from tunebench.backends.base import Candidate
from tunebench.backends.cuda import arrays, mapping
from tunebench.backends.cuda.launching import (
    activation_argument,
    by_block_size,
    kernel_for,
    vector_width,
)
from tunebench.devices.launches import divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem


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
    return mapping.candidates(spelled, Problem(spelled, (x,), y, problem.math), target)


def channels_last(op: ops.ChannelsLast, problem: Problem, target: Target) -> list[Candidate]:
    _, channels, height, width = problem.x.shape
    vector = vector_width(problem, op.channels)
    count = problem.output.size // vector
    sizes = count, channels, divisor(op.channels // vector), divisor(height * width)
    kernel = kernel_for("channels_last", problem, VECTOR=vector)
    return by_block_size(
        "pixel_per_thread", kernel, count, lambda site: (site.x, site.output, *sizes)
    )
