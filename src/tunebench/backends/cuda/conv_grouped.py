"""Grouped, depthwise and dilated convolutions. kernels/conv_grouped.cu takes any of them."""

from collections.abc import Iterator
from functools import lru_cache, partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import depthwise
from tunebench.backends.cuda.launching import (
    activation_argument,
    covering,
    kernel_for,
    one_launch,
    vector_width,
)
from tunebench.backends.cuda.patches import Convolution, likeliest
from tunebench.backends.cuda.techniques import conv_patches, conv_tiled
from tunebench.backends.cuda.tiling import Product, Proposal, Wanted
from tunebench.devices.launches import Argument, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

THREADS = 128


def _is_plain(op: ops.Conv) -> bool:
    return op.pool == 1 and op.activation != "log_softmax"


def proposals(op: ops.Conv, problem: Problem, target: Target, wanted: Wanted) -> Iterator[Proposal]:
    if not _is_plain(op):
        return
    whole = Convolution.of(op, problem)
    if op.groups == op.channels == whole.channels:
        yield from likeliest(depthwise.on_mma(whole, target, wanted), 5, wanted)
        yield from likeliest(depthwise.on_fma(whole, target, wanted), 3, wanted)
        return
    yield from likeliest(conv_patches.proposals(whole, target, wanted), 6, wanted)
    if op.groups == 1:
        yield from conv_tiled.propose(Product(problem, target, wanted))


@lru_cache(maxsize=1024)
def candidates(op: ops.Conv, problem: Problem, target: Target) -> list[Candidate]:
    if not _is_plain(op):
        return []
    ranked = sorted(proposals(op, problem, target, Wanted()), key=lambda each: each.cycles)
    return [*(each.candidate for each in ranked), *_of_any_shape(op, problem, target)]


def _of_any_shape(op: ops.Conv, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, height, width, channels = problem.x.shape
    _, out_height, out_width, _ = problem.output.shape
    is_depthwise, group_columns = op.groups == op.channels == channels, op.channels // op.groups
    vector = vector_width(problem, op.channels if is_depthwise else group_columns)
    along_a_row = {"WINDOW_W": op.window[1], "ACROSS": op.stride[1], "SPREAD": op.dilation[1]}

    def arguments(count: int, strips: int, site: Site) -> tuple[Argument, ...]:
        filters = site.constant(
            "columns last", lambda: site.weights["weight"].transpose(1, 2, 3, 0)
        )
        window: Argument = (
            *(height, width, channels, channels // op.groups),
            *(op.window[0], op.stride[0], op.dilation[0], *op.padding, out_width),
            *map(divisor, (op.channels // vector, strips, out_height, group_columns)),
        )
        tensors = site.x, site.second_input, filters, site.weight("bias"), site.output
        return *tensors, count, window, activation_argument(op.activation)

    crowded = problem.output.size // vector >= 4 * 1024 * target.multiprocessors
    for pixels in (4, 2, 1) if crowded else (1, 2, 4):
        strips = ceil_div(out_width, pixels)
        count = batch * out_height * strips * op.channels // vector
        sizes = {"VECTOR": vector, "PIXELS": pixels, "DEPTHWISE": is_depthwise, **along_a_row}
        yield one_launch(
            f"{'depthwise' if is_depthwise else 'grouped'}_p{pixels}",
            kernel_for("conv_grouped", problem, **sizes),
            partial(covering, count, THREADS),
            partial(arguments, count, strips),
        )
