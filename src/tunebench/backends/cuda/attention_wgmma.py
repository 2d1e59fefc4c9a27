"""Launches kernels/attention_wgmma.cu: fused attention by the tensor copy engine and wgmma."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.flash_attention import Flash, Rows, Scoring
from tunebench.backends.cuda.launching import one_launch
from tunebench.devices.launches import Argument, Geometry, ceil_div, round_up
from tunebench.errors import UnimplementedError

LARGEST_HEAD, MOST_STAGES = 128, 4
RESERVED_BYTES = 1024
"""The shared memory that the system takes for each block."""


@dataclass(frozen=True)
class Block:
    groups: int
    """Warpgroups of 64 queries."""
    most_keys: int
    blocks: int = 1
    """How many share a multiprocessor."""
    turns: bool = False
    """Whether the warpgroups start their products in turn."""

    @property
    def queries(self) -> int:
        return 64 * self.groups

    @property
    def label(self) -> str:
        return f"q{self.queries}_k{self.most_keys}" + "_turns" * self.turns

    def keys(self, count: int) -> int:
        """In a tile: the fewest that need no more tiles than the most would."""
        return round_up(ceil_div(count, ceil_div(count, self.most_keys)), 16)


def _blocks(flash: Flash) -> list[Block]:
    """The best guess first."""
    if flash.head > 64:
        return [Block(2, 128, turns=True), Block(1, 64, 2)]
    if flash.keys <= 64:  # With one small tile there is nothing to overlap, and mma is faster.
        return []
    few = [Block(1, 128, 2), Block(1, 64, 3)]
    many = [Block(3, 128, turns=True), Block(2, 128, turns=True)]
    if "TABLE" in flash.scoring(128).defines:
        few, many = [Block(1, 64, 3)], [Block(2, 128)]
    many.sort(key=lambda block: round_up(flash.length, block.queries))
    is_large = flash.keys > 128 and flash.tasks(128) >= flash.target.multiprocessors
    return many + few if is_large else few + many


def _panel(flash: Flash) -> int:
    return 64 if flash.head > 32 else 32


def _shared_bytes(flash: Flash, block: Block, stages: int, query_stages: int) -> int:
    keys = block.keys(flash.keys)
    rows = (query_stages + 1) * block.queries + 2 * stages * keys
    biases, barriers = stages * (4 * keys + 16), 16 * (query_stages + 2 * stages)
    return rows * 2 * round_up(flash.head, _panel(flash)) + biases + barriers


def _arguments(flash: Flash, block: Block, scoring: Scoring, site: Site) -> tuple[Argument, ...]:
    from tunebench.devices.row_maps import row_map

    def tensor_map(rows: Rows, count: int, size: int, box: int) -> bytes:
        pitch = rows.strides[-1] if count > 1 else size
        if pitch <= 0:
            raise UnimplementedError("the copy engine reads only rows that follow each other")
        return row_map(rows.start, (count, size), pitch, (box, _panel(flash)), flash.problem.math)

    (q, k, v, y), keys = flash.operands(site), block.keys(flash.keys)
    y = q if flash.problem.output.has_codes else y  # Those are written without the copy engine.
    return (
        tensor_map(q, flash.length, flash.key_size, block.queries),
        tensor_map(k, flash.keys, flash.key_size, keys),
        tensor_map(v, flash.keys, flash.value_size, keys),
        tensor_map(y, flash.length, flash.value_size, 16),
        flash.argument(scoring, block.queries, site),
        flash.tasks(block.queries),
    )


def _applies(flash: Flash) -> bool:
    problem = flash.problem
    return (
        flash.target.tier == 90
        and problem.output.element_bytes <= problem.x.element_bytes == 2
        and flash.piece == 8
        and flash.head % 16 == 0
        and flash.head <= LARGEST_HEAD
    )


def candidates(flash: Flash) -> Iterator[Candidate]:
    for block in _blocks(flash) if _applies(flash) else ():
        keys = block.keys(flash.keys)
        room = (flash.target.shared_bytes + RESERVED_BYTES) // block.blocks - RESERVED_BYTES
        depths = [(n, n if keys >= flash.keys else 2) for n in range(MOST_STAGES, 1, -1)]
        fitting = [x for x in (*depths, (2, 1)) if _shared_bytes(flash, block, *x) <= room]
        if not fitting:
            continue
        (stages, query_stages), scoring = fitting[0], flash.scoring(keys)
        sizes = {"GROUPS": block.groups, "KEYS": keys, "BLOCKS": block.blocks}
        sizes |= {"STAGES": stages, "QUERY_STAGES": query_stages, "TURNS": block.turns}
        grid = min(flash.tasks(block.queries), block.blocks * flash.target.multiprocessors)
        threads = 128 * block.groups + (128 if block.groups > 1 else 32)
        shared = _shared_bytes(flash, block, stages, query_stages)
        yield one_launch(
            f"{flash.name}_wgmma_{block.label}",
            flash.kernel("wgmma", scoring, **sizes),
            partial(Geometry, (grid,), threads, shared, roomy=scoring.roomy),
            partial(_arguments, flash, block, scoring),
        )
