"""Launches kernels/matmul_mma.cu and matmul.cu: the product of two activations."""

from collections.abc import Iterator
from functools import partial
from math import gcd

from tunebench.backends.base import Candidate
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Geometry, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir.ops import MatMul
from tunebench.ir.problem import Problem


def candidates(op: MatMul, problem: Problem, target: Target) -> Iterator[Candidate]:
    (batch, height, depth), element_bytes = problem.x.shape, problem.x.element_bytes
    vector, narrower = 16 // element_bytes, min(height, op.columns)

    def tiled(kind: str, tile: int, kernel: Kernel, threads: int, shared: int) -> Candidate:
        down, across = ceil_div(height, tile), ceil_div(op.columns, tile)
        sizes = height, depth, op.columns, divisor(across), divisor(down)
        return one_launch(
            f"tiled_{kind}_{tile}x{tile}",
            kernel,
            partial(Geometry, (batch * down * across,), threads, shared),
            lambda site: (*site.inputs, site.output, *sizes),
        )

    crowded = problem.output.size >= 64 * 64 * target.multiprocessors
    tiles = [64, 32] if crowded and narrower > 32 else [32, 64]
    for tile in tiles + [128] * (narrower > 64) if problem.precision.tensor_cores else ():
        pieces = {"A_PIECE": gcd(vector, depth), "B_PIECE": gcd(vector, op.columns)}
        shared = 2 * (tile * (32 + vector) + 32 * (tile + 8)) * element_bytes
        if shared <= target.shared_bytes:
            kernel = kernel_for("matmul_mma", problem, TILE=tile, **pieces)
            yield tiled("mma", tile, kernel, 128, shared)
    for tile in (64, 32, 16) if crowded else (32, 16, 64):
        kernel = kernel_for("matmul", problem, PATCH=tile // 16)
        yield tiled("fma", tile, kernel, 256, 2 * 16 * (tile + 4) * 4)
