"""Layer norm, RMS norm and instance norm."""

from collections.abc import Iterator
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import (
    activation_argument,
    gpu_of,
    kernel_for,
    one_launch,
    vector_width,
)
from tunebench.devices.base import Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, Geometry, ceil_div
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

MOMENTS_BYTES = 16


def layer_norm(op: ops.LayerNorm, problem: Problem, target: Target) -> Iterator[Candidate]:
    width = problem.x.shape[-1]
    rows, vector = problem.x.size // width, vector_width(problem, width)

    def arguments(site: Site) -> tuple[Argument, ...]:
        return site.x, site.output, rows, site.weight("scale"), site.weight("shift"), float(op.eps)

    for lanes in (32, 16):
        kernel = kernel_for("layer_norm", problem, WIDTH=width, VECTOR=vector, LANES=lanes)
        for threads in (128, 32, 256):
            geometry = partial(Geometry, (ceil_div(rows * lanes, threads),), threads, roomy=True)
            yield one_launch(f"in_registers_l{lanes}_t{threads}", kernel, geometry, arguments)


def rms_norm_kernel(problem: Problem) -> Kernel:
    width = problem.x.shape[-1]
    return kernel_for("rms_norm", problem, WIDTH=width, VECTOR=vector_width(problem, width))


def rms_norm(op: ops.RmsNorm, problem: Problem, target: Target) -> Iterator[Candidate]:
    rows, kernel = problem.x.size // problem.x.shape[-1], rms_norm_kernel(problem)

    def arguments(site: Site) -> tuple[Argument, ...]:
        return site.x, site.output, rows, float(op.eps), site.weight("scale"), site.second_input

    for threads in (128, 32, 256):
        geometry = partial(Geometry, (ceil_div(rows * 32, threads),), threads, roomy=True)
        yield one_launch(f"in_registers_t{threads}", kernel, geometry, arguments)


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

    if channels > 1024:
        return
    threads = max(1, 512 // channels) * channels
    wanted = ceil_div(2 * target.multiprocessors, problem.batch)
    filling = min(wanted, ceil_div(frames * channels, 8 * threads))
    for chunks in dict.fromkeys((filling, ceil_div(filling, 2), 2 * filling)):
        yield Candidate(f"two_pass_c{chunks}", partial(bind, threads, chunks), (kernel,))
