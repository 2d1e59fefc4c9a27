"""Launches kernels/conv_persistent.cu: blocks that walk over many tiles, for tier sm90."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.scaled import fewest_tables, table_macros, tables_of
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, SLAB_BYTES, Product, Proposal, gate_of
from tunebench.backends.cuda.window import Window
from tunebench.devices.base import Buffer
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor
from tunebench.ir.precision import Array, Math

# Tile height and width, teams, and warpgroups in a team.
TILES = (
    (128, 256, 1, 2),
    (128, 192, 1, 2),
    (192, 192, 1, 3),
    (192, 128, 1, 3),
    (128, 128, 1, 2),
    (128, 96, 1, 2),
    (128, 128, 2, 1),
    (192, 96, 2, 1),
    (128, 96, 2, 1),
    (128, 64, 2, 1),
    (128, 32, 2, 1),
)
PROMOTING_TILES = (
    (256, 128, 1, 2),
    (128, 128, 1, 2),
    (128, 96, 1, 2),
    (192, 96, 1, 3),
    (128, 128, 2, 1),
    (128, 64, 2, 1),
    (128, 32, 2, 1),
)
"""For fp8, where a thread also holds the sums of the slab that it is adding."""
HEADER_BYTES, MOST_STAGES = 3072, 16
CACHED_FILTER_BYTES, BAND_HEIGHT = 8 << 20, 16
"""With more filters than L2 keeps beside the activations, tiles go in bands of this many rows."""
WORTH_A_REFIT = 1.18
"""Tunes have seldom picked a schedule whose estimate is over another's by more."""
COPIED_AS: dict[int, Math] = {1: "int8", 2: "fp16", 4: "fp32"}
"""By an element's bytes, a type that the copy engine moves unchanged."""


class Sharing(IntEnum):
    """What the two blocks of a cluster have in common."""

    NOTHING = 0
    PIXELS = 1
    FILTERS = 2


@dataclass(frozen=True)
class Schedule:
    """A product's tiles, and how blocks walk over them."""

    product: Product
    tile_m: int
    tile_n: int
    teams: int
    groups: int
    sharing: Sharing = Sharing.NOTHING
    filters_stay: bool = False

    @cached_property
    def window(self) -> Window:
        return Window(self.product)

    @property
    def name(self) -> str:
        kind = "cooperative" if self.teams == 1 else "pingpong"
        sharing = f"_shared_{self.sharing.name.lower()}" * bool(self.sharing)
        return f"{kind}_{self.tile_m}x{self.tile_n}{sharing}" + "_resident" * self.filters_stay

    @property
    def gate(self) -> str:
        return gate_of(self.product.problem.op)

    @property
    def halves(self) -> int:
        return 1 if self.gate == "NO_GATE" else 2

    @property
    def channels(self) -> int:
        return self.product.op.channels // self.halves

    @property
    def has_residual(self) -> bool:
        return len(self.product.problem.inputs) > 1

    @property
    def activation(self) -> str:
        """Unsigned codes saturate at 0, which is a ReLU already. NVRTC 13.0 would fold one more
        into their conversion, and Hopper stops at that as an illegal instruction."""
        asked, is_unsigned = (
            self.product.op.activation,
            self.product.problem.output.element == "quint8",
        )
        return "none" if is_unsigned and asked == "relu" else asked

    @property
    def tables(self) -> int:
        return fewest_tables(self.product.problem, self.activation)

    @property
    def filter_order(self) -> Array | None:
        """For an output of bytes, as chunks.cuh has them."""
        if not self.product.problem.output.has_codes:
            return None
        return np.arange(self.channels).reshape(-1, 4, 2, 2).swapaxes(1, 2).ravel()

    @property
    def cluster(self) -> int:
        return 2 if self.sharing else 1

    @cached_property
    def rows(self) -> int:
        """Of tiles, or of the pairs that clusters take."""
        return ceil_div(self.product.rows, self.tile_m * (1 + (self.sharing == Sharing.FILTERS)))

    @cached_property
    def columns(self) -> int:
        width = self.tile_n * (1 + (self.sharing == Sharing.PIXELS))
        return ceil_div(self.product.op.channels, width)

    @cached_property
    def clusters(self) -> int:
        most = self.product.target.multiprocessors // self.cluster
        if self.filters_stay:  # Each block must keep to one column.
            most -= most % self.columns
        return min(most, self.rows * self.columns)

    @cached_property
    def waves(self) -> int:
        return ceil_div(self.rows * self.columns, self.clusters)

    @property
    def out_row_bytes(self) -> int:
        return self.tile_n // self.halves * self.product.problem.output.element_bytes

    @property
    def chunk_row_bytes(self) -> int:
        return 64 if self.out_row_bytes % 128 else 128

    @property
    def buffers(self) -> int:
        """The chunks of output that a warp has room for."""
        chunks = self.tile_m // self.groups // 64 * self.out_row_bytes // self.chunk_row_bytes
        return chunks if self.has_residual else min(2, chunks)

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * SLAB_BYTES

    @property
    def fixed_bytes(self) -> int:
        chunks = self.teams * self.groups * 64 * self.buffers * self.chunk_row_bytes
        return HEADER_BYTES * self.tables + chunks

    @cached_property
    def stages(self) -> int:
        slabs = self.window.slabs
        fitting = (self.product.target.shared_bytes - self.fixed_bytes) // self.stage_bytes
        stages = min(fitting, MOST_STAGES, self.waves * slabs)
        return stages - stages % slabs if self.filters_stay else stages

    @property
    def band_height(self) -> int:
        filter_bytes = self.product.op.channels * self.window.slabs * SLAB_BYTES
        is_cached = self.filters_stay or filter_bytes <= CACHED_FILTER_BYTES
        return 1 if is_cached else BAND_HEIGHT

    @property
    def fits(self) -> bool:
        if not self.clusters or (self.filters_stay and self.waves == 1):
            return False
        if self.sharing == Sharing.PIXELS and self.product.op.channels <= self.tile_n:
            return False
        needed = min(3, self.waves * self.window.slabs)
        return self.out_row_bytes % 64 == 0 and self.stages >= needed

    def geometry(self) -> Geometry:
        shared = self.fixed_bytes + self.stages * self.stage_bytes
        threads = 128 * (self.teams * self.groups + 1)
        return Geometry((self.clusters, 1, self.cluster), threads, shared, self.cluster)

    def _bias(self, site: Site) -> Buffer:
        if self.tables == 1:
            return site.weight("bias")
        order = slice(None) if self.filter_order is None else self.filter_order
        return site.constant(
            "tables", lambda: np.array(tables_of(site, self.tables)[:, order], order="C")
        )

    def arguments(self, site: Site) -> tuple[Argument, ...]:
        """The `Maps` and the `Arguments` of the kernel."""
        from tunebench.devices import tensor_maps

        product, window = self.product, self.window
        pixels = self.tile_m // (1 + (self.sharing == Sharing.PIXELS))
        filters = self.tile_n // (2 if self.sharing == Sharing.FILTERS else self.halves)
        size = product.problem.output.element_bytes
        box, exact = (16, self.chunk_row_bytes // size), COPIED_AS[size]
        y, residual = (
            tensor_maps.tiled(buffer, (product.rows, self.channels), box, exact)
            for buffer in (site.output, site.second_input or site.output)
        )
        height = self.band_height
        last_band, last_row = divmod(self.rows - 1, height)
        bands = map(divisor, (height * self.columns, height, last_row + 1))
        schedule: Argument = self.rows * self.columns, int(self.sharing), last_band, *bands
        epilogue = self._bias(site), self.channels, int(self.has_residual)
        ring = divisor(self.stages), self.buffers, int(self.filters_stay)
        weights = window.filters(site, filters, self.filter_order)
        maps = window.pixels(site, pixels), weights, y, residual
        return maps, (*epilogue, window.argument, schedule, *ring)

    def cycles(self) -> float:
        outputs, slabs = self.tile_m * self.tile_n, self.window.slabs
        pixels = self.tile_m / (1 + (self.sharing == Sharing.PIXELS))
        filters = self.tile_n / (1 + (self.sharing == Sharing.FILTERS)) * (not self.filters_stay)
        reading = self.tile_m * (1 + self.tile_n / 64)
        main = slabs * max(outputs / 32, 1.35 * reading, (pixels + filters) * SLAB_BYTES / 70)
        is_curved, is_narrow = self.activation not in ("none", "relu"), self.chunk_row_bytes < 128
        epilogue = 500 + outputs / self.groups * (0.12 + 0.12 * is_curved + 0.05 * is_narrow)
        later = max(main, (main + epilogue) / self.teams)  # Teams take turns at the tensor cores.
        start = LAUNCH_CYCLES + 600 + 150 * (self.cluster - 1)
        return start + main + epilogue + (self.waves - 1) * later

    def candidate(self) -> Candidate:
        sizes = {"TILE_M": self.tile_m, "TILE_N": self.tile_n}
        sizes |= {"TEAMS": self.teams, "GROUPS": self.groups}
        kernel = kernel_for(
            "conv_persistent",
            self.product.problem,
            **sizes,
            GATE=self.gate,
            ACTIVATION=self.activation,
            **table_macros(self.product.problem, self.tables),
        )
        return one_launch(self.name, kernel, self.geometry, self.arguments)


def applies(product: Product) -> bool:
    problem, size = product.problem, product.problem.output.element_bytes
    is_narrow = problem.is_scaled and size <= 2
    return (
        Window(product).applies
        and product.op.pool == 1
        and (is_narrow or problem.x.element == problem.output.element)
        and all(residual.element_bytes == size for residual in problem.inputs[1:])
        and problem.output.shape[-1] * size % 16 == 0
    )


def _tiles(product: Product) -> Sequence[tuple[int, int, int, int]]:
    return PROMOTING_TILES if product.problem.math == "fp8" else TILES


def schedules(product: Product) -> Iterator[Schedule]:
    for tile in _tiles(product) if applies(product) else ():
        if not product.wanted.may_start((plain := Schedule(product, *tile)).name):
            continue
        shared = (replace(plain, sharing=sharing) for sharing in Sharing)
        yield from (each for each in (replace(plain, filters_stay=True), *shared) if each.fits)


def propose(product: Product) -> Iterator[Proposal]:
    return (Proposal(each.candidate(), each.cycles()) for each in schedules(product))


def refitted(product: Product) -> str:
    """The wanted name, unless its tiles fill their waves far worse than others at this size."""
    name = product.wanted.name
    if not (held := next((each for each in schedules(product) if each.name == name), None)):
        return name
    limit = held.cycles() / WORTH_A_REFIT
    plain = (Schedule(product, *tile) for tile in _tiles(product))
    better = (each for each in plain if each.cycles() < limit and each.fits)
    return min(better, key=Schedule.cycles, default=held).name
