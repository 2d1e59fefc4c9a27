"""Tiles and launches the kernels that are built on kernels/two_passes.cuh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import SECTOR_BYTES, gpu_of
from tunebench.devices.base import Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor, round_up
from tunebench.devices.tiers import Target
from tunebench.ir.problem import Problem

LARGEST_CLUSTER, MOST_TILES = 8, 32
LARGE_TILE_BYTES = 128 << 10
"""Each tile adds up the sums of all the others, so there are more only if they are this large."""
THREADS = 256
WIDE_SLICE_BYTES, NARROW_SLICE_BYTES = 256, 64
"""Memory is read faster in wide slices. Narrow ones share out the weights among more blocks."""
WIDEST_SLICE = 128
"""In vectors. A block needs a thread for each."""
LARGEST_LONE_TILE_BYTES = 40 << 10
"""While multiprocessors are idle, larger tiles take longer than a second launch would."""


def _power_of_two_in(number: int) -> int:
    """The largest that is no more than it, or 0."""
    return 1 << number.bit_length() >> 1


@dataclass(frozen=True)
class Variant:
    """An item is cut into chunks of rows and slices of channels, with a block for each tile."""

    chunks: int
    chunk_rows: int
    slices: int
    slice_channels: int
    threads: int
    clustered: bool
    holds_weights: bool = False

    @property
    def tiles(self) -> int:
        return self.chunks * self.slices

    @property
    def name(self) -> str:
        technique = "cluster" if self.clustered else "two_launches"
        return (
            f"{technique}_{self.chunks}x{self.slices}_t{self.threads}{'_held' * self.holds_weights}"
        )


@dataclass(frozen=True)
class TwoPasses:
    """Of a problem whose first input is [batch, length, channels]."""

    problem: Problem
    kernel: Callable[..., Kernel]
    """Is given the macros that depend on the variant."""
    vector: int
    granule: int
    """The channels of a slice are a multiple of this."""
    sums: Callable[[int], int]
    """How many a tile of so many channels shares. They fill whole vectors."""
    members: Callable[[Site], tuple[Argument, ...]]
    """Those of the kernel's struct that follow its tiling."""
    weights_a_channel: int = 0
    """Of each pass, that could be held in shared memory."""

    def variant(self, tiles: int, threads: int, clustered: bool) -> Variant:
        """With about so many tiles."""
        (_, length, channels), size = self.problem.x.shape, self.problem.x.element_bytes
        has_few_rows = length // tiles < max(8, 4 * self.weights_a_channel)
        narrowest = (NARROW_SLICE_BYTES if has_few_rows else WIDE_SLICE_BYTES) // size
        most = max(1, channels // round_up(narrowest, self.granule))
        wanted = next(n for n in range(min(tiles, most), 0, -1) if tiles % n == 0)
        width = round_up(ceil_div(channels, wanted), round_up(SECTOR_BYTES // size, self.granule))
        width = min(width, round_up(WIDEST_SLICE * self.vector, self.granule), channels)
        slices = ceil_div(channels, width)
        rows = ceil_div(length, max(1, tiles // slices))
        threads = max(threads, round_up(max(width, self.sums(width)) // self.vector, 32))
        return Variant(ceil_div(length, rows), rows, slices, width, threads, clustered)

    def _weight_bytes(self, v: Variant) -> int:
        """Those that a block would hold."""
        weights = (1 + v.clustered) * v.slice_channels * self.weights_a_channel
        return weights * self.problem.x.element_bytes

    def shared_bytes(self, v: Variant) -> int:
        """As `Tile` lays them out."""
        sums = (1 + v.clustered * v.tiles) * self.sums(v.slice_channels)
        floats = v.threads * self.vector + round_up(2 * v.slice_channels + sums, 4) + 4
        return 4 * floats + v.holds_weights * self._weight_bytes(v)

    def _bind(self, v: Variant, kernel: Kernel, site: Site) -> Launch:
        (batch, length, channels), sums = self.problem.x.shape, self.sums(v.slice_channels)
        grid, cluster = (batch, 1, v.tiles), v.tiles if v.clustered else 1
        geometry = Geometry(grid, v.threads, self.shared_bytes(v), cluster)
        partials = None if v.clustered else site.scratch(4 * prod(grid) * sums)
        tiling = length, channels, v.chunk_rows, v.slice_channels, divisor(v.slices), sums, partials
        work = tiling, *self.members(site)
        launcher = partial(gpu_of(site.device).launcher, kernel, geometry, work)
        if v.clustered:
            return launcher(entry="both_passes")
        return in_order([launcher(entry="first_pass"), launcher(entry="second_pass")])

    def candidate(self, v: Variant) -> Candidate:
        kernel = self.kernel(CLUSTERED=v.clustered, HOLDS_WEIGHTS=v.holds_weights)
        return Candidate(v.name, partial(self._bind, v, kernel), (kernel,))

    def _variants(self, target: Target) -> Iterator[Variant]:
        """Two blocks for each multiprocessor are best, as far as a cluster can have them."""
        x, batch = self.problem.x, self.problem.batch
        wanted = _power_of_two_in(max(2, 2 * target.multiprocessors // batch))
        few = min(wanted, LARGEST_CLUSTER)
        sizes = (few, THREADS), (few // 2 if few == wanted else few, 2 * THREADS)
        together = [self.variant(*each, clustered=True) for each in sizes if target.tier == 90]
        together = [v for v in together if 1 < v.tiles <= LARGEST_CLUSTER]
        large = _power_of_two_in(x.nbytes // batch // LARGE_TILE_BYTES)
        many = min(2 * wanted, max(MOST_TILES, large))
        apart = [self.variant(tiles, THREADS, clustered=False) for tiles in (many, many // 2)]
        cluster_is_slow = wanted > 2 * few and x.nbytes > batch * few * LARGEST_LONE_TILE_BYTES
        first, second = (apart, together) if cluster_is_slow else (together, apart)
        for v in (*first[:1], *second[:1], *first[1:], *second[1:]):
            if (own := self.shared_bytes(v)) <= target.shared_bytes:
                blocks = min(ceil_div(batch * v.tiles, target.multiprocessors), 4)
                room = target.shared_bytes // blocks - own
                yield replace(v, holds_weights=0 < self._weight_bytes(v) <= room)

    def candidates(self, target: Target) -> Iterator[Candidate]:
        return map(self.candidate, {v.name: v for v in self._variants(target)}.values())
