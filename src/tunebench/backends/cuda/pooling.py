"""Max-pool and the mean over an image."""

from collections.abc import Iterator
from functools import partial

from tunebench.backends.base import Candidate
from tunebench.backends.cuda.launching import (
    by_block_size,
    covering,
    kernel_for,
    one_launch,
    vector_width,
)
from tunebench.devices.launches import Argument, divisor
from tunebench.devices.tiers import Target
from tunebench.graph import ops
from tunebench.graph.problem import Problem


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
    _, height, width, channels = problem.x.shape
    vector = vector_width(problem, channels)
    outputs = problem.output.size // vector
    sizes = outputs, height * width, divisor(channels // vector)
    for lanes in (8, 32, 2):
        yield one_launch(
            f"shuffle_l{lanes}",
            kernel_for("mean_pool", problem, VECTOR=vector, LANES=lanes),
            partial(covering, outputs * lanes, 128),
            lambda site: (site.x, site.output, *sizes),
        )
