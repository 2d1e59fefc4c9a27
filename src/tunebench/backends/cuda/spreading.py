"""Launches kernels/spread_tokens.cu, which follows a packed encoder."""

from collections.abc import Sequence

from tunebench.backends.cuda.launching import KERNELS, covering, gpu_of
from tunebench.devices.base import Buffer, Queue
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, divisor

THREADS = 256
SPREADERS = {n: Kernel.of(KERNELS / "spread_tokens.cu", VECTOR=n) for n in (4, 1)}
"""By the floats that a thread moves."""


def spread_tokens(
    queue: Queue, x: Buffer, sources: Buffer, y: Buffer, shape: Sequence[int], *pitches: int
) -> None:
    """`shape` is the items, places and width to write. The pitches are those of x and y."""
    items, places, width = shape
    counts = x.address // 4, y.address // 4, width, *pitches
    vector = next(n for n in SPREADERS if not any(each % n for each in counts))
    count = items * places * width // vector
    sizes: tuple[Argument, ...] = count, divisor(width // vector), divisor(places), *pitches
    kernel, geometry = SPREADERS[vector], covering(count, THREADS)
    gpu_of(queue.device).launcher(kernel, geometry, x, sources, y, *sizes, queue=queue)()
