"""Launches kernels/conv_wgmma.cu: the tensor copy engine and wgmma, for tier sm90."""

from collections.abc import Iterator
from functools import partial
from math import prod

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.tiling import SLAB_BYTES, Product, Proposal, Tiling
from tunebench.devices.launches import Argument, ceil_div, divisor
from tunebench.ir.precision import Array, as_operand, zero_padded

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
# The limits of the engine's im2col mode.
LONGEST_STRIDE, WIDEST_WINDOW = 8, 128


def _tap_slabs(product: Product) -> int:
    return ceil_div(product.shape[-1] * product.element_bytes, SLAB_BYTES)


def _arguments(tiling: Tiling, site: Site) -> tuple[Argument, ...]:
    from tunebench.devices import tensor_maps

    product, math = tiling.product, tiling.product.problem.math
    op, channels, slab = product.op, product.shape[-1], SLAB_BYTES // product.element_bytes

    def pack() -> Array:
        to_whole_slabs = (0, 0), (0, 0), (0, 0), (0, -channels % slab)
        return zero_padded(as_operand(product.filters(site), math), to_whole_slabs)

    filters = site.matrix("slabs by tap", pack)
    matrix = op.channels, tiling.slabs * slab
    if product.is_matrix:
        x = tensor_maps.tiled(site.x, (product.rows, channels), (tiling.tile_m, slab), math)
    else:
        x = tensor_maps.im2col(site.x, product.shape, op, tiling.tile_m, math)
    divisors = map(divisor, (_tap_slabs(product), op.window[1], *reversed(product.out_size)))
    window: Argument = int(not product.is_matrix), tiling.slabs, *op.stride, *op.padding, *divisors
    weights = tensor_maps.tiled(filters, matrix, (tiling.tile_n, slab), math)
    return x, weights, window, tiling.epilogue(site)


def _applies(product: Product) -> bool:
    op, pixel_bytes = product.op, product.shape[-1] * product.element_bytes
    # The engine walks every output column, so a pool may not drop any.
    walked = (product.shape[2] + 2 * op.padding[1] - op.window[1]) // op.stride[1] + 1
    return (
        product.target.tier == 90
        and product.problem.precision.tensor_cores
        and pixel_bytes % 16 == 0
        and pixel_bytes >= 64
        and max(op.stride) <= LONGEST_STRIDE
        and max(*op.window, *op.padding) < WIDEST_WINDOW
        and walked == product.out_size[1]
    )


def propose(product: Product) -> Iterator[Proposal]:
    if not _applies(product):
        return
    slabs = prod(product.op.window) * _tap_slabs(product)
    for tile_m, tile_n, stages, blocks in TILES:
        sizes = {"TILE_M": tile_m, "TILE_N": tile_n, "STAGES": stages, "BLOCKS": blocks}
        kernel = kernel_for("conv_wgmma", product.problem, **sizes)
        for tiling in Tiling(product, tile_m, tile_n, stages, slabs).splittings():
            name = f"wgmma_{tiling.label}"
            geometry = partial(tiling.geometry, 2 * tile_m + 32, BARRIER_BYTES)
            candidate = one_launch(name, kernel, geometry, partial(_arguments, tiling))
            yield Proposal(candidate, tiling.cycles(cycles_per_sum=1 / 32, load_penalty=0.8))
