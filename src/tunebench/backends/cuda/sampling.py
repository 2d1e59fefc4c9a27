"""Launches kernels/choose_token.cu, which follows a decoder's step."""

from tunebench.backends.cuda.launching import KERNELS, gpu_of
from tunebench.devices.base import Buffer, Device, Launch
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Geometry, check_indexable
from tunebench.devices.tiers import Target

LARGE_VOCABULARY, CLUSTER = 4096, 8
TALLY_BYTES, BARRIER_BYTES = 12, 8
TOKENS_A_THREAD = 32
"""With fewer, a block takes longer to start and to meet than its threads save."""


def _team(vocabulary: int, target: Target) -> tuple[int, int]:
    """Its blocks, and their threads."""
    if vocabulary < LARGE_VOCABULARY:
        return 1, 64
    blocks = CLUSTER if target.tier == 90 else 1
    enough = (n for n in (256, 512) if blocks * n * TOKENS_A_THREAD >= vocabulary)
    return blocks, next(enough, 1024)


def choosing_kernel(vocabulary: int, target: Target) -> Kernel:
    blocks, threads = _team(vocabulary, target)
    return Kernel.of(KERNELS / "choose_token.cu", BLOCKS=blocks, THREADS=threads)


def token_chooser(
    device: Device, batch: int, vocabulary: int, capacity: int, *buffers: Buffer
) -> Launch:
    """`buffers` are the logits, the settings, the tokens, the positions and the chosen tokens."""
    check_indexable("The logits", (batch, vocabulary))
    gpu, penalised = gpu_of(device), device.allocate(buffers[0].nbytes)
    blocks, threads = _team(vocabulary, gpu.target)
    shared = 2 * (blocks * threads // 32 * TALLY_BYTES + BARRIER_BYTES)
    geometry = Geometry((batch, 1, blocks), threads, shared, cluster=blocks)
    kernel = choosing_kernel(vocabulary, gpu.target)
    return gpu.launcher(kernel, geometry, *buffers, penalised, vocabulary, capacity)
