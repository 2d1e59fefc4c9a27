"""Launches kernels/linear_rows.cu, which takes a linear of any shape."""

from collections.abc import Iterator
from functools import partial

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import covering, kernel_for, one_launch, vector_width
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, MEMORY_LATENCY, Product, Proposal
from tunebench.backends.cuda.uploading import uploaded
from tunebench.devices.launches import Argument, ceil_div, check_indexable, divisor
from tunebench.ir import ops

THREADS = 64


def propose(product: Product) -> Iterator[Proposal]:
    op, problem, depth = product.op, product.problem, product.shape[-1]
    if not isinstance(problem.op, ops.Linear):
        return
    vector = vector_width(problem, depth)

    def arguments(site: Site) -> tuple[Argument, ...]:
        check_indexable("The weight", (op.channels, depth))
        stored = problem.x.element
        weight = site.matrix("rows", lambda: uploaded(site, "weight", stored))
        tensors = site.x, site.second_input, weight, site.weight("bias"), site.output
        return *tensors, product.rows, depth, divisor(op.channels), product.activation

    for rows in (1, 4):
        warps, steps = ceil_div(product.rows, rows) * op.channels, ceil_div(depth, 32 * vector)
        candidate = one_launch(
            f"column_per_warp_r{rows}",
            kernel_for("linear_rows", problem, VECTOR=vector, ROWS=rows),
            partial(covering, 32 * warps, THREADS),
            arguments,
        )
        work = ceil_div(warps, product.target.multiprocessors) * (steps * (rows + 1) * 5 + 8 * rows)
        yield Proposal(candidate, LAUNCH_CYCLES + max(work, ceil_div(steps, 4) * MEMORY_LATENCY))
