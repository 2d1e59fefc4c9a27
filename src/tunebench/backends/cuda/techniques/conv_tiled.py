"""Launches kernels/conv_tiled.cu: mma or FMA tiles, for every tier."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import gcd

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.tiling import SLAB_BYTES, Product, Proposal, Tiling
from tunebench.devices.launches import Argument, ceil_div, divisor, round_up
from tunebench.ir.precision import Array, zero_padded

# Tile height and width, the warps along each, and stages.
MMA_TILES = (
    (128, 128, 2, 2, 3),
    (128, 64, 4, 2, 3),
    (128, 32, 4, 1, 3),
    (64, 64, 2, 2, 4),
    (64, 32, 2, 2, 4),
    (32, 32, 2, 2, 6),
)
FMA_TILES = (
    (128, 128, 4, 2, 2),
    (128, 64, 4, 1, 2),
    (128, 32, 4, 1, 2),
    (64, 64, 2, 2, 3),
    (64, 32, 2, 2, 3),
    (32, 32, 2, 2, 3),
)
WIDEST_TILE = max(tile_n for _, tile_n, *_ in (*MMA_TILES, *FMA_TILES))
MOST_ROWS_A_THREAD = 16
"""Each row that a thread copies costs it three registers."""


@dataclass(frozen=True)
class Runs:
    """How the input under one filter row is copied: in aligned pieces, starting `lead` early."""

    piece: int
    lead: int
    length: int
    count: int = 1
    """In a filter row. A dilated one has a run for each tap."""

    @classmethod
    def of(cls, product: Product) -> "Runs":
        op, (_, _, width, channels) = product.op, product.shape
        if op.dilation[1] > 1:
            return cls(gcd(16 // product.element_bytes, channels), 0, channels, op.window[1])
        piece = gcd(16 // product.element_bytes, op.stride[1] * channels, width * channels)
        lead = -op.padding[1] * channels % piece
        return cls(piece, lead, round_up(lead + op.window[1] * channels, piece))

    def pack(self, product: Product, site: Site) -> Array:
        op = product.op
        filters = product.filters(site).reshape(op.channels, op.window[0] * self.count, -1)
        zeros = self.lead, self.length - self.lead - filters.shape[2]
        runs = zero_padded(filters, ((0, 0), (0, 0), zeros)).reshape(len(filters), -1)
        return product.as_tiles(runs, WIDEST_TILE)


def _arguments(tiling: Tiling, runs: Runs, site: Site) -> tuple[Argument, ...]:
    product = tiling.product
    op, (_, height, width, channels) = product.op, product.shape
    window: Argument = (
        *(site.x, site.matrix(runs, partial(runs.pack, product, site))),
        *(height, width * channels, op.window[0], tiling.slabs),
        *(op.stride[0], -op.padding[0]),
        *(op.stride[1] * channels, -op.padding[1] * channels - runs.lead),
        *(op.dilation[0], op.dilation[1] * channels),
        *map(divisor, (runs.length, runs.count, *reversed(product.out_size))),
    )
    return window, tiling.epilogue(site)


def propose(product: Product) -> Iterator[Proposal]:
    runs, tensor_cores = Runs.of(product), product.problem.precision.tensor_cores
    copy_bytes = runs.piece * product.element_bytes
    if copy_bytes < 4 or not product.wanted.may_start("mma_", "fma_"):
        return
    depth = product.op.window[0] * runs.count * runs.length
    slabs = ceil_div(depth * product.element_bytes, SLAB_BYTES)
    for tile_m, tile_n, warps_m, warps_n, stages in MMA_TILES if tensor_cores else FMA_TILES:
        threads = 32 * warps_m * warps_n
        if tile_m * SLAB_BYTES // copy_bytes // threads > MOST_ROWS_A_THREAD:
            continue
        # sm75 has no asynchronous copies, so more stages would only cost it shared memory.
        whole = Tiling(product, tile_m, tile_n, stages if product.target.tier >= 80 else 2, slabs)
        sizes = {"TILE_M": tile_m, "TILE_N": tile_n, "WARPS_M": warps_m, "WARPS_N": warps_n}
        sizes |= {"STAGES": whole.stages, "COPY_BYTES": copy_bytes}
        macros = {"TENSOR_CORES": tensor_cores, **sizes, **product.epilogue_macros}
        kernel = kernel_for("conv_tiled", product.problem, **macros)
        # Small warp tiles wait for shared memory more than for arithmetic.
        reuse = 1 + 16 * (warps_m / tile_m + warps_n / tile_n)
        for tiling in whole.splittings():
            name = f"{'mma' if tensor_cores else 'fma'}_{tiling.label}"
            geometry = partial(tiling.geometry, threads)
            candidate = one_launch(name, kernel, geometry, partial(_arguments, tiling, runs))
            by_sum, load_penalty = reuse / (18 if tensor_cores else 4), 7 / copy_bytes**0.5
            yield Proposal(candidate, tiling.cycles(by_sum, load_penalty))
