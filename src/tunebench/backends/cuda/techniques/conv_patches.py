"""Launches kernels/conv_patches.cu: grouped, dilated and narrow convolutions, for every tier."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from itertools import product as combinations

import numpy as np

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import one_launch
from tunebench.backends.cuda.patches import (
    MOST_WARPS,
    VECTOR_BYTES,
    Blocks,
    Convolution,
    Staged,
    even_parts,
    likeliest,
)
from tunebench.backends.cuda.tiling import Product, Proposal, Wanted
from tunebench.devices.launches import Argument, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.precision import Array, as_operand

TILES_M = (1, 2, 4, 7)
TILES_N = (1, 2, 3, 4, 7)
MOST_TILES = 28
BATCH_OPERANDS = 12
"""Of filters, that a lane loads at once."""
NARROW_BYTES = 64
"""Of a pixel. With more, and no groups or gaps, the tiled kernels read their input well enough."""


@dataclass(frozen=True)
class Groups:
    """Groups of whole vectors. Narrower ones are joined, with zeros between their filters."""

    convolution: Convolution
    joined: int

    @classmethod
    def of(cls, convolution: Convolution) -> "Groups | None":
        groups, columns = convolution.op.groups, convolution.op.channels
        pixel_bytes = convolution.channels * convolution.problem.x.element_bytes
        for joined in (1, 2, 4, 8):
            count, left_over = divmod(groups, joined)
            if not (left_over or pixel_bytes % (count * VECTOR_BYTES) or columns % (count * 8)):
                return cls(convolution, joined)
        return None

    @property
    def count(self) -> int:
        return self.convolution.op.groups // self.joined

    @property
    def vectors(self) -> int:
        """Of one group's input."""
        size = self.convolution.problem.x.element_bytes
        return self.convolution.channels * size // VECTOR_BYTES // self.count

    @property
    def tiles(self) -> int:
        """Of one group's output."""
        return self.convolution.op.channels // 8 // self.count

    @property
    def depth(self) -> int:
        """In vectors."""
        return self.convolution.down.window * self.convolution.across.window * self.vectors

    def pack(self, tiles_n: int, steps: int, site: Site) -> Array:
        filters = self.convolution.filters(site)
        columns, height, width, depth = filters.shape
        apart = filters.reshape(self.count, self.joined, -1, height * width, 1, depth)
        diagonal = np.eye(self.joined, dtype=np.float32)[:, None, None, :, None]
        matrix = as_operand((apart * diagonal).reshape(columns, -1), site.problem.math)
        words = np.pad(matrix.view(np.uint32), ((0, 0), (0, 4 * (2 * steps - self.depth))))
        # Lane 4 n + k holds word k of each of column n's two vectors.
        return words.reshape(-1, tiles_n, 8, steps, 2, 4).transpose(0, 3, 1, 2, 5, 4)


def _offsets(whole: Convolution, inputs: Staged, vectors: int, steps: int) -> Array:
    row, column, vector = np.indices((whole.down.window, whole.across.window, vectors), np.int32)
    offsets = row * inputs.row_pitch + column * inputs.column_pitch + vector * inputs.vector_pitch
    return np.pad(VECTOR_BYTES * offsets.ravel(), (0, 2 * steps - offsets.size))


def _arguments(
    blocks: Blocks, groups: Groups, tiles_n: int, steps: int, site: Site
) -> tuple[Argument, ...]:
    operands = site.constant(("operands", tiles_n), partial(groups.pack, tiles_n, steps, site))
    offsets = partial(_offsets, groups.convolution, blocks.inputs, groups.vectors, steps)
    tables = operands, site.constant((blocks.inputs, steps), offsets)
    warps = blocks.sums.vectors // tiles_n, groups.tiles // tiles_n
    filters: Argument = *tables, groups.vectors, *map(divisor, warps)
    return *blocks.arguments(site), filters


def _blocks(groups: Groups, tiles_m: int, tiles_n: int) -> Iterator[Blocks]:
    whole, group_warps = groups.convolution, groups.tiles // tiles_n
    for warps, teams in combinations(range(1, MOST_WARPS + 1), (1, 2, 4, 8)):
        nested = not (warps % group_warps and group_warps % warps)
        if not nested or groups.count * group_warps % warps or not 2 <= warps * teams <= MOST_WARPS:
            continue
        pixels, vectors = 16 * tiles_m * teams, ceil_div(warps, group_warps) * groups.vectors
        widest = 2 * round(pixels**0.5) * whole.down.stride
        widest = max(widest, pixels // whole.down.phase_length)
        for width in islice(even_parts(whole.across.phase_length, min(pixels, widest)), 4):
            height = next(even_parts(whole.down.phase_length, pixels // width))
            cut = replace(whole, down=whole.down.cut(height), across=whole.across.cut(width))
            count = min(pixels // (height * width), cut.patches)
            if 2 * count * height * width <= pixels > 32:
                continue
            # Eight lanes read neighbouring pixels at once, which may run on into the next row.
            tiles = warps * tiles_n
            in_pitch, out_pitch = vectors | 1, whole.staged_size * (tiles | 1)
            inputs = Staged.inputs(cut, count, vectors, in_pitch, width * in_pitch)
            sums = Staged.sums(cut, count, tiles, out_pitch, width * out_pitch)
            yield Blocks(cut, inputs, sums, warps * teams)


def proposals(whole: Convolution, target: Target, wanted: Wanted) -> Iterator[Proposal]:
    groups = Groups.of(whole)
    if not (groups and whole.problem.precision.tensor_cores):
        return
    for tiles_m, tiles_n in combinations(TILES_M, TILES_N):
        prefix = f"patches_{16 * tiles_m}x{8 * tiles_n}_"
        if groups.tiles % tiles_n or tiles_m * tiles_n > MOST_TILES or not wanted.may_start(prefix):
            continue
        batches = ceil_div(groups.depth, 2 * (BATCH_OPERANDS // tiles_n))
        steps = ceil_div(groups.depth, 2 * batches)
        sizes = {"TILES_M": tiles_m, "TILES_N": tiles_n, "BATCHES": batches, "STEPS": steps}
        kernel = whole.kernel("conv_patches", **sizes)
        step_cycles = 12 + tiles_m * max(16, 6 * tiles_n) + 8 * tiles_n
        work = batches * steps * step_cycles + tiles_m * (40 + 25 * tiles_n)
        for blocks in _blocks(groups, tiles_m, tiles_n):
            if blocks.shared_bytes > target.shared_bytes:
                continue
            candidate = one_launch(
                prefix + blocks.label,
                kernel,
                blocks.geometry,
                partial(_arguments, blocks, groups, tiles_n, batches * steps),
            )
            cycles = blocks.cycles(target, work, 72 + 4 * tiles_m * tiles_n)
            yield Proposal(candidate, cycles)


def propose(product: Product) -> Iterator[Proposal]:
    op, problem = product.problem.op, product.problem
    narrow = problem.x.shape[-1] * problem.x.element_bytes <= NARROW_BYTES
    if isinstance(op, ops.Conv) and op.pool == 1 and narrow:
        every = proposals(Convolution.of(op, problem), product.target, product.wanted)
        yield from likeliest(every, 4, product.wanted)
