"""A linear of a few rows in one launch, with its norm and its gate or residual."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, one_launch, vector_width
from tunebench.backends.cuda.techniques.conv_tiled import WIDEST_TILE
from tunebench.backends.cuda.tiling import gate_of
from tunebench.backends.cuda.uploading import uploaded
from tunebench.devices.base import Buffer
from tunebench.devices.launches import Argument, Geometry, ceil_div, check_indexable
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem


class Ring(NamedTuple):
    """A block of projection_ring.cu, at its largest."""

    warps: int
    kib: int
    shared_input: bool = False


# The lanes of a column, and the threads of a block.
BLOCKS = (32, 128), (16, 128), (32, 256), (16, 256), (8, 128), (16, 64), (32, 64), (8, 256)
LONG_PASS_BLOCKS = (32, 256), (16, 256), (16, 128), (16, 512), (32, 512)
PIECE_BYTES = 16
LONG_PASS, RING_PASS = 16, 8
"""The pieces that a lane holds at once, of all matrices."""
GATED_RING, PLAIN_RING = Ring(16, 200, shared_input=True), Ring(16, 140)
RINGS = (
    *(GATED_RING, PLAIN_RING, Ring(16, 140, shared_input=True)),
    *(Ring(8, 64, shared_input=True), Ring(8, 96), Ring(8, 32), Ring(16, 200)),
)
RING_WARPS, KEPT_SHARED_BYTES = 16, 1024
"""The warps of a multiprocessor, and the shared memory that the system keeps for each block."""
RING_WIDTHS = range(768, 4096)
"""Of the decoders whose step is fastest untuned with rings in its MLP, going by an H200."""
HELD_BEFORE_RINGS = 5
"""In wider ones, which leaves every ring among the dozen candidates that a search measures."""
NARROWING, WIDEST_LAYER = 1.5, 4
"""An MLP's last product has that many inputs an output, and only a head more outputs an input."""
ROWS_A_WARP = 4
SHORT_COLUMN_BYTES = 1536
"""With no more weights than this for an output, half a warp is the best guess."""


def weight_rows(site: Site) -> Buffer:
    """The weight as it is, and rows of zeros that fill its last tile."""
    element = site.problem.x.element
    return site.constant("rows", partial(uploaded, site, "weight", element, WIDEST_TILE))


def option_macros(op: ops.Linear, problem: Problem) -> dict[str, int | str]:
    return {"GATE": gate_of(op), "NORM": op.eps is not None, "RESIDUAL": len(problem.inputs) > 1}


class Projection:
    """Such a linear, as both of its kernels see it."""

    def __init__(self, op: ops.Linear, problem: Problem, target: Target) -> None:
        self._op, self._problem, self._target = op, problem, target
        self._depth, self._matrices = problem.x.shape[-1], 1 + op.gated
        self._rows = problem.x.size // self._depth
        self._together = min(self._rows, ROWS_A_WARP)
        self._vector = vector_width(problem, self._depth)
        self._row_bytes = self._depth * problem.x.element_bytes

    def _arguments(self, site: Site) -> tuple[Argument, ...]:
        op = self._op
        check_indexable("The weight", (op.columns, self._depth))
        bias = site.weight("bias") if op.biased else None
        tensors = site.x, site.second_input, weight_rows(site), bias
        return *tensors, site.output, self._rows, op.channels, float(op.eps or 0)

    def _macros(self) -> dict[str, int | str]:
        shape = {"DEPTH": self._depth, "VECTOR": self._vector, "ROWS": self._together}
        return {**shape, "BIASED": self._op.biased, **option_macros(self._op, self._problem)}

    def _pieces(self, lanes: int) -> int:
        """Of one matrix's column, for each of these lanes."""
        return ceil_div(self._depth, lanes * self._vector)

    def _held(self, lanes: int, threads: int, long_pass: bool = False) -> Candidate:
        pieces = self._pieces(lanes) * self._matrices
        # A longer pass saves passes, but leaves the next kernel fewer registers to start in.
        at_once = LONG_PASS if long_pass else 12 if self._op.gated or pieces <= 12 else 8
        macros = {"LANES": lanes, "PASSES": ceil_div(pieces, at_once), "SHARED_INPUT": False}
        macros["REGISTERS"] = 128 if long_pass else 255
        grid = ceil_div(self._op.channels * lanes, threads), ceil_div(self._rows, self._together)
        return one_launch(
            f"held_weights_l{lanes}_t{threads}" + "_long_pass" * long_pass,
            kernel_for("projection_rows", self._problem, **self._macros(), **macros),
            partial(Geometry, grid, threads, roomy=True, roomy_at_any_size=long_pass),
            self._arguments,
        )

    def _ring(self, ring: Ring) -> Iterator[Candidate]:
        """None if a warp's weights all fit its registers, or no stage fits the shared memory."""
        resident, columns = RING_WARPS // ring.warps, self._op.channels
        most_blocks = resident * self._target.multiprocessors
        rounds = ceil_div(columns, most_blocks * ring.warps)
        warps = ceil_div(columns, most_blocks * rounds)
        passes = ceil_div(self._pieces(32) * self._matrices, RING_PASS)
        stage_bytes = warps * 32 * PIECE_BYTES * self._matrices * ceil_div(self._pieces(32), passes)
        input_bytes = ring.shared_input * self._row_bytes
        room = self._target.shared_bytes // resident - KEPT_SHARED_BYTES - input_bytes
        stages = min(min(ring.kib << 10, room) // stage_bytes, rounds * passes - 1)
        if stages < 1:
            return
        macros = {
            "LANES": 32,
            "PASSES": passes,
            "STAGES": stages,
            "SHARED_INPUT": ring.shared_input,
        }
        # With the fewest that do not spill, the most blocks of other kernels fit beside these.
        macros["REGISTERS"] = (80 if self._op.gated else 72) if ring.shared_input else 96
        # At two rows, a plan falls back to the first name that is the same up to its first digit.
        name = f"held_weights_l32_ring_w{ring.warps}_k{ring.kib}"
        sizes = (ceil_div(columns, warps * rounds),), 32 * warps, input_bytes + stages * stage_bytes
        yield one_launch(
            name + "_shared_input" * ring.shared_input,
            kernel_for("projection_ring", self._problem, **self._macros(), **macros),
            partial(Geometry, *sizes, roomy=True, roomy_at_any_size=ring.shared_input),
            self._arguments,
        )

    def _rings(self) -> list[Candidate]:
        """For a decoder's MLP: a gated product, and one that narrows its input again."""
        if not (self._op.gated or self._depth > NARROWING * self._op.channels):
            return []
        first = GATED_RING if self._op.gated else PLAIN_RING
        rings = sorted(RINGS, key=lambda ring: ring != first)
        return [candidate for ring in rings for candidate in self._ring(ring)]

    def _long_passes(self) -> list[Candidate]:
        """For the products between rings, which they leave the shared memory."""
        first = 32 if self._op.eps is None else 16, 256
        blocks = sorted(LONG_PASS_BLOCKS, key=lambda block: block != first)
        return [self._held(*block, long_pass=True) for block in blocks]

    def candidates(self) -> list[Candidate]:
        op, short = self._op, self._row_bytes * self._matrices <= SHORT_COLUMN_BYTES
        blocks = sorted(BLOCKS, key=lambda block: block[0] != (16 if short else 32))
        held = [self._held(*block) for block in blocks]
        in_halves = self._problem.x.element_bytes == 2 and self._vector == 8
        if self._rows > 1 or not (op.options and in_halves and self._target.tier == 90):
            return held
        width = min(self._depth, op.channels)
        is_head = not op.gated and op.channels > WIDEST_LAYER * self._depth
        if width < RING_WIDTHS.start:
            ahead = len(held)
        else:
            ahead = 0 if width in RING_WIDTHS and not is_head else HELD_BEFORE_RINGS
        return [*held[:ahead], *(self._rings() or self._long_passes()), *held[ahead:]]
