"""Launches kernels/conv_direct.cu, which takes a convolution of any shape."""

from collections.abc import Iterator
from functools import partial
from math import prod

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import covering, kernel_for, one_launch, vector_width
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, MEMORY_LATENCY, Product, Proposal
from tunebench.devices.launches import Argument, ceil_div, divisor
from tunebench.ir import ops

THREADS = 128


def propose(product: Product) -> Iterator[Proposal]:
    op, (batch, height, width, channels) = product.op, product.shape
    if op.pool > 1 or not isinstance(product.problem.op, ops.Conv):
        return
    vector, (out_height, out_width) = vector_width(product.problem, op.channels), product.out_size
    run, depth = op.window[1] * channels, prod(op.window) * channels

    def arguments(count: int, strips: int, site: Site) -> tuple[Argument, ...]:
        filters = site.constant("columns last", lambda: product.filters(site).transpose(1, 2, 3, 0))
        divisors = map(divisor, (op.channels // vector, strips, out_height))
        sizes = height, width, channels, op.window[0], *op.stride, *op.padding, out_width
        window: Argument = *sizes, *divisors
        tensors = site.x, site.second_input, filters, site.weight("bias"), site.output
        return *tensors, count, window, product.activation

    for pixels in (4, 8, 1):
        strips = ceil_div(out_width, pixels)
        count = batch * out_height * strips * op.channels // vector
        candidate = one_launch(
            f"direct_p{pixels}",
            kernel_for("conv_direct", product.problem, VECTOR=vector, PIXELS=pixels, RUN=run),
            partial(covering, count, THREADS),
            partial(arguments, count, strips),
        )
        rounds = ceil_div(count, THREADS * product.target.multiprocessors)
        work = depth * max(MEMORY_LATENCY / 2, 3 * rounds * (12 + pixels * (vector + 4)))
        yield Proposal(candidate, LAUNCH_CYCLES + work)
