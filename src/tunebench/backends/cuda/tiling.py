"""What the convolution and linear kernels share: one view of a problem, tiles, a cost model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import activation_argument
from tunebench.backends.cuda.scaled import table_macros, tables_of
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor, round_up
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.precision import Array, as_operand, zero_padded
from tunebench.ir.problem import Problem

SLAB_BYTES = 128
WIDEST_TILE = 256
SPLITS = (1, 2, 3, 4, 6, 8)

# Rough figures for one multiprocessor, in cycles, fitted on an H200. They only order candidates.
LOAD_BYTES_PER_CYCLE = 48
MEMORY_LATENCY = 700
LAUNCH_CYCLES = 2000
FILLING_CYCLES, SPLIT_CYCLES = 1700, 1700
USABLE_BY_LARGE_CLUSTERS, USABLE_BY_CLUSTERS_OF_FOUR = 0.85, 0.91
"""The share of multiprocessors. A cluster lies within one group of them, which leaves some over."""


def gate_of(op: ops.Op) -> str:
    """The `Gate` of decoder.cuh."""
    return op.gate.upper() if isinstance(op, ops.Linear) and op.gated else "NO_GATE"


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    cycles: float


@dataclass(frozen=True)
class Wanted:
    """The name of the one candidate that is sought, or of none. Others need not be proposed."""

    name: str = ""

    def may_start(self, *prefixes: str) -> bool:
        return not self.name or self.name.startswith(prefixes)


@dataclass(frozen=True)
class Product:
    """A convolution, or a linear seen as a 1 x 1 convolution over one long row of pixels."""

    problem: Problem
    target: Target
    wanted: Wanted = Wanted()

    @cached_property
    def op(self) -> ops.Conv:
        op = self.problem.op
        if isinstance(op, ops.Linear):
            return ops.Conv(op.columns, (1, 1), activation=op.activation)
        assert isinstance(op, ops.Conv)
        return op

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The input's batch, height, width and channels."""
        shape = self.problem.x.shape
        return (1, 1, prod(shape[:-1]), shape[-1]) if self.is_matrix else shape

    @cached_property
    def is_matrix(self) -> bool:
        op = self.op
        return op.window == op.stride == (1, 1) and op.padding == (0, 0) and op.pool == 1

    @cached_property
    def out_size(self) -> tuple[int, int]:
        """The output's height and width before the pool, less the columns that the pool drops."""
        height, width, _ = self.op.output_shape(self.shape[1:])
        return height, width * self.op.pool

    @cached_property
    def rows(self) -> int:
        return self.shape[0] * prod(self.out_size)

    @cached_property
    def element_bytes(self) -> int:
        return self.problem.x.element_bytes

    @property
    def activation(self) -> tuple[float, int]:
        return activation_argument(self.op.activation)

    @property
    def slope(self) -> float:
        """With `curve` as a macro, the `FixedActivation` of numbers.cuh."""
        return self.activation[0]

    @property
    def curve(self) -> int:
        return self.activation[1]

    @property
    def epilogue_macros(self) -> dict[str, int | str]:
        """For kernels/epilogue.cuh."""
        return {"CURVE": self.curve, **table_macros(self.problem)}

    def filters(self, site: Site) -> Array:
        return site.weights["weight"].reshape(self.op.channels, *self.op.window, self.shape[-1])

    def as_tiles(self, matrix: Array, tile_n: int) -> Array:
        """Filters [columns, depth] in the operand type, zero-padded to whole tiles and slabs."""
        columns, depth = matrix.shape
        padding = (0, -columns % tile_n), (0, -depth % (SLAB_BYTES // self.element_bytes))
        return zero_padded(as_operand(matrix, self.problem.math), padding)


@dataclass(frozen=True)
class Tiling:
    """A product cut into tiles, each with its depth of `slabs` shared among `splits` blocks."""

    product: Product
    tile_m: int
    tile_n: int
    stages: int
    slabs: int
    splits: int = 1

    @property
    def label(self) -> str:
        split = f"_split_k{self.splits}" * (self.splits > 1)
        return f"{self.tile_m}x{self.tile_n}_s{self.stages}{split}"

    @property
    def cluster(self) -> int:
        return self.splits if self.product.target.tier == 90 else 1

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.product.op.channels, self.tile_n)

    @property
    def tiles(self) -> int:
        pool = self.product.op.pool
        return ceil_div(self.product.rows, self.tile_m // pool * pool) * self.column_tiles

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (self.tile_m + self.tile_n) * SLAB_BYTES
        return max(stages, 4 * self.tile_m * (self.tile_n + 8))

    @property
    def worthwhile(self) -> bool:
        op, target = self.product.op, self.product.target
        if op.pool > 1 and (op.pool > self.tile_m or len(self.product.problem.inputs) > 1):
            return False
        if self.tile_n >= 2 * round_up(op.channels, 32) or self.shared_bytes > target.shared_bytes:
            return False
        idle = self.tiles * self.splits <= 2 * target.multiprocessors
        return self.splits == 1 or (idle and self.slabs >= 2 * self.splits)

    def splittings(self) -> Iterator["Tiling"]:
        """Itself at each number of splits that is worth a try."""
        return (each for n in SPLITS if (each := replace(self, splits=n)).worthwhile)

    def _blocks_a_multiprocessor(self, room: int) -> int:
        """Small clusters that are left over cost little, unless they must wait for `room`."""
        mean = self.tiles * self.splits / self.product.target.multiprocessors
        if self.cluster == 4 and mean > USABLE_BY_CLUSTERS_OF_FOUR * room:
            return ceil(mean / USABLE_BY_CLUSTERS_OF_FOUR)
        return ceil(mean / (USABLE_BY_LARGE_CLUSTERS if self.cluster > 4 else 1))

    def cycles(self, cycles_per_sum: float, load_penalty: float = 1) -> float:
        """An estimate, given what one slab of one output costs the arithmetic units."""
        target, outputs = self.product.target, self.tile_m * self.tile_n
        room = max(1, target.shared_bytes // self.shared_bytes)
        blocks = self._blocks_a_multiprocessor(room)
        resident = min(blocks, room)
        loading = load_penalty * (self.tile_m + self.tile_n) * SLAB_BYTES / LOAD_BYTES_PER_CYCLE
        slab = max(outputs * cycles_per_sum, loading, MEMORY_LATENCY / (self.stages - 1) / resident)
        # Each block has a whole tile of sums, which only a cluster can join in shared memory.
        joining = (SPLIT_CYCLES + outputs / (10 if self.cluster > 1 else 2)) * (self.splits > 1)
        fixed = LAUNCH_CYCLES + FILLING_CYCLES + outputs / 5 / self.splits + joining
        steps = blocks * ceil_div(self.slabs, self.splits)
        return steps * slab + ceil_div(blocks, resident) * fixed

    def geometry(self, threads: int, extra_shared: int = 0) -> Geometry:
        grid, shared = (self.tiles, 1, self.splits), self.shared_bytes + extra_shared
        return Geometry(grid, threads, shared, self.cluster, roomy=True)

    def epilogue(self, site: Site) -> Argument:
        """The `Epilogue` of epilogue.cuh."""
        op, partials, arrivals = self.product.op, None, None
        if self.splits > 1 and self.product.target.tier != 90:
            partials = site.scratch(4 * self.tiles * self.splits * self.tile_m * self.tile_n)
            arrivals = site.device.upload(np.zeros(self.tiles, np.uint32))
        padding = 0, -op.channels % WIDEST_TILE
        if self.product.problem.is_scaled:
            bias = site.constant("tiled tables", lambda: np.pad(tables_of(site), ((0, 0), padding)))
        else:
            bias = site.constant("tiled bias", lambda: np.pad(site.weights["bias"], padding))
        sizes = self.product.rows, op.channels, op.pool, divisor(self.column_tiles)
        tensors = site.output, site.second_input, bias, partials, arrivals
        return *tensors, *sizes, self.product.slope
