"""Launches kernels/attention_mma.cu and attention_fma.cu: fused attention over whole sequences."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from math import e, log2, sqrt

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.devices.base import Buffer
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir.problem import Problem

LARGEST_HEAD = 128


@dataclass(frozen=True)
class Heads:
    """Where a tensor of heads starts, and its strides in elements."""

    start: Buffer
    item: int
    head: int
    token: int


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


def softmax_scale(head: int) -> float:
    """For a softmax that uses exp2."""
    return log2(e) / sqrt(head)


@dataclass(frozen=True)
class Flash:
    """The kernels for one problem, whose output is [batch, length, heads * head]."""

    problem: Problem
    target: Target
    heads: int
    groups: int
    operands: Callable[[Site], tuple[Heads, Heads, Heads]]
    """The queries, keys and values."""
    causal: bool = False
    packed: bool = False

    @property
    def head(self) -> int:
        return self.problem.output.shape[-1] // self.heads

    @property
    def crowded(self) -> bool:
        batch, length, _ = self.problem.output.shape
        return batch * self.heads * ceil_div(length, 64) >= self.target.multiprocessors

    def _tile_bytes(self, keys: int) -> int:
        return keys * (2 * (self.head * self.problem.x.element_bytes + 16) + 4)

    def _arguments(self, site: Site) -> tuple[Argument, ...]:
        operands = ((x.start, x.item, x.head, x.token) for x in self.operands(site))
        mask, length = None if self.causal else site.second_input, self.problem.output.shape[1]
        sizes = length, divisor(self.heads // self.groups), softmax_scale(self.head)
        return ((*operands, mask, site.output, *sizes),)

    def _candidate(
        self, kind: str, label: str, queries: int, threads: int, shared: int, **defines: int
    ) -> Candidate:
        batch, length, _ = self.problem.output.shape
        grid = ceil_div(length, queries), self.heads, batch
        defines = {"HEAD": self.head, "CAUSAL": self.causal, "PACKED": self.packed, **defines}
        kernel = kernel_for(f"attention_{kind}", self.problem, **defines)
        geometry = partial(Geometry, grid, threads, shared, roomy=True)
        technique = "packed" if self.packed else "flash"
        return one_launch(f"{technique}_{kind}_{label}", kernel, geometry, self._arguments)

    def candidates(self, tiles: Iterable[Tile]) -> Iterator[Candidate]:
        tensor_cores, room = self.problem.precision.tensor_cores, self.target.shared_bytes
        if self.head * self.problem.x.element_bytes % 16 or self.head > LARGEST_HEAD:
            return
        for tile in tiles if tensor_cores and self.head % 16 == 0 else ():
            threads = 32 * tile.teams * tile.splits
            sums_bytes = threads * (2 * self.head + 16) * (tile.splits > 1)
            shared = max(tile.stages * tile.splits * self._tile_bytes(tile.keys), sums_bytes)
            if shared <= room:
                sizes = {"KEYS": tile.keys, "SPLITS": tile.splits, "STAGES": tile.stages}
                yield self._candidate("mma", tile.label, 16 * tile.teams, threads, shared, **sizes)
        keys = 64 if self._tile_bytes(64) <= room else 32
        for lanes in (4,) if tensor_cores else (4, 8, 1):
            sizes, shared = {"KEYS": keys, "LANES": lanes}, self._tile_bytes(keys)
            yield self._candidate("fma", f"l{lanes}", 128 // lanes, 128, shared, **sizes)
