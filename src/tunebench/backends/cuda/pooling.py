"""Max-pool and the mean over an image."""

from collections.abc import Iterator
from dataclasses import replace

from tunebench.backends.base import Candidate
from tunebench.backends.cuda import arrays
from tunebench.backends.cuda.launching import by_block_size, kernel_for, vector_width
from tunebench.devices.launches import Argument, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.ops import Reduce
from tunebench.ir.problem import Problem


def max_pool(op: ops.MaxPool, problem: Problem, target: Target) -> list[Candidate]:
    if any(2 * padding > window for padding, window in zip(op.padding, op.window, strict=True)):
        return []  # The kernel relies on every window holding a real pixel.
    _, height, width, channels = problem.x.shape
    _, out_height, out_width, _ = problem.output.shape
    vector = vector_width(problem, channels)
    count = problem.output.size // vector
    divisors = map(divisor, (channels // vector, out_width, out_height))
    window: Argument = height, width, *op.stride, *op.padding, *divisors
    kernel = kernel_for(
        "max_pool", problem, VECTOR=vector, WINDOW_H=op.window[0], WINDOW_W=op.window[1]
    )
    return by_block_size(
        "window_per_thread", kernel, count, lambda site: (site.x, site.output, count, window)
    )


def mean_pool(op: ops.MeanPool, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, height, width, channels = problem.x.shape
    pixels = replace(problem.x, shape=(batch, height * width, channels))
    return arrays.reduce(Reduce("add", averaged=True), replace(problem, inputs=(pixels,)), target)
