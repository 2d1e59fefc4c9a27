"""Launches the attention kernels under kernels/attention_strided.cuh, and writes their score."""

from collections.abc import Iterator
from functools import partial
from math import gcd, prod

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.flash_attention import Tile, blocks
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.backends.cuda.mapping import float_literal
from tunebench.devices.base import Buffer
from tunebench.devices.compiler import C_TYPES
from tunebench.devices.launches import (
    Argument,
    Geometry,
    ceil_div,
    check_indexable,
    divisor,
    round_up,
)
from tunebench.devices.tiers import Target
from tunebench.ir.ops import Access, Call, Load, MapStep, StridedAttention
from tunebench.ir.problem import Problem


def _score(op: StridedAttention, problem: Problem) -> str:
    def expression(step: MapStep) -> str:
        if isinstance(step, Call):
            return f"fn::{step.function}({', '.join(f'v{n}' for n in step.arguments)})"
        if not isinstance(step, Load):
            return float_literal(step)
        source, (*_, down, across) = step.source, step.access.strides
        kind = C_TYPES[problem.inputs[source].element] if isinstance(source, int) else "float"
        return f"term<{op.terms.index(step)}, {kind}, {int(down != 0)}, {across}>(query, key)"

    values = (f"v{number} = {expression(step)}" for number, step in enumerate(op.score, 1))
    return f"const float {', '.join(['v0 = product', *values])}, result = v{len(op.score)};"


def _piece(op: StridedAttention, problem: Problem) -> int:
    """The most elements, up to 16 bytes, that divide each head and the place where it starts."""
    places = [n for x in op.operands for n in (x.access.offset, *x.access.strides[:-1])]
    items = (problem.inputs[int(x.source)].item_size for x in op.operands)
    return gcd(16 // problem.x.element_bytes, op.key_size, op.value_size, *places, *items)


def _arguments(op: StridedAttention, tiles: int, site: Site) -> tuple[Argument, ...]:
    def rows(start: Buffer, item: int, access: Access) -> Argument:
        *outer, token, _ = access.strides
        return start, access.offset, token, *outer[::-1], item

    def read(load: Load) -> Argument:
        if isinstance(source := load.source, int):
            return rows(site.inputs[source], site.problem.inputs[source].item_size, load.access)
        check_indexable("The bias", site.weights[source].shape)
        return rows(site.weight(source), 0, load.access)

    *outer, length = op.axes
    output = rows(site.output, site.problem.output.item_size, op.written)
    tensors = *map(read, op.operands), output, *map(read, op.terms)
    return ((*tensors, *map(divisor, (tiles, *outer[::-1])), length, op.keys, 0),)


def _tiles(heads: int, length: int, keys: int, target: Target) -> list[Tile]:
    """The best guess first. None has more warps or keys than a short sequence can use."""
    crowded = heads * ceil_div(length, 64) >= target.multiprocessors
    teams = [min(n, ceil_div(length, 16)) for n in ((4, 8, 2) if crowded else (2, 4, 1))]
    tiles = [Tile(n, min(64, round_up(keys, 16))) for n in teams]
    if keys > 64:
        tiles += [each for n in teams for each in (Tile(n, 64, stages=2), Tile(n, 128))]
    if keys >= 256 and not crowded:
        tiles.insert(0 if length <= 32 else 1, Tile(teams[0], 64, splits=4))
    return list(dict.fromkeys(tiles))


def candidates(op: StridedAttention, problem: Problem, target: Target) -> Iterator[Candidate]:
    heads, length = problem.batch * prod(op.axes[:-1]), op.axes[-1]
    head = round_up(max(op.key_size, op.value_size), 16 if problem.precision.tensor_cores else 4)
    defines: dict[str, int | str] = {
        "HEAD": head,
        "AXES": len(op.axes),
        "KEY_SIZE": op.key_size,
        "VALUE_SIZE": op.value_size,
        "PIECE": _piece(op, problem),
        "SCORE": _score(op, problem),
        "TERMS": len(op.terms),
        "ZERO_IF_UNDEFINED": op.zero_if_undefined,
    }
    tiles = _tiles(heads, length, op.keys, target)
    for block in blocks(problem, target, head, tiles, most_keys=round_up(op.keys, 16)):
        down = ceil_div(length, block.queries)
        # Terms are read through the L1 cache.
        sizes, roomy = ((heads * down,), block.threads, block.shared_bytes), not op.terms
        yield one_launch(
            f"strided_{block.kind}_{block.label}",
            kernel_for(f"attention_{block.kind}", problem, **defines, **block.defines),
            partial(Geometry, *sizes, roomy=roomy),
            partial(_arguments, op, down),
        )
