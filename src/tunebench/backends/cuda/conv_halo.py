"""Launches kernels/conv_halo.cu: narrow 3 x 3 convolutions with resident filters, for tier sm90."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import activation_argument, kernel_for, one_launch
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, SLAB_BYTES, Product, Proposal
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor, round_up
from tunebench.graph.precision import Array, as_operand

PATCH, HALO = 8, 10
WIDTHS = (32, 64)
PIPELINES = ((4, 3), (4, 2), (6, 2), (3, 1), (2, 1))
"""Warpgroups, and patches in flight for each."""


def _patch_grid(product: Product) -> tuple[int, int, int]:
    batch, height, width, _ = product.shape
    return batch, ceil_div(height, PATCH), ceil_div(width, PATCH)


def _channel_order(columns: int, run: int) -> Array:
    """The channel of each column, chosen so that a thread's sums are runs of channels."""
    column = np.arange(columns)
    own, lane = column // 8 * 2 + column % 2, column % 8 // 2
    channels: Array = (own // run * 4 + lane) * run + own % run
    return channels


def _arguments(product: Product, site: Site) -> tuple[Argument, ...]:
    from tunebench.devices import tensor_maps

    math, columns = product.problem.math, product.op.channels
    _, height, width, channels = product.shape
    slab = min(channels, SLAB_BYTES // product.element_bytes)
    order = _channel_order(columns, run=16 // product.element_bytes)
    filters = site.constant("runs", lambda: as_operand(product.filters(site)[order], math))
    batch, down, across = _patch_grid(product)
    sizes = height, width, batch * down * across, divisor(across), divisor(down)
    return (
        tensor_maps.tiled(site.x, product.shape, (1, HALO, HALO, slab), math),
        tensor_maps.tiled(filters, (columns, 9 * channels), (columns, slab), math),
        (
            site.output,
            site.second_input,
            site.weight("bias"),
            *sizes,
            activation_argument(product.op.activation),
        ),
    )


def propose(product: Product) -> Iterator[Proposal]:
    op, problem, target, channels = product.op, product.problem, product.target, product.shape[-1]
    if (
        target.tier != 90
        or problem.math == "fp32"
        or (op.window, op.stride, op.padding, op.pool) != ((3, 3), (1, 1), (1, 1), 1)
        or channels not in WIDTHS
        or op.channels not in WIDTHS
        or problem.x.element != problem.output.element
    ):
        return
    pixel_bytes, patches = channels * product.element_bytes, prod(_patch_grid(product))
    slabs = ceil_div(pixel_bytes, SLAB_BYTES)
    patch_bytes = slabs * round_up(HALO * HALO * pixel_bytes // slabs, 1024)
    blocks = min(patches, target.multiprocessors)
    for groups, stages in PIPELINES:
        shared = 1024 + 9 * op.channels * pixel_bytes + groups * stages * patch_bytes
        if shared <= target.shared_bytes:
            kernel = kernel_for(
                "conv_halo",
                problem,
                CHANNELS=channels,
                COLUMNS=op.channels,
                GROUPS=groups,
                STAGES=stages,
            )
            geometry = partial(Geometry, (blocks,), 128 * groups, shared)
            candidate = one_launch(
                f"halo_wgmma_g{groups}_s{stages}", kernel, geometry, partial(_arguments, product)
            )
            # Shared memory feeds wgmma 128 bytes a cycle, and that is the limit here.
            patch_cycles = 9 * pixel_bytes * (PATCH * PATCH + op.channels) / 128
            waiting = 1 + 1 / (groups * stages)
            yield Proposal(
                candidate, 2 * LAUNCH_CYCLES + ceil_div(patches, blocks) * patch_cycles * waiting
            )
