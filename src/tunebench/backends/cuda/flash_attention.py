"""Fused attention over whole sequences: what its kernels are told, and those for every tier.

These are kernels/attention_mma.cu and attention_fma.cu.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.scaled import output_argument
from tunebench.devices.base import Buffer
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir.ops import Shape
from tunebench.ir.problem import Problem

LARGEST_HEAD = 256


@dataclass(frozen=True)
class Rows:
    """Where a tensor of heads lies, in elements."""

    start: Buffer
    offset: int
    strides: Shape
    """Along `Flash.axes`."""

    @property
    def argument(self) -> Argument:
        return self.start, self.offset, *self.strides[::-1]


@dataclass(frozen=True)
class Scoring:
    """How products become scores, as kernels/attention_heads.cuh or attention_strided.cuh asks."""

    defines: dict[str, int | str]
    scale: float
    """For a softmax that uses exp2."""
    terms: Callable[[Site], Iterable[Argument]]
    roomy: bool = True
    """Not where much is read through the L1 cache."""


@dataclass(frozen=True)
class Flash:
    """One problem, as kernels/attention_operands.cuh sees it."""

    name: str
    problem: Problem
    target: Target
    axes: Shape
    """Of the queries: the items, any others, and the tokens."""
    keys: int
    head: int
    key_size: int
    value_size: int
    piece: int
    """The most elements, up to 16 bytes, that divide each head and the place where it starts."""
    operands: Callable[[Site], tuple[Rows, Rows, Rows, Rows]]
    """The queries, keys, values and output."""
    scoring: Callable[[int | None], Scoring]
    """For a kernel with this many keys in a tile, or None for one without tensor cores."""
    causal: bool = False

    @property
    def length(self) -> int:
        return self.axes[-1]

    def tasks(self, queries: int) -> int:
        """With this many queries in each."""
        return prod(self.axes[:-1]) * ceil_div(self.length, queries)

    @property
    def crowded(self) -> bool:
        return self.tasks(64) >= self.target.multiprocessors

    def kernel(self, kind: str, scoring: Scoring, **tile: int) -> Kernel:
        sizes = {"HEAD": self.head, "KEY_SIZE": self.key_size, "VALUE_SIZE": self.value_size}
        layout = {"AXES": len(self.axes) - 1, "PIECE": self.piece, "CAUSAL": self.causal}
        defines = {**sizes, **layout, **tile, **scoring.defines}
        return kernel_for(f"attention_{kind}", self.problem, **defines)

    def argument(self, scoring: Scoring, queries: int, site: Site) -> Argument:
        """The kernels' `Attention`, for tasks of this many queries."""
        tensors = *(x.argument for x in self.operands(site)), *scoring.terms(site)
        *outer, length = self.axes
        divisors = map(divisor, (ceil_div(length, queries), prod(outer), *outer[::-1]))
        codes = [output_argument(site)] if self.problem.output.has_codes else []
        return *tensors, *divisors, length, self.keys, scoring.scale, 0, *codes


@dataclass(frozen=True)
class Tile:
    """A block of attention_mma.cu."""

    teams: int
    """Of `splits` warps and 16 queries each."""
    keys: int
    splits: int = 1
    stages: int = 1

    @property
    def label(self) -> str:
        split, staged = f"_split{self.splits}" * (self.splits > 1), "_s2" * (self.stages > 1)
        return f"q{16 * self.teams}_k{self.keys}{split}{staged}"


def candidates(flash: Flash, tiles: Iterable[Tile], most_keys: int = 64) -> Iterator[Candidate]:
    """Those of `tiles` that fit, and then those of plain FMA, which hold up to `most_keys`."""
    tensor_cores, room = flash.problem.precision.tensor_cores, flash.target.shared_bytes
    head_bytes = flash.head * flash.problem.x.element_bytes
    if head_bytes % 16 or flash.head > LARGEST_HEAD:
        return

    def tile_bytes(keys: int) -> int:
        return keys * (2 * (head_bytes + 16) + 4) + 16

    def block(
        kind: str, label: str, queries: int, threads: int, shared: int, **sizes: int
    ) -> Candidate:
        scoring = flash.scoring(sizes["KEYS"] if kind == "mma" else None)
        return one_launch(
            f"{flash.name}_{kind}_{label}",
            flash.kernel(kind, scoring, **sizes),
            partial(Geometry, (flash.tasks(queries),), threads, shared, roomy=scoring.roomy),
            lambda site: (flash.argument(scoring, queries, site),),
        )

    for tile in tiles if tensor_cores and flash.head % 16 == 0 else ():
        threads = 32 * tile.teams * tile.splits
        sums_bytes = threads * (2 * flash.head + 32) * (tile.splits > 1)
        shared = max(tile.stages * tile.splits * tile_bytes(tile.keys), sums_bytes)
        if shared <= room:
            sizes = {"KEYS": tile.keys, "SPLITS": tile.splits, "STAGES": tile.stages}
            yield block("mma", tile.label, 16 * tile.teams, threads, shared, **sizes)
    keys = next((n for n in (64, 32) if n <= most_keys and tile_bytes(n) <= room), 16)
    for lanes in (4,) if tensor_cores or keys < 32 else (4, 8, 1):
        yield block("fma", f"l{lanes}", 128 // lanes, 128, tile_bytes(keys), KEYS=keys, LANES=lanes)
