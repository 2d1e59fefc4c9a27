"""Launches kernels/conv_strip.cu: long filters along a line of few channels, in fp32."""

from collections.abc import Iterator
from functools import partial
from math import gcd

import numpy as np

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, Product, Proposal
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor, round_up
from tunebench.ir.precision import Array

LONGEST_STEP = 16
# A lane keeps their product in registers.
OUTPUTS_A_LANE, MOST_COLUMNS = 6, 20


def propose(product: Product) -> Iterator[Proposal]:
    op, problem, target = product.op, product.problem, product.target
    batch, height, width, channels = product.shape
    step, run = op.stride[1] * channels, op.window[1] * channels
    columns = round_up(ceil_div(op.channels, 4), 4)
    if (
        problem.precision.tensor_cores
        or (op.window[0], op.stride[0], op.padding) != (1, 1, (0, 0))
        or problem.inputs[1:]
        or step > min(LONGEST_STEP, run // 2)
        or op.pool > OUTPUTS_A_LANE
        or op.channels % 4
        or columns > MOST_COLUMNS
    ):
        return
    taps, windows, lane_windows = gcd(step, 2), problem.output.shape[2], OUTPUTS_A_LANE // op.pool
    depth = round_up(run, taps)

    def arguments(strips: int, site: Site) -> tuple[Argument, ...]:
        def pack() -> Array:
            filters = product.filters(site).reshape(op.channels, run).T
            return np.pad(filters, ((0, depth - run), (0, 4 * columns - op.channels)))

        tensors = site.x, site.constant("taps first", pack), site.weight("bias"), site.output
        sizes = width * channels, depth, windows, op.channels, batch * height * strips
        return ((*tensors, *sizes, divisor(strips), product.activation),)

    for teams in (3, 2, 1):
        strip_windows = 32 * lane_windows * teams
        strips = ceil_div(windows, strip_windows)
        shared = 4 * (depth * 4 * columns + strip_windows * op.pool * step + depth)
        if shared > target.shared_bytes:
            continue
        sizes = {"POOL": op.pool, "WINDOWS": lane_windows, "COLUMNS": columns, "TEAMS": teams}
        blocks = min(batch * height * strips, target.multiprocessors)
        candidate = one_launch(
            f"strip_fma_t{teams}",
            kernel_for("conv_strip", problem, STEP=step, TAPS=taps, **sizes),
            partial(Geometry, (blocks,), 128 * teams, shared),
            partial(arguments, strips),
        )
        strip_cycles = (teams + 0.5) * depth * OUTPUTS_A_LANE * columns
        rounds = ceil_div(batch * height * strips, blocks)
        yield Proposal(candidate, 2 * LAUNCH_CYCLES + rounds * strip_cycles)
