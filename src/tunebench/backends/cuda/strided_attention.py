"""Attention of any layout and score, on the kernels of `flash_attention` and `attention_wgmma`."""

from collections.abc import Iterator
from functools import partial
from math import gcd

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import attention_wgmma, flash_attention
from tunebench.backends.cuda.flash_attention import Flash, Rows, Tile
from tunebench.backends.cuda.score_parts import read, scoring
from tunebench.devices.launches import ceil_div, round_up
from tunebench.devices.tiers import Target
from tunebench.ir.ops import StridedAttention
from tunebench.ir.problem import Problem


def _piece(op: StridedAttention, problem: Problem) -> int:
    accesses = *(x.access for x in op.operands), op.written
    places = [n for x in accesses for n in (x.offset, *x.strides[:-1])]
    items = (problem.inputs[x.input_number].item_size for x in op.operands)
    return gcd(16 // problem.x.element_bytes, op.key_size, op.value_size, *places, *items)


def _operands(op: StridedAttention, site: Site) -> tuple[Rows, Rows, Rows, Rows]:
    q, k, v = (read(x, site) for x in op.operands)
    strides = site.problem.output.item_size, *op.written.strides[:-1]
    return q, k, v, Rows(site.output, op.written.offset, strides)


def _tiles(flash: Flash) -> list[Tile]:
    """The best guess first. None has more warps or keys than a short sequence can use."""
    length, keys, crowded = flash.length, flash.keys, flash.crowded
    teams = [min(n, ceil_div(length, 16)) for n in ((4, 8, 2) if crowded else (2, 4, 1))]
    tiles = [Tile(n, min(64, round_up(keys, 16))) for n in teams]
    if keys > 64:
        tiles += [each for n in teams for each in (Tile(n, 64, stages=2), Tile(n, 128))]
    if keys >= 256 and not crowded:
        tiles.insert(0 if length <= 32 else 1, Tile(teams[0], 64, splits=4))
    return list(dict.fromkeys(tiles))


def candidates(op: StridedAttention, problem: Problem, target: Target) -> Iterator[Candidate]:
    head = round_up(max(op.key_size, op.value_size), 16 if problem.precision.tensor_cores else 4)
    flash = Flash(
        *("strided", problem, target),
        axes=(problem.batch, *op.axes),
        keys=op.keys,
        head=head,
        key_size=op.key_size,
        value_size=op.value_size,
        piece=_piece(op, problem),
        operands=partial(_operands, op),
        scoring=partial(scoring, op, problem),
    )
    yield from attention_wgmma.candidates(flash)
    yield from flash_attention.candidates(flash, _tiles(flash), most_keys=round_up(op.keys, 16))
