"""Puts a matrix of weights on the GPU, where a large one in 16 bits is also converted."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import KERNELS, covering, gpu_of
from tunebench.devices.base import Buffer, Device
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.launches import divisor, round_up
from tunebench.ir.half_rows import HalfRows, half_rows
from tunebench.ir.precision import ELEMENT_BYTES, THREADS, Array, ElementType
from tunebench.ir.weights import LazyWeights, weight_in

VECTOR = 8
FEWEST_ELEMENTS = 1 << 21
"""A smaller matrix is not worth a kernel."""


def converting_kernel(stored: ElementType, wanted: ElementType) -> Kernel:
    types = {"IN": C_TYPES[stored], "OUT": C_TYPES[wanted]}
    return Kernel.of(KERNELS / "convert_rows.cu", **types, VECTOR=VECTOR)


def _send(device: Device, part: HalfRows, target: Buffer) -> None:
    def send(numbers: Array, first: int) -> None:
        bits = part.read(numbers)
        with device.in_use():
            device.write(target.part(2 * first * part.width, bits.nbytes), bits)

    blocks = part.blocks()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(send, blocks, accumulate(map(len, blocks), initial=0)))


def _convert(device: Device, part: HalfRows, rows: Buffer, element: ElementType) -> None:
    count, kernel = rows.nbytes // (2 * VECTOR), converting_kernel(part.element, element)
    arguments = rows, device.upload(part.factors), count, divisor(part.width // VECTOR)
    gpu_of(device).launcher(kernel, covering(count, 256), *arguments)()
    device.synchronize()  # A kernel reads its weights without waiting for the one before.


def _from_halves(
    device: Device, parts: Sequence[HalfRows], element: ElementType, height: int
) -> Buffer:
    row_bytes, start = 2 * parts[0].width, 0
    matrix = device.allocate(height * row_bytes)
    device.fill(matrix, 0)
    for part in parts:
        _send(device, part, rows := matrix.part(start, len(part.numbers) * row_bytes))
        if part.scale is not None or part.element != element:
            _convert(device, part, rows, element)
        start += rows.nbytes
    return matrix


def uploaded(site: Site, name: str, element: ElementType, multiple: int = 1) -> Buffer:
    """That weight on the GPU, with rows of zeros up to a `multiple`.

    It is `Graph.check_weights` that refuses values which are not finite, or out of range.
    """
    parts = half_rows(site.weights.data[name]) if isinstance(site.weights, LazyWeights) else []
    height, width = sum(len(part.numbers) for part in parts), parts[0].width if parts else 0
    if height * width < FEWEST_ELEMENTS or width % VECTOR or ELEMENT_BYTES[element] != 2:
        return site.storage.upload(weight_in(site.weights, name, element, multiple))
    return _from_halves(site.device, parts, element, round_up(height, multiple))
