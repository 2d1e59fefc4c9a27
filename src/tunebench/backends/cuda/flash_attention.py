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


@dataclass(frozen=True)
class Block:
    """A block of either kernel, as it is launched."""

    kind: str
    """`mma` or `fma`."""
    label: str
    queries: int
    threads: int
    shared_bytes: int
    defines: dict[str, int]


def blocks(
    problem: Problem, target: Target, head: int, tiles: Iterable[Tile], most_keys: int = 64
) -> Iterator[Block]:
    """Those of `tiles` that fit, and then those of plain FMA, which hold up to `most_keys`."""
    tensor_cores, room = problem.precision.tensor_cores, target.shared_bytes
    head_bytes = head * problem.x.element_bytes
    key_bytes = 2 * (head_bytes + 16) + 4
    if head_bytes % 16 or head > LARGEST_HEAD:
        return
    for tile in tiles if tensor_cores and head % 16 == 0 else ():
        threads = 32 * tile.teams * tile.splits
        sums_bytes = threads * (2 * head + 16) * (tile.splits > 1)
        shared = max(tile.stages * tile.splits * tile.keys * key_bytes, sums_bytes)
        if shared <= room:
            sizes = {"KEYS": tile.keys, "SPLITS": tile.splits, "STAGES": tile.stages}
            yield Block("mma", tile.label, 16 * tile.teams, threads, shared, sizes)
    keys = next((n for n in (64, 32) if n <= most_keys and n * key_bytes <= room), 16)
    for lanes in (4,) if tensor_cores or keys < 32 else (4, 8, 1):
        sizes = {"KEYS": keys, "LANES": lanes}
        yield Block("fma", f"l{lanes}", 128 // lanes, 128, keys * key_bytes, sizes)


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

    def _arguments(self, site: Site) -> tuple[Argument, ...]:
        operands = ((x.start, x.item, x.head, x.token) for x in self.operands(site))
        op, length = self.op, self.problem.output.shape[1]
        mask = None if op.length else site.second_input
        sizes = length, divisor(op.heads // op.key_heads), softmax_scale(op, self.head)
        return ((*operands, mask, site.output, *sizes),)

    def candidates(self, tiles: Iterable[Tile]) -> Iterator[Candidate]:
        op, (batch, length, _) = self.op, self.problem.output.shape
        options = {"CAUSAL": bool(op.length), "PACKED": op.packed}
        for block in blocks(self.problem, self.target, self.head, tiles):
            grid = ceil_div(length, block.queries), op.heads, batch
            defines = {"HEAD": self.head, **options, **block.defines, **score_defines(op)}
            yield one_launch(
                f"{'packed' if op.packed else 'flash'}_{block.kind}_{block.label}",
                kernel_for(f"attention_{block.kind}", self.problem, **defines),
                partial(Geometry, grid, block.threads, block.shared_bytes, roomy=True),
                self._arguments,
            )
