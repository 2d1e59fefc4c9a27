"""Puts a matrix of weights on the GPU, where a large one in 16 bits is also converted."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from math import prod

from tunebench.backends.base import Site
from tunebench.backends.cuda.launching import KERNELS, covering, gpu_of
from tunebench.devices.base import Buffer, Device
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.launches import divisor, round_up
from tunebench.ir.half_rows import HalfRows, half_rows
from tunebench.ir.precision import ELEMENT_BYTES, THREADS, Array, ElementType, converted
from tunebench.ir.weights import LazyArray, LazyWeights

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
    device: Device, parts: Sequence[HalfRows], element: ElementType, matrix: Buffer
) -> None:
    row_bytes, start = 2 * parts[0].width, 0
    for part in parts:
        _send(device, part, rows := matrix.part(start, len(part.numbers) * row_bytes))
        if part.scale is not None or part.element != element:
            _convert(device, part, rows, element)
        start += rows.nbytes


def _from_floats(device: Device, weight: LazyArray, element: ElementType, matrix: Buffer) -> None:
    def send(rows: slice, values: Array) -> None:
        values = converted(values, element)
        with device.in_use():
            device.write(matrix.part((rows.start or 0) * values[0].nbytes, values.nbytes), values)

    weight.map_blocks(send)


def uploaded(site: Site, name: str, element: ElementType, multiple: int = 1) -> Buffer:
    """That weight on the GPU, with rows of zeros up to a `multiple`.

    A large one is never whole on the host, since fresh memory is slow. It is
    `Graph.check_weights` that refuses values which are not finite, or out of range.
    """
    weights, device, size = site.weights, site.device, ELEMENT_BYTES[element]
    weight = weights.data[name] if isinstance(weights, LazyWeights) else weights[name]
    height, *row = weight.shape
    matrix = device.allocate(round_up(height, multiple) * prod(row) * size)
    device.fill(matrix, 0)
    parts = half_rows(weight)
    if parts and size == 2 and weight.size >= FEWEST_ELEMENTS and not parts[0].width % VECTOR:
        _from_halves(device, parts, element, matrix)
    elif isinstance(weight, LazyArray):
        _from_floats(device, weight, element, matrix)
    else:
        device.write(matrix.part(0, weight.size * size), converted(weight, element))
    return matrix
