"""Launches kernels/conv_halo.cu: narrow convolutions with resident filters, for tier sm90."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, SLAB_BYTES, Product, Proposal
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor, round_up
from tunebench.ir.precision import Array, as_operand

PATCH = 8
COLUMNS, CELL_BYTES = (32, 64), (16, 32, 64, 128, 256)
WGMMA_BYTES = 32
LONGEST_SIDE = 16
"""Of a window or a stride. The copy engine's boxes end at 256 along any axis."""
PIPELINES = ((4, 3), (4, 2), (6, 2), (3, 1), (2, 1))
"""Warpgroups, and patches in flight for each."""


@dataclass(frozen=True)
class Halo:
    """The input of one patch, in cells: as many pixels as one stride covers."""

    cell_bytes: int
    left: int
    """The padding, rounded up to whole cells."""
    first_byte: int
    run_bytes: int
    lead_bytes: int
    """Of zeros, before the weights in a filter row's run."""
    rows: int

    @classmethod
    def of(cls, product: Product) -> "Halo":
        op, pixel_bytes = product.op, product.shape[-1] * product.element_bytes
        left = ceil_div(op.padding[1], op.stride[1])
        start = (left * op.stride[1] - op.padding[1]) * pixel_bytes
        lead = start % WGMMA_BYTES
        run = round_up(lead + op.window[1] * pixel_bytes, WGMMA_BYTES)
        rows = (PATCH - 1) * op.stride[0] + op.window[0]
        return cls(op.stride[1] * pixel_bytes, left, start - lead, run, lead, rows)

    @property
    def cells(self) -> int:
        return PATCH + (self.first_byte + self.run_bytes - 1) // self.cell_bytes

    @property
    def nbytes(self) -> int:
        slabs = ceil_div(self.cell_bytes, SLAB_BYTES)
        return slabs * round_up(self.rows * self.cells * self.cell_bytes // slabs, 1024)


def _patch_grid(product: Product) -> tuple[int, int, int]:
    height, width = product.out_size
    return product.shape[0], ceil_div(height, PATCH), ceil_div(width, PATCH)


def _channel_order(columns: int, run: int) -> Array:
    """The channel of each column, chosen so that a thread's sums are runs of channels."""
    column = np.arange(columns)
    own, lane = column // 8 * 2 + column % 2, column % 8 // 2
    channels: Array = (own // run * 4 + lane) * run + own % run
    return channels


def _pack(product: Product, halo: Halo, site: Site) -> Array:
    op, size = product.op, product.element_bytes
    rows = product.filters(site).reshape(op.channels, op.window[0], -1)
    zeros = halo.lead_bytes // size, (halo.run_bytes - halo.lead_bytes) // size - rows.shape[2]
    runs = np.pad(rows, ((0, 0), (0, 0), zeros)).reshape(op.channels, -1)
    return as_operand(runs[_channel_order(op.channels, 16 // size)], product.problem.math)


def _arguments(product: Product, halo: Halo, site: Site) -> tuple[Argument, ...]:
    from tunebench.devices import tensor_maps

    op, math, size = product.op, product.problem.math, product.element_bytes
    batch, height, width, _ = product.shape
    cells, cell, slab = width // op.stride[1], halo.cell_bytes // size, SLAB_BYTES // size
    if halo.cell_bytes == 16:
        shape, box = (batch, height, 1, cells * cell), (1, halo.rows, 1, halo.cells * cell)
    else:
        shape, box = (batch, height, cells, cell), (1, halo.rows, halo.cells, min(cell, slab))
    filters = site.constant(halo, partial(_pack, product, halo, site))
    matrix = op.channels, op.window[0] * halo.run_bytes // size
    _, down, across = _patch_grid(product)
    sizes = *product.out_size, batch * down * across, op.padding[0], halo.left
    tensors = site.output, site.second_input, site.weight("bias")
    return (
        tensor_maps.tiled(site.x, shape, box, math, swizzled=halo.cell_bytes > 16),
        tensor_maps.tiled(filters, matrix, (op.channels, slab), math),
        (*tensors, *sizes, divisor(across), divisor(down), product.slope),
    )


def propose(product: Product) -> Iterator[Proposal]:
    op, problem, target, halo = product.op, product.problem, product.target, Halo.of(product)
    if (
        target.tier != 90
        or not problem.precision.tensor_cores
        or problem.x.element != problem.output.element
        or op.pool > 1
        or op.channels not in COLUMNS
        or min(op.window) == 1
        or max(*op.window, *op.stride) > LONGEST_SIDE
        or halo.cell_bytes not in CELL_BYTES
        or product.shape[2] % op.stride[1]
    ):
        return
    depth_bytes, patches = op.window[0] * halo.run_bytes, prod(_patch_grid(product))
    blocks = min(patches, target.multiprocessors)
    filter_bytes = op.channels * round_up(depth_bytes, SLAB_BYTES)
    for groups, stages in PIPELINES:
        shared = 1024 + filter_bytes + groups * stages * halo.nbytes
        if shared > target.shared_bytes:
            continue
        kernel = kernel_for(
            "conv_halo",
            problem,
            CELL_BYTES=halo.cell_bytes,
            FIRST_BYTE=halo.first_byte,
            RUN_BYTES=halo.run_bytes,
            FILTER_ROWS=op.window[0],
            DOWN=op.stride[0],
            COLUMNS=op.channels,
            CURVE=product.curve,
            GROUPS=groups,
            STAGES=stages,
        )
        candidate = one_launch(
            f"halo_wgmma_g{groups}_s{stages}",
            kernel,
            partial(Geometry, (blocks,), 128 * groups, shared),
            partial(_arguments, product, halo),
        )
        # Shared memory feeds wgmma 128 bytes a cycle, and that is the limit here.
        patch_cycles = depth_bytes * (PATCH * PATCH + op.channels) / 128
        waiting = 1 + 1 / (groups * stages)
        work = ceil_div(patches, blocks) * patch_cycles * waiting
        yield Proposal(candidate, 2 * LAUNCH_CYCLES + work)
