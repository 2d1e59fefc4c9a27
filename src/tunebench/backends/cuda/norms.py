"""Layer norm, RMS norm and instance norm."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import group_norm
from tunebench.backends.cuda.launching import (
    activation_argument,
    gpu_of,
    kernel_for,
    lanes_holding,
    one_launch,
    vector_width,
)
from tunebench.backends.cuda.mapping import Source
from tunebench.backends.cuda.scaled import output_argument
from tunebench.devices.base import Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, Geometry, ceil_div
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

MOMENTS_BYTES = 16
PIECES = 4
"""A thread with up to this many vectors of a row keeps enough loads in flight, in few registers."""
MOST_HELD = 32
"""The columns of a thread whose scale and shift fit its registers."""
IDLE_THREADS = 256
"""With no more for each multiprocessor, a launch takes as long as one thread does."""
ONE_WAVE_IN_PAIRS = range(769, 1025)
"""The threads for each multiprocessor that fit it at once only if they take two rows each."""


class RowLayout(NamedTuple):
    """How the threads of kernels/layer_norm.cu share the rows."""

    lanes: int
    threads: int = 128
    rows: int = 1
    holds_weights: bool = False

    @property
    def name(self) -> str:
        held = "_held" * self.holds_weights
        return (
            f"in_registers_l{self.lanes}{f'_r{self.rows}' * (self.rows > 1)}{held}_t{self.threads}"
        )


def _row_layouts(rows: int, width: int, vector: int, target: Target) -> list[RowLayout]:
    def layout(pieces: int, threads: int) -> RowLayout:
        lanes = min(lanes_holding(width // vector, pieces), 256)
        threads = threads if lanes <= 32 else lanes  # More than a warp must be the block.
        return RowLayout(lanes, threads, holds_weights=width <= MOST_HELD * lanes)

    def load(each: RowLayout) -> int:
        return rows * each.lanes // target.multiprocessors

    spread, small, usual = layout(1, 32), layout(PIECES, 32), layout(PIECES, 128)
    plain, pairs = usual._replace(holds_weights=False), usual._replace(rows=2)
    if load(spread) <= IDLE_THREADS:
        return [spread, small, usual]
    if load(usual) <= IDLE_THREADS:
        return [small, usual, spread]
    return [pairs, usual, plain] if load(usual) in ONE_WAVE_IN_PAIRS else [usual, pairs, plain]


def layer_norm_in(
    layout: RowLayout, op: ops.LayerNorm, problem: Problem, source: Source
) -> Candidate:
    width, (lanes, threads, together, holds_weights) = problem.x.shape[-1], layout
    rows, macros = problem.x.size // width, source.macros(source.vector_width(width))

    def arguments(site: Site) -> tuple[Argument, ...]:
        weights = site.weight("scale"), site.weight("shift")
        return source.argument(site), output_argument(site), rows, *weights, float(op.eps)

    sizes = {"WIDTH": width, "LANES": lanes, "ROWS": together, "HOLDS_WEIGHTS": holds_weights}
    grid = (ceil_div(ceil_div(rows, together) * lanes, threads),)
    geometry = partial(Geometry, grid, threads, 4 * (lanes // 32) * (lanes > 32), roomy=True)
    return one_launch(
        layout.name, kernel_for("layer_norm", problem, **macros, **sizes), geometry, arguments
    )


def layer_norm(
    op: ops.LayerNorm, problem: Problem, target: Target, given: Source | None = None
) -> Iterator[Candidate]:
    """`given` is what it reads, if that is not the problem's input."""
    width, source = problem.x.shape[-1], given or Source(problem)
    layouts = _row_layouts(problem.x.size // width, width, source.vector_width(width), target)
    return (layer_norm_in(layout, op, problem, source) for layout in dict.fromkeys(layouts))


def released_layer_norms(op: ops.LayerNorm, problem: Problem) -> Iterator[Candidate]:
    """Those that plans of release 0.1.0 may name."""
    layouts = (RowLayout(lanes, threads) for lanes in (32, 16) for threads in (128, 32, 256))
    return (layer_norm_in(layout, op, problem, Source(problem)) for layout in layouts)


def rms_norm_kernel(problem: Problem, lanes: int = 32) -> Kernel:
    width = problem.x.shape[-1]
    vector = vector_width(problem, width)
    return kernel_for("rms_norm", problem, WIDTH=width, VECTOR=vector, LANES=lanes)


def rms_norm(op: ops.RmsNorm, problem: Problem, target: Target) -> Iterator[Candidate]:
    width = problem.x.shape[-1]
    rows = problem.x.size // width

    def arguments(site: Site) -> tuple[Argument, ...]:
        return site.x, site.output, rows, float(op.eps), site.weight("scale"), site.second_input

    def launched(name: str, lanes: int, threads: int) -> Candidate:
        geometry = partial(Geometry, (ceil_div(rows * lanes, threads),), threads, roomy=True)
        return one_launch(name, rms_norm_kernel(problem, lanes), geometry, arguments)

    if (few := lanes_holding(width // vector_width(problem, width), 2)) <= 8:
        yield launched(f"in_registers_l{few}", few, 128)
    for threads in (128, 32, 256):
        yield launched(f"in_registers_t{threads}", 32, threads)


def instance_norm(op: ops.InstanceNorm, problem: Problem, target: Target) -> Iterator[Candidate]:
    channels = problem.x.shape[-1]
    frames = problem.x.item_size // channels
    kernel = kernel_for("instance_norm", problem)

    def bind(threads: int, chunks: int, site: Site) -> Launch:
        gpu = gpu_of(site.device)
        geometry = Geometry((chunks, problem.batch), threads, threads * MOMENTS_BYTES)
        shared = site.scratch(problem.batch * chunks * channels * MOMENTS_BYTES), frames, channels
        affine = (None, None) if op.eps is None else (site.weight("scale"), site.weight("shift"))
        finish = *affine, float(op.eps or 0), activation_argument(op.activation)
        summing = gpu.launcher(kernel, geometry, site.x, *shared, entry="sum_chunks")
        scaling = gpu.launcher(kernel, geometry, site.x, site.output, *shared, *finish)
        return in_order([summing, scaling])

    if op.eps is not None and vector_width(problem, channels) > 1:
        x = replace(problem.x, shape=(problem.batch, frames, channels))
        in_groups = ops.GroupNorm(channels, op.eps, op.activation)
        yield from islice(
            group_norm.candidates(in_groups, replace(problem, inputs=(x,)), target), 2
        )
    if channels > 1024:
        return
    threads = max(1, 512 // channels) * channels
    wanted = ceil_div(2 * target.multiprocessors, problem.batch)
    filling = min(wanted, ceil_div(frames * channels, 8 * threads))
    for chunks in dict.fromkeys((filling, ceil_div(filling, 2), 2 * filling)):
        yield Candidate(f"two_pass_c{chunks}", partial(bind, threads, chunks), (kernel,))
