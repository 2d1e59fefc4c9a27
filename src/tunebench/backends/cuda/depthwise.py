"""Launches kernels/depthwise_fma.cu and depthwise_mma.cu."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product as combinations

import numpy as np

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import covering, one_launch, vector_width
from tunebench.backends.cuda.patches import (
    MOST_WARPS,
    VECTOR_BYTES,
    Axis,
    Blocks,
    Convolution,
    Staged,
    even_parts,
)
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, Proposal, Wanted
from tunebench.devices.launches import Argument, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir.precision import Array, as_operand

THREADS = 128
THREAD_PATCHES = ((1, 1), (1, 2), (2, 2), (4, 1), (2, 4), (4, 2), (4, 4), (8, 1), (7, 2))
MOST_FLOATS = 144
"""Weights and sums, in the registers of a thread."""

WARP_STRIPS = 16
STRIP_ROWS = (1, 2, 4, 7)
MOST_CELLS = 16
"""Down a window. A lane holds eight words of taps for each."""


def _fma_arguments(cut: Convolution, vector: int, site: Site) -> tuple[Argument, ...]:
    filters = site.constant("columns last", lambda: site.weights["weight"].transpose(1, 2, 3, 0))
    return cut.argument(site), filters, divisor(cut.channels // vector)


def on_fma(whole: Convolution, target: Target, wanted: Wanted) -> Iterator[Proposal]:
    down, across = whole.down, whole.across
    taps = down.window * across.window
    window = {"WINDOW_H": down.window, "WINDOW_W": across.window}
    window |= {"DOWN": down.stride, "ACROSS": across.stride}
    for vector, (rows, columns) in combinations((8, 4, 2, 1), THREAD_PATCHES):
        name = f"depthwise_fma_{rows}x{columns}x{vector}"
        if (
            not wanted.may_start(name)
            or vector > vector_width(whole.problem, whole.channels)
            or (taps + rows * columns) * vector > MOST_FLOATS
            or columns > across.phase_length
        ):
            continue
        cut = replace(whole, down=down.cut(rows), across=across.cut(columns))
        count = cut.patches * whole.channels // vector
        candidate = one_launch(
            name,
            whole.kernel("depthwise_fma", VECTOR=vector, ROWS=rows, COLUMNS=columns, **window),
            partial(covering, count, THREADS),
            partial(_fma_arguments, cut, vector),
        )
        loads = cut.down.inputs * cut.across.inputs
        work = 80 + (loads + taps) * (3 + vector) + rows * columns * (10 + vector * (taps + 4))
        turns = ceil_div(count, THREADS * target.multiprocessors)
        yield Proposal(candidate, LAUNCH_CYCLES + 700 + (1.4 * turns + 1) * work)


@dataclass(frozen=True)
class Cells:
    """One axis, in the cells of depthwise_mma.cu."""

    axis: Axis
    size: int

    @property
    def count(self) -> int:
        return ceil_div(self.axis.phase_length, self.size)

    @property
    def lead(self) -> int:
        """Pixels from the window of a cell's first output to that of its last."""
        return (self.size - 1) * self.axis.stride

    @property
    def window(self) -> int:
        return ceil_div(self.lead + self.axis.window, self.size)

    @property
    def taps(self) -> int:
        """With the zeros around them."""
        return self.lead + self.window * self.size

    @property
    def zeros(self) -> tuple[int, int]:
        return self.lead, self.window * self.size - self.axis.window

    def inputs(self, cells: int) -> int:
        return (cells - 1) * self.axis.stride + self.window

    def cut(self, cells: int) -> Axis:
        return replace(self.axis, outputs=cells * self.size, inputs=self.inputs(cells) * self.size)


def _mma_arguments(
    blocks: Blocks, down: Cells, across: Cells, rows: int, site: Site
) -> tuple[Argument, ...]:
    def pack() -> Array:
        filters = blocks.convolution.filters(site)[..., 0]
        padded = np.pad(filters, ((0, 8 * MOST_WARPS), down.zeros, across.zeros))
        by_vector = padded.reshape(-1, 8, down.taps * across.taps).swapaxes(1, 2)
        return as_operand(by_vector, site.problem.math)

    # The cells' shape, and which axis is down, depend on the size of the image.
    label = "taps of cells", down.axis.window, down.zeros, across.zeros
    filters = site.constant(label, pack), blocks.inputs.nbytes
    strips = blocks.sums.columns // across.size, blocks.sums.rows // down.size // rows
    return *blocks.arguments(site), filters, tuple(map(divisor, strips))


def _mma_blocks(whole: Convolution, down: Cells, across: Cells, rows: int) -> Iterator[Blocks]:
    """A team is a warp for each vector of channels. Those left half idle are skipped."""
    slices = even_parts(whole.channels // 8, MOST_WARPS)
    for vectors, teams in combinations(slices, (1, 2, 4)):
        strips, warps = teams * WARP_STRIPS, vectors * teams
        for wide in even_parts(across.count, strips) if warps <= MOST_WARPS else ():
            tall = next(even_parts(ceil_div(down.count, rows), strips // wide))
            cut = replace(whole, down=down.cut(tall * rows), across=across.cut(wide))
            patches = min(strips // (tall * wide), cut.patches)
            if teams > 1 and 2 * patches * tall * wide <= strips:
                continue
            # Eight lanes reach two neighbouring cells at once, which must not share banks.
            in_pitch, out_pitch = vectors | 1, whole.staged_size * vectors | 1
            in_shift, out_shift = 4 if across.axis.stride % 2 else 2, 4
            if across.size == 1:
                in_shift, out_shift = in_pitch, out_pitch
            inputs = Staged.inputs(cut, patches, vectors, in_pitch, in_shift)
            sums = Staged.sums(cut, patches, vectors, out_pitch, out_shift)
            yield Blocks(cut, inputs, sums, warps, vectors * down.taps * across.taps * VECTOR_BYTES)


def on_mma(whole: Convolution, target: Target, wanted: Wanted) -> Iterator[Proposal]:
    height = 4 if whole.across.out_length == 1 else 2
    down, across = Cells(whole.down, height), Cells(whole.across, 4 // height)
    if whole.problem.x.element_bytes != 2 or whole.channels % 8 or down.window > MOST_CELLS:
        return
    window = {"CELL_H": height, "CELLS_DOWN": down.window, "CELLS_ACROSS": across.window}
    window |= {"DOWN": down.axis.stride, "ACROSS": across.axis.stride}
    for rows in (n for n in STRIP_ROWS if n < 2 * down.count):
        if not wanted.may_start(prefix := f"depthwise_mma_r{rows}_"):
            continue
        kernel = whole.kernel("depthwise_mma", ROWS=rows, **window)
        work = across.window * (12 * rows * down.window + 16 * down.inputs(rows)) + 100 * rows
        for blocks in _mma_blocks(whole, down, across, rows):
            if blocks.shared_bytes <= target.shared_bytes:
                arguments = partial(_mma_arguments, blocks, down, across, rows)
                candidate = one_launch(prefix + blocks.label, kernel, blocks.geometry, arguments)
                yield Proposal(candidate, blocks.cycles(target, work, 72 + 18 * rows))
