"""Launches kernels/choose_token.cu, which follows a decoder's step."""

from tunebench.backends.cuda.launching import KERNELS, gpu_of
from tunebench.devices.base import Buffer, Device, Launch
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Geometry, check_indexable

LARGE_VOCABULARY = 4096


def _threads(vocabulary: int) -> int:
    return 1024 if vocabulary >= LARGE_VOCABULARY else 64


def choosing_kernel(vocabulary: int) -> Kernel:
    return Kernel.of(KERNELS / "choose_token.cu", THREADS=_threads(vocabulary))


def token_chooser(
    device: Device, batch: int, vocabulary: int, capacity: int, *buffers: Buffer
) -> Launch:
    """`buffers` are the logits, the settings, the tokens, the positions and the chosen tokens."""
    check_indexable("The logits", (batch, vocabulary))
    threads, penalised = _threads(vocabulary), device.allocate(buffers[0].nbytes)
    geometry = Geometry((batch,), threads, shared_bytes=4 * threads // 32)
    kernel = choosing_kernel(vocabulary)
    return gpu_of(device).launcher(kernel, geometry, *buffers, penalised, vocabulary, capacity)
