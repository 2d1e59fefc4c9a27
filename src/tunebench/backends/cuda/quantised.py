"""Weights that stay in GGML's blocks: a product of a few rows, and unpacking for all else."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import cast

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import (
    KERNELS,
    by_block_size,
    covering,
    gpu_of,
    kernel_for,
)
from tunebench.backends.cuda.techniques.conv_tiled import WIDEST_TILE
from tunebench.backends.cuda.tiling import SLAB_BYTES
from tunebench.devices.base import Buffer, Launch, in_order
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.launches import (
    Argument,
    Geometry,
    ceil_div,
    check_indexable,
    divisor,
    round_up,
)
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.ggml_blocks import BLOCK_TYPES
from tunebench.ir.precision import Array, ElementType
from tunebench.ir.problem import Problem
from tunebench.ir.quantised import QuantisedArray
from tunebench.ir.weights import LazyWeights

THREADS, PIECE, UNPACKED_A_THREAD = 256, 32, 8
INPUTS_BYTES, SQUARES_BYTES = 144, 32
"""The shared memory of a row in quantised_rows.cu: for each piece, and once."""
INTEGERS_BYTES, WARP_BYTES = 80, 132
"""The same in quantised_mma.cu: for each piece, and for each warp."""
TEAMS = (32, 2), (16, 2), (32, 4), (16, 4), (8, 2), (32, 1), (8, 4), (16, 1)
"""The lanes of a team, and the rows of the weight that it holds at once."""
RESIDENT_BLOCKS, MOST_TOGETHER = 2, 4
MMA_BLOCKS = (512, 2, 1), (256, 3, 2), (256, 2, 2)
"""The threads of a block, the steps that it fetches ahead, and the blocks of a multiprocessor."""
TILED = "conv_tiled", "conv_wgmma", "conv_persistent"
"""The products that need each row of the weight to be whole slabs."""


def _array(site: Site, name: str) -> QuantisedArray:
    array = cast(LazyWeights, site.weights).data[name]
    assert isinstance(array, QuantisedArray)
    check_indexable("The weight", array.shape)
    return array


def _blocks(site: Site, array: QuantisedArray, band: int) -> Argument:
    """The `Blocks` of ggml_blocks.cuh."""
    kind = BLOCK_TYPES[array.bands[band][0]]
    odd, read = kind.nbytes % 16, cache(partial(array.blocks, band))
    first = 0 if kind.scales.start else odd  # The odd bytes are at the end that has the scale.
    body = np.s_[first : first + kind.nbytes - odd]
    rest = np.s_[kind.scales.start : kind.scales.start + odd]

    def upload(label: str, part: slice) -> Buffer:
        return site.constant((label, band), lambda: np.ascontiguousarray(read()[..., part]))

    return upload("bodies", body), upload("rests", rest) if odd else None


def _scale(site: Site, array: QuantisedArray) -> Buffer | None:
    def read() -> Array:
        return np.ascontiguousarray(array.scale, np.float32)

    return None if array.scale is None else site.constant("column scale", read)


def _first_rows(bands: ops.Bands) -> list[int]:
    return list(accumulate((rows for _, rows in bands[:-1]), initial=0))


@dataclass(frozen=True)
class _Walk:
    """How blocks that stay on their multiprocessors walk over the columns."""

    name: str
    kernel: str
    macros: dict[str, int]
    threads: int
    columns: int
    """That a block takes at once."""
    resident: int
    row_bytes: int
    """Of shared memory, for each row of the input."""


def _on_tensor_cores(pieces: int, matrices: int) -> Iterator[_Walk]:
    # Blocks come last if the end of a column leaves over half of their warps idle.
    for threads, ahead, resident in sorted(MMA_BLOCKS, key=lambda block: block[0] > 16 * pieces):
        row_bytes = pieces * INTEGERS_BYTES + threads // 32 * WARP_BYTES
        name, macros = f"blocks_mma_t{threads}_a{ahead}", {"THREADS": threads, "AHEAD": ahead}
        yield _Walk(name, "quantised_mma", macros, threads, 16 // matrices, resident, row_bytes)


def _in_teams(pieces: int, matrices: int) -> Iterator[_Walk]:
    row_bytes = pieces * INPUTS_BYTES + SQUARES_BYTES
    # Teams come last if the end of a column leaves them idle for over an eighth of their time.
    for lanes, held in sorted(TEAMS, key=lambda team: -pieces % team[0] > pieces / 8):
        if 0 < (columns := held // matrices) <= lanes // MOST_TOGETHER:
            name, macros = f"blocks_l{lanes}_c{columns}", {"LANES": lanes, "COLUMNS": columns}
            sizes = THREADS, THREADS // lanes * columns, RESIDENT_BLOCKS, row_bytes
            yield _Walk(name, "quantised_rows", macros, *sizes)


def fused(
    op: ops.Linear, problem: Problem, target: Target, **options: int | str
) -> Iterator[Candidate]:
    """One launch for each band. `options` are the macros of its norm, gate and residual."""
    depth, matrices = problem.x.shape[-1], 1 + op.gated
    rows, pieces = problem.x.size // depth, depth // PIECE
    if op.gated and op.quantised[1:]:
        return

    def bind(walk: _Walk, together: int, kernels: tuple[Kernel, ...], site: Site) -> Launch:
        weight, launches = _array(site, "weight"), []
        bias = site.weight("bias") if op.biased else None
        resident = min(walk.resident, target.shared_bytes // walk.row_bytes) if together == 1 else 1
        for band, first in enumerate(_first_rows(op.quantised)):
            columns = op.quantised[band][1] // matrices
            blocks = min(ceil_div(columns, walk.columns), resident * target.multiprocessors)
            grid = blocks, ceil_div(rows, together)
            geometry = Geometry(grid, walk.threads, together * walk.row_bytes, roomy=True)
            held = _blocks(site, weight, band), _scale(site, weight), bias
            sizes = rows, first, columns, op.channels, float(op.eps or 0)
            arguments = site.x, site.second_input, *held, site.output, *sizes
            launches.append(gpu_of(site.device).launcher(kernels[band], geometry, *arguments))
        return in_order(launches)

    walks = _on_tensor_cores if problem.precision.tensor_cores else _in_teams
    for walk in walks(pieces, matrices):
        if together := min(rows, MOST_TOGETHER, target.shared_bytes // walk.row_bytes):
            macros = {"DEPTH": depth, "ROWS": together, **walk.macros, **options}
            kernels = tuple(
                kernel_for(walk.kernel, problem, BLOCK=kind, **macros) for kind, _ in op.quantised
            )
            yield Candidate(walk.name, partial(bind, walk, together, kernels), kernels)


def _unpacker(kind: str, element: ElementType, to_tf32: bool = False) -> Kernel:
    return Kernel.of(KERNELS / "unpack_blocks.cu", OUT=C_TYPES[element], BLOCK=kind, TF32=to_tf32)


def unpackers(op: ops.Linear, problem: Problem) -> tuple[Kernel, ...]:
    to_tf32 = problem.precision.tensor_cores and problem.x.element == "float32"
    return tuple(_unpacker(kind, problem.x.element, to_tf32) for kind, _ in op.quantised)


def after_unpacking(
    op: ops.Linear, problem: Problem, linears: Callable[[Problem], Iterable[Candidate]]
) -> Iterator[Candidate]:
    """Each candidate that `linears` has for a plain weight, here read from scratch memory."""
    plain = replace(problem, op=replace(op, quantised=()))
    depth, kernels = problem.x.shape[-1], unpackers(op, problem)
    row_bytes, vectors = depth * problem.x.element_bytes, depth // UNPACKED_A_THREAD

    def bind(product: Candidate, site: Site) -> Launch:
        gpu, weight, launches = gpu_of(site.device), _array(site, "weight"), []
        # A product may read whole tiles, and drops what it makes of the rows past the last.
        matrix = site.scratch(round_up(op.columns, WIDEST_TILE) * row_bytes)
        for band, first in enumerate(_first_rows(op.quantised)):
            rows = op.quantised[band][1]
            held, count = (_blocks(site, weight, band), _scale(site, weight)), rows * vectors
            into = matrix.part(first * row_bytes, rows * row_bytes)
            arguments = *held, into, count, divisor(vectors), None, None, 0, rows
            launches.append(gpu.launcher(kernels[band], covering(count, THREADS), *arguments))
        alone = Geometry((1,), 1, overlap=False)
        launches.append(gpu.launcher(kernels[0], alone, entry="after_unpacking"))
        unpacked = replace(site, problem=plain, plain_weight=matrix)
        return in_order([*launches, product.bind(unpacked)])

    for each in linears(plain):
        if row_bytes % SLAB_BYTES and any(x.source.stem in TILED for x in each.kernels):
            continue
        needed = *each.kernels, *kernels
        yield Candidate(f"unpack+{each.name}", partial(bind, each), needed, each.effort)


def embedding(op: ops.TokenEmbedding, problem: Problem) -> list[Candidate]:
    ((kind, _),), count = op.quantised, problem.output.size // UNPACKED_A_THREAD

    def arguments(site: Site) -> tuple[Argument, ...]:
        words, vectors = _array(site, "words"), divisor(op.channels // UNPACKED_A_THREAD)
        tokens = site.x, site.second_input, problem.x.shape[1], op.vocabulary
        return _blocks(site, words, 0), _scale(site, words), site.output, count, vectors, *tokens

    return by_block_size("unpack", _unpacker(kind, problem.output.element), count, arguments)
