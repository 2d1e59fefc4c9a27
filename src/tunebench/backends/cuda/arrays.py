"""Reductions, pools, softmax and resampling."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf, log2

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import (
    SECTOR_BYTES,
    by_block_size,
    covering,
    kernel_for,
    lanes_holding,
    one_launch,
    vector_width,
)
from tunebench.backends.cuda.mapping import Source
from tunebench.backends.cuda.scaled import output_argument
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

NEUTRAL = {"add": 0.0, "multiply": 1.0, "maximum": -inf, "minimum": inf}
LANES = (1, 8, 32, 256, 1024)
SOFTMAX_PIECES = 4
"""The vectors of a row that a thread holds."""
BUSY_THREADS = 1024
"""A multiprocessor with this many has enough loads in flight."""


def lanes_for(outputs: int, length: int, width: int, target: Target) -> list[int]:
    """Threads that might share one output: enough to fill the card, and to read side by side."""
    filling = max(BUSY_THREADS * target.multiprocessors / outputs, 32 / width)
    wanted = max(1, min(filling, length / 4))
    return sorted(LANES, key=lambda lanes: abs(log2(lanes / wanted)))[:3]


def sharing(outputs: int, lanes: int) -> Geometry:
    return covering(outputs * lanes, max(lanes, 128), shared_bytes=lanes // 32 * 4)


def _neutral_and_scale(op: ops.Reduce, length: int) -> tuple[float, float]:
    return NEUTRAL[op.function], 1 / length if op.averaged else 1.0


def reduce_columns(
    vectors: int, threads: int, op: ops.Reduce, problem: Problem, source: Source
) -> Candidate:
    """With a block for each slice of so many vectors."""
    batch, length, width = problem.x.shape
    vector = source.vector_width(width)
    slices = ceil_div(width // vector, vectors)
    sizes = length, width // vector, vectors, divisor(slices), *_neutral_and_scale(op, length)
    return one_launch(
        f"columns_v{vectors}_t{threads}",
        kernel_for("reduce_columns", problem, **source.macros(vector), FUNCTION=op.function),
        partial(Geometry, (batch * slices,), threads, 4 * vector * threads),
        lambda site: (source.argument(site), site.output, *sizes),
    )


def reduce(
    op: ops.Reduce, problem: Problem, target: Target, given: Source | None = None
) -> Iterator[Candidate]:
    """`given` is what it reads, if that is not the problem's input."""
    (_, length, width), source = problem.x.shape, given or Source(problem)
    vector = source.vector_width(width)
    outputs, vectors = problem.output.size // vector, width // vector
    shared_by = lanes_for(outputs, length, vectors, target)
    narrowest = ceil_div(SECTOR_BYTES, vector * problem.x.element_bytes)
    if shared_by[0] > 1 and vectors >= narrowest:
        part = max(narrowest, min(32, lanes_holding(outputs, 2 * target.multiprocessors)))
        threads = max(128, min(1024, lanes_holding(part * length, 4)))
        yield reduce_columns(part, threads, op, problem, source)
    sizes = outputs, length, divisor(vectors), *_neutral_and_scale(op, length)
    for lanes in shared_by:
        yield one_launch(
            f"shuffle_l{lanes}",
            kernel_for(
                "reduce", problem, **source.macros(vector), LANES=lanes, FUNCTION=op.function
            ),
            partial(sharing, outputs, lanes),
            lambda site: (source.argument(site), site.output, *sizes),
        )


def max_pool(op: ops.MaxPool, problem: Problem, target: Target) -> list[Candidate]:
    if any(2 * padding > window for padding, window in zip(op.padding, op.window, strict=True)):
        return []  # The kernel relies on every window holding a real pixel.
    _, height, width, channels = problem.x.shape
    _, out_height, out_width, _ = problem.output.shape
    vector = vector_width(problem, channels)
    count = problem.output.size // vector
    divisors = map(divisor, (channels // vector, out_width, out_height))
    window: Argument = height, width, *op.stride, *op.padding, *divisors
    sizes = {"VECTOR": vector, "WINDOW_H": op.window[0], "WINDOW_W": op.window[1]}
    kernel = kernel_for("max_pool", problem, **sizes)
    return by_block_size(
        "window_per_thread",
        kernel,
        count,
        lambda site: (site.x, output_argument(site), count, window),
    )


def mean_pool(op: ops.MeanPool, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, height, width, channels = problem.x.shape
    pixels = replace(problem.x, shape=(batch, height * width, channels))
    return reduce(ops.Reduce("add", averaged=True), replace(problem, inputs=(pixels,)), target)


def _softmax_of_rows(op: ops.Softmax, problem: Problem) -> Iterator[Candidate]:
    rows, length, _ = problem.x.shape
    vector = vector_width(problem, length)
    if (lanes := lanes_holding(length // vector, SOFTMAX_PIECES)) <= LANES[-1]:
        lanes = lanes if lanes <= 32 else max(lanes, 128)  # More than a warp must be the block.
        sizes = {"VECTOR": vector, "LANES": lanes, "PIECES": ceil_div(length // vector, lanes)}
        yield one_launch(
            f"in_registers_l{lanes}",
            kernel_for("softmax_rows", problem, **sizes, LOGARITHM=op.logarithm),
            partial(sharing, rows, lanes),
            lambda site: (site.x, site.output, rows, length),
        )


def softmax(op: ops.Softmax, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, length, width = problem.x.shape
    if width == 1:
        yield from _softmax_of_rows(op, problem)
    for lanes in lanes_for(batch * width, length, width, target):
        yield one_launch(
            f"three_pass_l{lanes}",
            kernel_for("softmax", problem, LANES=lanes, LOGARITHM=op.logarithm),
            partial(sharing, batch * width, lanes),
            lambda site: (site.x, site.output, batch * width, length, divisor(width)),
        )


def resample(op: ops.Resample, problem: Problem, target: Target) -> list[Candidate]:
    _, length, width = problem.x.shape
    vector = vector_width(problem, width)
    count = problem.output.size // vector

    def arguments(site: Site) -> tuple[Argument, ...]:
        places = site.constant("whole places", lambda: site.weights["places"].astype(np.int32))
        sizes = count, length, divisor(width // vector), divisor(op.length)
        return site.x, site.output, places, site.weight("shares"), *sizes

    kernel = kernel_for("resample", problem, VECTOR=vector, TAPS=op.taps, FUNCTION=op.function)
    return by_block_size("row_per_thread", kernel, count, arguments)
