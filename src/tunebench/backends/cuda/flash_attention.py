"""Launches kernels/attention_mma.cu and attention_fma.cu: fused attention over whole sequences."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from math import e, log2

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.devices.base import Buffer
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir.ops import Attention
from tunebench.ir.problem import Problem

LARGEST_HEAD = 256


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


def softmax_scale(op: Attention, head: int) -> float:
    """For a softmax that uses exp2."""
    return log2(e) * op.score_scale(head)


def score_defines(op: Attention) -> dict[str, int | str]:
    return {"WINDOW": op.window or 0, "CAP": f"{float(op.cap or 0)}f"}


@dataclass(frozen=True)
class Flash:
    """The kernels for one problem, whose output is [batch, length, heads * head]."""

    op: Attention
    problem: Problem
    target: Target
    operands: Callable[[Site], tuple[Heads, Heads, Heads]]
    """The queries, keys and values."""

    @property
    def head(self) -> int:
        return self.problem.output.shape[-1] // self.op.heads

    @property
    def crowded(self) -> bool:
        batch, length, _ = self.problem.output.shape
        return batch * self.op.heads * ceil_div(length, 64) >= self.target.multiprocessors

    def _tile_bytes(self, keys: int) -> int:
        return keys * (2 * (self.head * self.problem.x.element_bytes + 16) + 4)

    def _arguments(self, site: Site) -> tuple[Argument, ...]:
        operands = ((x.start, x.item, x.head, x.token) for x in self.operands(site))
        op, length = self.op, self.problem.output.shape[1]
        mask = None if op.length else site.second_input
        sizes = length, divisor(op.heads // op.key_heads), softmax_scale(op, self.head)
        return ((*operands, mask, site.output, *sizes),)

    def _candidate(
        self, kind: str, label: str, queries: int, threads: int, shared: int, **defines: int
    ) -> Candidate:
        op, (batch, length, _) = self.op, self.problem.output.shape
        grid = ceil_div(length, queries), op.heads, batch
        defines = {"HEAD": self.head, "CAUSAL": bool(op.length), "PACKED": op.packed, **defines}
        kernel = kernel_for(f"attention_{kind}", self.problem, **defines, **score_defines(op))
        geometry = partial(Geometry, grid, threads, shared, roomy=True)
        technique = "packed" if op.packed else "flash"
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
        keys = next((n for n in (64, 32) if self._tile_bytes(n) <= room), 16)
        for lanes in (4,) if tensor_cores or keys < 32 else (4, 8, 1):
            sizes, shared = {"KEYS": keys, "LANES": lanes}, self._tile_bytes(keys)
            yield self._candidate("fma", f"l{lanes}", 128 // lanes, 128, shared, **sizes)
