"""The host's side of kernels/patches.cuh: a convolution cut into patches, and blocks of them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import activation_argument, kernel_for
from tunebench.backends.cuda.tiling import LAUNCH_CYCLES, Proposal, Wanted
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.precision import Array
from tunebench.ir.problem import Problem

VECTOR_BYTES = 16
BANK_VECTORS = 8
"""Vectors that shared memory serves at once, if no two of them share their banks."""
MOST_WARPS = 8


@dataclass(frozen=True)
class Axis:
    """The height or the width of a convolution, and of one patch of it."""

    length: int
    out_length: int
    window: int
    stride: int
    padding: int
    dilation: int
    outputs: int = 1
    inputs: int = 1

    @property
    def phase_length(self) -> int:
        """The most outputs that one patch can have, since they lie `dilation` apart."""
        return ceil_div(self.out_length, self.dilation)

    @property
    def patches(self) -> int:
        return self.dilation * ceil_div(self.phase_length, self.outputs)

    def cut(self, outputs: int) -> Self:
        return replace(self, outputs=outputs, inputs=(outputs - 1) * self.stride + self.window)

    def argument(self) -> Argument:
        counts = self.outputs, self.inputs, self.patches, self.dilation
        return self.length, self.out_length, self.stride, self.padding, *map(divisor, counts)


@dataclass(frozen=True)
class Convolution:
    """A signal, which is one row of pixels, is seen as a column: the kernels work down those."""

    problem: Problem
    op: ops.Conv
    down: Axis
    across: Axis

    @classmethod
    def of(cls, op: ops.Conv, problem: Problem) -> Self:
        lengths = problem.x.shape[1:3], problem.output.shape[1:3]
        down, across = map(Axis, *lengths, op.window, op.stride, op.padding, op.dilation)
        if down.length == down.out_length == down.window == 1:
            down, across = across, down
        return cls(problem, op, down, across)

    @property
    def channels(self) -> int:
        return self.problem.x.shape[-1]

    @property
    def patches(self) -> int:
        return self.problem.batch * self.down.patches * self.across.patches

    @property
    def staged_size(self) -> int:
        """The vectors that eight channels of output take in shared memory."""
        return 2 if self.problem.inputs[1:] else self.problem.output.element_bytes // 2

    def kernel(self, name: str, **sizes: int) -> Kernel:
        slope, curve = activation_argument(self.op.activation)
        residual = len(self.problem.inputs) > 1
        return kernel_for(
            name, self.problem, SLOPE=str(slope), CURVE=curve, RESIDUAL=residual, **sizes
        )

    def filters(self, site: Site) -> Array:
        shape = self.op.channels, self.down.window, self.across.window, -1
        return site.weights["weight"].reshape(shape)

    def argument(self, site: Site) -> Argument:
        return (
            *(site.x, site.second_input, site.weight("bias"), site.output),
            *(self.problem.batch, self.channels, self.op.channels),
            *(self.down.argument(), self.across.argument()),
        )


def even_parts(length: int, longest: int) -> Iterator[int]:
    """The lengths that cut `length` evenly into some number of parts, the longest first."""
    part = min(length, longest)
    while part:
        part = ceil_div(length, ceil_div(length, part))
        yield part
        part -= 1


@dataclass(frozen=True)
class Staged:
    """A block's patches in shared memory. Pitches are in vectors of 16 bytes."""

    patches: int
    rows: int
    columns: int
    vectors: int
    column_pitch: int
    row_shift: int
    """How many vectors further along the banks each row starts."""
    vector_pitch: int

    @classmethod
    def inputs(cls, cut: Convolution, patches: int, vectors: int, pitch: int, shift: int) -> Self:
        return cls(patches, cut.down.inputs, cut.across.inputs, vectors, pitch, shift, 1)

    @classmethod
    def sums(cls, cut: Convolution, patches: int, vectors: int, pitch: int, shift: int) -> Self:
        shape = patches, cut.down.outputs, cut.across.outputs, vectors
        return cls(*shape, pitch, shift, cut.staged_size)

    @property
    def row_pitch(self) -> int:
        least = self.columns * self.column_pitch
        return least + (self.row_shift - least) % BANK_VECTORS

    @property
    def nbytes(self) -> int:
        return VECTOR_BYTES * self.patches * self.rows * self.row_pitch

    def argument(self, threads: int) -> Argument:
        def cost(bands: int) -> int:
            """Finding a column's place takes about as long as moving six rows of it."""
            turns = ceil_div(bands * self.patches * self.columns * self.vectors, threads)
            return turns * (6 + ceil_div(self.rows, bands))

        pitches = self.rows * self.row_pitch, self.row_pitch, self.column_pitch, self.vector_pitch
        bands = min(range(1, min(self.rows, threads) + 1), key=cost)
        return divisor(self.vectors), *(VECTOR_BYTES * pitch for pitch in pitches), bands


@dataclass(frozen=True)
class Blocks:
    """Each has a few patches, and one slice of the output's channels."""

    convolution: Convolution
    inputs: Staged
    sums: Staged
    warps: int
    more_bytes: int = 0
    """Of shared memory, after the patches."""

    @property
    def label(self) -> str:
        sums = self.sums
        return f"{sums.patches}x{sums.rows}x{sums.columns}x{8 * sums.vectors}"

    @property
    def slices(self) -> int:
        return ceil_div(self.convolution.op.channels, 8 * self.sums.vectors)

    @property
    def count(self) -> int:
        return self.slices * ceil_div(self.convolution.patches, self.sums.patches)

    @cached_property
    def shared_bytes(self) -> int:
        return max(self.inputs.nbytes + self.more_bytes, self.sums.nbytes)

    def cycles(self, target: Target, warp_cycles: float, registers: int) -> float:
        """An estimate, given how long one warp's arithmetic keeps its scheduler."""
        turns = ceil_div(self.count, target.multiprocessors)
        resident = min(target.shared_bytes // self.shared_bytes, 2048 // registers // self.warps)
        moved = sum(
            x.patches * x.rows * x.columns * (x.vectors + 3) for x in (self.inputs, self.sums)
        )
        moving, working = moved / 4, (300 + warp_cycles) * self.warps / 4
        resident = max(1, min(resident, turns))  # One block computes while another waits.
        busy = turns * (max(moving, working) + min(moving, working) / resident)
        return LAUNCH_CYCLES + busy + ceil_div(turns, resident) * (1200 + warp_cycles)

    def geometry(self) -> Geometry:
        return Geometry((self.count,), 32 * self.warps, self.shared_bytes, roomy=True)

    def arguments(self, site: Site) -> tuple[Argument, Argument]:
        """The `Convolution` and the `Block`."""
        staged = (each.argument(32 * self.warps) for each in (self.inputs, self.sums))
        block = divisor(self.sums.patches), divisor(self.slices), *staged
        return self.convolution.argument(site), block


def likeliest(proposals: Iterable[Proposal], count: int, wanted: Wanted) -> Iterable[Proposal]:
    """There are hundreds of ways to cut an image. Of those kept, at most two share a kernel."""
    if wanted.name:
        return proposals
    seen: Counter[Kernel] = Counter()
    kept = []
    for proposal in sorted(proposals, key=lambda proposal: proposal.cycles):
        seen.update(proposal.candidate.kernels)
        if seen[proposal.candidate.kernels[0]] <= 2:
            kept.append(proposal)
    return kept[:count]
