"""How Hopper's tensor copy engine reads a product's input and filters: see kernels/window.cuh."""

from dataclasses import dataclass
from math import prod

from tunebench.backends.base import Site
from tunebench.backends.cuda.tiling import SLAB_BYTES, Product
from tunebench.devices.launches import Argument, ceil_div, divisor
from tunebench.ir.precision import Array, as_operand, zero_padded

# The limits of the engine's im2col mode.
LONGEST_STRIDE, WIDEST_WINDOW = 8, 128


@dataclass(frozen=True)
class Window:
    product: Product

    @property
    def pixel_bytes(self) -> int:
        return self.product.shape[-1] * self.product.element_bytes

    @property
    def slab(self) -> int:
        """The elements in a slab."""
        return SLAB_BYTES // self.product.element_bytes

    @property
    def tap_slabs(self) -> int:
        return ceil_div(self.pixel_bytes, SLAB_BYTES)

    @property
    def slabs(self) -> int:
        return prod(self.product.op.window) * self.tap_slabs

    @property
    def applies(self) -> bool:
        product, op = self.product, self.product.op
        # The engine walks every output column, so a pool may not drop any.
        walked = (product.shape[2] + 2 * op.padding[1] - op.window[1]) // op.stride[1] + 1
        return (
            product.target.tier == 90
            and product.problem.precision.tensor_cores
            and self.pixel_bytes % 16 == 0
            and max(op.stride) <= LONGEST_STRIDE
            and max(*op.window, *op.padding) < WIDEST_WINDOW
            and walked == product.out_size[1]
        )

    @property
    def argument(self) -> Argument:
        """The `Window` of window.cuh."""
        product, op = self.product, self.product.op
        divisors = map(divisor, (self.tap_slabs, op.window[1], *reversed(product.out_size)))
        return int(not product.is_matrix), self.slabs, *op.stride, *op.padding, *divisors

    def pixels(self, site: Site, count: int) -> bytes:
        """The tensor map that copies one slab of this many output pixels."""
        from tunebench.devices import tensor_maps

        product, math = self.product, self.product.problem.math
        if product.is_matrix:
            return tensor_maps.tiled(site.x, product.shape[2:], (count, self.slab), math)
        return tensor_maps.im2col(site.x, product.shape, product.op, count, math)

    def filters(self, site: Site, count: int, order: Array | None = None) -> bytes:
        """The tensor map that copies one slab of this many filters, in their own or this order."""
        from tunebench.devices import tensor_maps

        product, math = self.product, self.product.problem.math

        def pack() -> Array:
            to_whole_slabs = (0, 0), (0, 0), (0, 0), (0, -product.shape[-1] % self.slab)
            filters = product.filters(site) if order is None else product.filters(site)[order]
            return zero_padded(as_operand(filters, math), to_whole_slabs)

        matrix = product.op.channels, self.slabs * self.slab
        packed = site.matrix("slabs by tap" + ", reordered" * (order is not None), pack)
        return tensor_maps.tiled(packed, matrix, (count, self.slab), math)
