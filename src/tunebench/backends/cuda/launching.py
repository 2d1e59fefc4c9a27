"""What every kernel family needs to name, size and launch its kernels."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tunebench.backends.base import Candidate, Site
from tunebench.devices.base import Device, Launch
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.launches import Argument, Geometry, ceil_div
from tunebench.ir import ops
from tunebench.ir.problem import Problem

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

KERNELS = Path(__file__).with_name("kernels")
BLOCK_SIZES = (256, 128, 512)
SECTOR_BYTES = 32
"""The least that is read from memory, or written to it."""
SLOPES = {"none": 1.0, "relu": 0.0, "leaky_relu": ops.LEAKY_SLOPE, "abs": -1.0}
CURVES = "none", "gelu", "gelu_tanh", "silu", "hard_swish", "relu6"
"""As `Curve` in numbers.cuh numbers them."""


def gpu_of(device: Device) -> "Gpu":
    assert device.kind == "cuda"
    return cast("Gpu", device)


@cache
def _source(name: str) -> Path:
    return KERNELS / f"{name}.cu"


def kernel_for(name: str, problem: Problem, **defines: int | str) -> Kernel:
    """kernels/<name>.cu, with IN and OUT set to the problem's element types."""
    types = {"IN": C_TYPES[problem.x.element], "OUT": C_TYPES[problem.output.element]}
    if problem.output.has_codes:  # For output.cuh.
        types["CODES"] = C_TYPES[problem.output.twin or problem.output.element]
    return Kernel.of(_source(name), **types, **defines)


def vector_width(problem: Problem, length: int) -> int:
    """The most elements, up to 16 bytes of the narrower type, that divide `length`."""
    narrowest = min(problem.x.element_bytes, problem.output.element_bytes)
    return next(n for n in (8, 4, 2, 1) if length % n == 0 and n * narrowest <= 16)


def lanes_holding(vectors: int, pieces: int) -> int:
    """The fewest, as a power of two, that hold a row of so many vectors with `pieces` each."""
    return 1 << (ceil_div(vectors, pieces) - 1).bit_length()


def activation_argument(activation: ops.Activation) -> tuple[float, int]:
    """The `Activation` of numbers.cuh."""
    return (SLOPES[activation], 0) if activation in SLOPES else (1.0, CURVES.index(activation))


def covering(count: int, threads: int, shared_bytes: int = 0) -> Geometry:
    """Enough blocks for `count` threads."""
    return Geometry((ceil_div(count, threads),), threads, shared_bytes)


def one_launch(
    name: str,
    kernel: Kernel,
    geometry: Callable[[], Geometry],
    arguments: Callable[[Site], tuple[Argument, ...]],
) -> Candidate:
    """A candidate that is a single launch. Its geometry may decline, so it is made when bound."""

    def bind(site: Site) -> Launch:
        return gpu_of(site.device).launcher(kernel, geometry(), *arguments(site))

    return Candidate(name, bind, (kernel,))


def by_block_size(
    name: str, kernel: Kernel, count: int, arguments: Callable[[Site], tuple[Argument, ...]]
) -> list[Candidate]:
    """A kernel that needs `count` threads in any arrangement, at each usual block size."""
    return [
        one_launch(f"{name}_t{threads}", kernel, partial(covering, count, threads), arguments)
        for threads in BLOCK_SIZES
    ]
