"""Compares and hashes buffers on their device, since a copy to the host outlasts a timing."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from tunebench.devices.base import Buffer, Device, Launch
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.cpu import view
from tunebench.devices.launches import Geometry, ceil_div, check_indexable, divisor
from tunebench.ir.precision import WIDE_TYPES, Array, ElementType
from tunebench.ir.problem import Layout
from tunebench.ir.scales import half_spacing

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

KERNELS = Path(__file__).with_name("kernels")
CHECKSUM = Kernel.of(KERNELS / "checksum.cu")
THREADS = 256
CPU_EVICTION_BYTES = 128 << 20
TINY = 1e-30
MASKING = 1e15
"""A value past this hides a score from a softmax. In a norm, it would hide every error too."""


@dataclass(frozen=True)
class Deviation:
    relative: float
    """The L2 norm of the error over that of the reference. NaN if any output is."""
    worst: float
    """The largest error of one element, over its own size plus the tensor's RMS."""
    differing: int = 0
    """How many integers differ that rounding cannot have changed."""
    with_ties: float | None = None
    """`relative` over all the elements, where that leaves out those that a near tie decides."""
    of_codes: float = 0
    """`relative` of an output in 8 bits. It counts only what rounding does not explain."""

    @property
    def overall(self) -> float:
        return self.relative if self.with_ties is None else self.with_ties


def _unmasked(item: Array) -> Array:
    masks = max(item.max(), -item.min()) > MASKING
    return item[~(np.abs(item) > MASKING)] if masks else item.ravel()


def errors_of(found: Array, wanted: Array) -> Array:
    """Of each element. An infinity that is right has none."""
    errors = np.zeros(found.shape, np.result_type(found, wanted))
    np.abs(np.subtract(found, wanted, errors, where=found != wanted), errors)
    return errors


def relative_error(found: Array, wanted: Array) -> float:
    """In the L2 norm, where masked scores do not count as size."""
    size = np.square(_unmasked(wanted), dtype=np.float64).sum()
    squares = np.square(errors_of(found, wanted), dtype=np.float64).sum()
    return float(np.sqrt(squares / max(size, TINY)))


@dataclass(frozen=True)
class Reference:
    """The right output of each distinct item, and which of them each item of the batch is."""

    items: Array
    which: Array

    @cached_property
    def squares(self) -> float:
        each = np.array([np.linalg.norm(_unmasked(item)) for item in self.items], np.float64) ** 2
        return max(float(each[self.which].sum()), TINY)

    @property
    def typical(self) -> float:
        return float(np.sqrt(self.squares / (len(self.which) * self.items[0].size)))

    def deviation(self, squares: Array, worst: Array) -> Deviation:
        return Deviation(
            float(np.sqrt(squares.sum(dtype=np.float64) / self.squares)), float(worst.max())
        )


def compare_kernel(element: ElementType) -> Kernel:
    return Kernel.of(KERNELS / "compare.cu", IN=C_TYPES[element])


class Inspector(ABC):
    """Builds the comparisons and checksums that run on one kind of device."""

    @abstractmethod
    def comparer(
        self, buffer: Buffer, layout: Layout, reference: Reference
    ) -> Callable[[], Deviation]: ...

    @abstractmethod
    def hasher(self, buffers: Sequence[Buffer]) -> Callable[[], int]: ...

    @abstractmethod
    def evictor(self) -> Launch:
        """Pushes everything else out of the cache."""


class HostInspector(Inspector):
    def comparer(
        self, buffer: Buffer, layout: Layout, reference: Reference
    ) -> Callable[[], Deviation]:
        def per_item() -> Iterator[tuple[float, float]]:
            items = view(buffer, layout).reshape(len(reference.which), -1)
            is_real = layout.element not in WIDE_TYPES and not layout.has_codes
            items = items if is_real else items.astype(np.float32)
            for actual, index in zip(items, reference.which, strict=True):
                wanted = reference.items[index].ravel()
                error = errors_of(actual, wanted)
                if layout.has_codes:
                    error = np.maximum(error - half_spacing(wanted, layout.element), 0)
                yield np.square(error).sum(), (error / (np.abs(wanted) + reference.typical)).max()

        return lambda: reference.deviation(*np.array(list(per_item())).T)

    def hasher(self, buffers: Sequence[Buffer]) -> Callable[[], int]:
        arrays = [view(buffer, Layout((buffer.nbytes // 4,), "float32")) for buffer in buffers]
        return lambda: hash(tuple(zlib.crc32(array.data) for array in arrays))

    def evictor(self) -> Launch:
        return partial(np.ones(CPU_EVICTION_BYTES // 8).sum)


@dataclass
class GpuInspector(Inspector):
    gpu: "Gpu"

    def _geometry(self, count: int) -> Geometry:
        blocks = min(ceil_div(count + 1, 4 * THREADS), 8 * self.gpu.target.multiprocessors)
        return Geometry((blocks,), THREADS, overlap=False)

    def comparer(
        self, buffer: Buffer, layout: Layout, reference: Reference
    ) -> Callable[[], Deviation]:
        check_indexable("The output", layout.shape)
        gpu, geometry = self.gpu, self._geometry(layout.size)
        results = Layout((geometry.grid[0] * THREADS // 32, 2), "float32")
        partials = gpu.allocate(results.nbytes)
        expected = gpu.upload(reference.items), gpu.upload(reference.which.astype(np.int32))
        sizes = layout.size, divisor(reference.items[0].size), reference.typical
        launch = gpu.launcher(
            compare_kernel(layout.element), geometry, buffer, *expected, *sizes, partials
        )

        def compare() -> Deviation:
            launch()
            return reference.deviation(*gpu.read(partials, results).T)

        return compare

    def _reader(self, buffer: Buffer, total: Buffer) -> Launch:
        head = min(-buffer.address % 16, buffer.nbytes)
        chunks, tail = divmod(buffer.nbytes - head, 16)
        geometry = self._geometry(chunks)
        return self.gpu.launcher(CHECKSUM, geometry, buffer, head, chunks, tail, total)

    def hasher(self, buffers: Sequence[Buffer]) -> Callable[[], int]:
        total = self.gpu.allocate(8)
        launches = [self._reader(buffer, total) for buffer in buffers]

        def checksum() -> int:
            self.gpu.fill(total, 0)
            for launch in launches:
                launch()
            return int(self.gpu.read(total, Layout((1,), "int64"))[0])

        return checksum

    def evictor(self) -> Launch:
        # Reading leaves no dirty lines whose write-back would be charged to the next kernel.
        return self._reader(self.gpu.allocate(2 * self.gpu.card.l2_bytes), self.gpu.allocate(8))


def inspector_for(device: Device) -> Inspector:
    return GpuInspector(cast("Gpu", device)) if device.kind == "cuda" else HostInspector()
