"""Kernels that move or map elements."""

from dataclasses import replace
from math import prod

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import arrays
from tunebench.backends.cuda.launching import (
    activation_argument,
    by_block_size,
    kernel_for,
    vector_width,
)
from tunebench.devices.launches import Argument, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.array_ops import Softmax
from tunebench.ir.precision import numpy_type
from tunebench.ir.problem import Problem


def activate(op: ops.Activate, problem: Problem, target: Target) -> list[Candidate]:
    if op.activation == "log_softmax":
        rows = replace(problem.x, shape=(prod(problem.x.shape[:-1]), problem.x.shape[-1], 1))
        return list(
            arrays.softmax(Softmax(logarithm=True), replace(problem, inputs=(rows,)), target)
        )
    vector = vector_width(problem, problem.x.size)
    count, function = problem.x.size // vector, activation_argument(op.activation)
    kernel = kernel_for("activate", problem, VECTOR=vector)
    return by_block_size(
        "activate", kernel, count, lambda site: (site.x, site.output, count, function)
    )


def channels_last(op: ops.ChannelsLast, problem: Problem, target: Target) -> list[Candidate]:
    _, channels, height, width = problem.x.shape
    vector = vector_width(problem, op.channels)
    count = problem.output.size // vector
    sizes = count, channels, divisor(op.channels // vector), divisor(height * width)
    kernel = kernel_for("channels_last", problem, VECTOR=vector)
    return by_block_size(
        "pixel_per_thread", kernel, count, lambda site: (site.x, site.output, *sizes)
    )


def token_embedding(op: ops.TokenEmbedding, problem: Problem, target: Target) -> list[Candidate]:
    tokens, padding_id = problem.x.size, -1 if op.padding_id is None else op.padding_id

    def arguments(site: Site) -> tuple[Argument, ...]:
        stored = numpy_type(problem.output.element)
        words = site.constant("words", lambda: site.weights["words"].astype(stored, copy=False))
        sizes = problem.x.shape[1], op.channels, op.vocabulary, padding_id
        return site.x, site.output, tokens, words, site.weight("positions"), *sizes

    kernel = kernel_for("token_embedding", problem, VECTOR=vector_width(problem, op.channels))
    return by_block_size("token_per_warp", kernel, 32 * tokens, arguments)


def shift_tokens(
    op: ops.ClassToken | ops.FirstToken, problem: Problem, target: Target
) -> list[Candidate]:
    width = problem.x.shape[-1]
    vector = vector_width(problem, width)
    count = problem.output.size // vector

    def arguments(site: Site) -> tuple[Argument, ...]:
        lengths = problem.x.item_size // vector, divisor(problem.output.item_size // vector)
        if isinstance(op, ops.FirstToken):
            return site.x, site.output, count, None, 0, *lengths
        return site.x, site.output, count, site.weight("positions"), width // vector, *lengths

    return by_block_size(
        "copy", kernel_for("shift_tokens", problem, VECTOR=vector), count, arguments
    )
