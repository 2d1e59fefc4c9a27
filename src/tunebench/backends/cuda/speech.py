"""The filterbank and statistics pooling of speaker models."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import norms
from tunebench.backends.cuda.launching import (
    KERNELS,
    covering,
    gpu_of,
    kernel_for,
    one_launch,
    vector_width,
)
from tunebench.devices.base import Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Layout, Problem


def _tables(op: ops.Filterbank, site: Site) -> Argument:
    """The kernel's `Tables`. Mel filters are narrow, so only a band of each is kept."""
    mel = site.weights["mel"]
    first, past = (mel != 0).argmax(1), mel.shape[1] - (mel[:, ::-1] != 0).argmax(1)
    width = int((past - first).max())
    starts = np.minimum(first, mel.shape[1] - width).astype(np.int32)
    turns = np.arange(op.fft // 2 + 1) / op.fft
    return (
        site.weight("window"),
        site.constant("twiddles", lambda: np.exp(-2j * np.pi * turns).astype(np.complex64)),
        site.constant("starts", lambda: starts),
        site.constant(
            "bands", lambda: np.take_along_axis(mel, starts[:, None] + np.arange(width), 1).T
        ),
        *(op.frame, op.hop, op.bins, width, op.preemphasis, op.floor),
    )


def filterbank(op: ops.Filterbank, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, frames, _, _ = problem.output.shape
    logs = Layout((batch, frames, op.bins), "float32")
    centre = ops.InstanceNorm(eps=None)
    centring = Problem.derive(centre, (logs,), problem.output.element, problem.math)
    tail = next(norms.instance_norm(centre, centring, target))
    kernel = Kernel.of(KERNELS / "filterbank.cu", FFT=op.fft)

    def bind(warps: int, site: Site) -> Launch:
        geometry = covering(32 * batch * frames, 32 * warps, shared_bytes=warps * op.fft * 8)
        gpu, raw = gpu_of(site.device), site.scratch(logs.nbytes)
        sizes = batch * frames, problem.x.item_size, divisor(frames)
        transform = gpu.launcher(kernel, geometry, site.x, raw, *sizes, _tables(op, site))
        return in_order([transform, tail.bind(site.part("centre", centring, [raw], site.output))])

    for warps in (4, 8, 2):
        yield Candidate(f"fft_per_warp_w{warps}", partial(bind, warps), (kernel, *tail.kernels))


def stats_pool(op: ops.StatsPool, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, frames = problem.x.shape[:2]
    features, threads = problem.x.item_size // frames, 128
    vector = vector_width(problem, features)
    sizes = frames, features, problem.inputs[1].shape[2], op.variance_floor
    for lanes in (8, 2, 32):
        grid = ceil_div(features // vector * lanes, threads), op.masks, batch
        yield one_launch(
            f"two_pass_l{lanes}",
            kernel_for("stats_pool", problem, VECTOR=vector, LANES=lanes),
            partial(Geometry, grid, threads, 4 * frames),
            lambda site: (*site.inputs, site.output, *sizes),
        )
