"""Launches kernels/conv_wgmma.cu: the tensor copy engine and wgmma, for tier sm90."""

from collections.abc import Iterator
from functools import partial

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.tiling import Product, Proposal, Tiling
from tunebench.backends.cuda.window import Window
from tunebench.devices.launches import Argument

# Tile height and width, stages, and blocks that share a multiprocessor.
TILES = (
    (128, 256, 4, 1),
    (128, 128, 3, 2),
    (128, 128, 5, 1),
    (128, 64, 4, 2),
    (128, 64, 3, 3),
    (128, 32, 3, 3),
    (64, 128, 4, 2),
    (64, 64, 6, 2),
    (64, 64, 3, 4),
    (64, 32, 8, 2),
)
BARRIER_BYTES = 1024
NARROWEST_PIXEL_BYTES = 64
MOST_PROMOTED_SUMS = 128 * 128


def _arguments(tiling: Tiling, site: Site) -> tuple[Argument, ...]:
    window = Window(tiling.product)
    maps = window.pixels(site, tiling.tile_m), window.filters(site, tiling.tile_n)
    return *maps, window.argument, tiling.epilogue(site)


def propose(product: Product) -> Iterator[Proposal]:
    window = Window(product)
    if not window.applies or window.pixel_bytes < NARROWEST_PIXEL_BYTES:
        return
    for tile_m, tile_n, stages, blocks in TILES:
        # In fp8 a thread holds its sums twice, for which these have too few registers.
        if product.problem.math == "fp8" and tile_m * tile_n * blocks > MOST_PROMOTED_SUMS:
            continue
        if not product.wanted.may_start(f"wgmma_{tile_m}x{tile_n}_s{stages}"):
            continue
        sizes = {"TILE_M": tile_m, "TILE_N": tile_n, "STAGES": stages, "BLOCKS": blocks}
        kernel = kernel_for("conv_wgmma", product.problem, **sizes, **product.epilogue_macros)
        for tiling in Tiling(product, tile_m, tile_n, stages, window.slabs).splittings():
            name = f"wgmma_{tiling.label}"
            geometry = partial(tiling.geometry, 2 * tile_m + 32, BARRIER_BYTES)
            candidate = one_launch(name, kernel, geometry, partial(_arguments, tiling))
            yield Proposal(candidate, tiling.cycles(cycles_per_sum=1 / 26, load_penalty=0.85))
