"""Fused attention."""

from collections.abc import Iterator
from functools import partial
from math import e, log2, sqrt

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.devices.launches import Argument, Geometry, ceil_div
from tunebench.devices.tiers import Target
from tunebench.graph import ops
from tunebench.graph.problem import Problem

LARGEST_HEAD = 128


def candidates(op: ops.Attention, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, length, width = problem.output.shape
    head = width // op.heads
    head_bytes = head * problem.x.element_bytes
    if head_bytes % 16 or head > LARGEST_HEAD:
        return

    def arguments(site: Site) -> tuple[Argument, ...]:
        return ((site.x, site.second_input, site.output, length, log2(e) / sqrt(head)),)

    def shared_bytes(keys: int) -> int:
        return keys * (2 * (head_bytes + 16) + 4)

    def geometry(keys: int, queries: int, threads: int) -> Geometry:
        return Geometry(
            (ceil_div(length, queries), op.heads, batch), threads, shared_bytes(keys), roomy=True
        )

    if problem.math != "fp32" and head % 16 == 0:
        crowded = batch * op.heads * ceil_div(length, 64) >= target.multiprocessors
        for warps in (4, 8, 2) if crowded else (2, 4, 1):
            for keys in (64, 128):
                if shared_bytes(keys) <= target.shared_bytes:
                    yield one_launch(
                        f"flash_mma_q{16 * warps}_k{keys}",
                        kernel_for("attention_mma", problem, HEAD=head, KEYS=keys),
                        partial(geometry, keys, 16 * warps, 32 * warps),
                        arguments,
                    )
    keys = 64 if shared_bytes(64) <= target.shared_bytes else 32
    for lanes in (4, 8, 1) if problem.math == "fp32" else (4,):
        yield one_launch(
            f"flash_fma_l{lanes}",
            kernel_for("attention_fma", problem, HEAD=head, KEYS=keys, LANES=lanes),
            partial(geometry, keys, 128 // lanes, 128),
            arguments,
        )
