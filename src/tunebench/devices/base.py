"""What the runtime and the timers need from a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np

from tunebench.devices.compiler import Kernel
from tunebench.errors import BufferLengthError
from tunebench.ir.precision import Array, numpy_type
from tunebench.ir.problem import Layout

DeviceKind = Literal["cpu", "cuda"]
Launch = Callable[[], None]
"""Starts work whose arguments are all bound. On a GPU it returns before the work is done."""
Addresses = tuple[int, ...]
"""Of a model's ports: its inputs, and then its output."""

ALIGNMENT = 256


@dataclass(frozen=True)
class Buffer:
    address: int
    nbytes: int
    owner: object
    """Keeps the memory alive."""

    def part(self, offset: int, nbytes: int) -> "Buffer":
        if offset < 0 or offset + nbytes > self.nbytes:
            raise BufferLengthError(
                f"Bytes {offset} to {offset + nbytes} lie outside a buffer of {self.nbytes}."
            )
        return Buffer(self.address + offset, nbytes, self.owner)

    def after(self, offset: int) -> "Buffer":
        return self.part(offset, self.nbytes - offset)

    def holds(self, other: "Buffer") -> bool:
        return 0 <= other.address - self.address < self.nbytes

    def expect(self, nbytes: int, what: str) -> None:
        if self.nbytes != nbytes:
            raise BufferLengthError(f"{what} needs a buffer of {nbytes} bytes, not {self.nbytes}.")


def in_order(launches: Iterable[Launch]) -> Launch:
    steps = tuple(launches)

    def launch() -> None:
        for step in steps:
            step()

    return launch


class Recording:
    """A launch that is cheap to repeat on any queue. On a GPU it is a CUDA graph."""

    movable: Collection[int] = ()
    """The ports that it can be pointed elsewhere for."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def __call__(self) -> None:
        self._launch()

    def move(self, addresses: Addresses) -> None:
        """Later launches find the movable ports there."""


class Mark:
    """A point in a queue. It can be set again once nothing waits for it."""

    reached_s = 0.0

    def synchronize(self) -> None:
        """Wait until its queue has got there."""

    def ms_since(self, earlier: Self) -> float:
        return 1e3 * (self.reached_s - earlier.reached_s)


class Queue:
    """Work in order. A GPU's runs later, so leave an array alone until a mark is reached."""

    def __init__(self, device: "Device") -> None:
        self.device = device

    def new_mark(self, timed: bool = True) -> Mark:
        return Mark()

    def set(self, mark: Mark) -> None:
        mark.reached_s = time.perf_counter()

    def wait_for(self, mark: Mark) -> None:
        """Hold later work back until a mark of another queue is reached."""

    def upload(self, target: Buffer, values: Array) -> None:
        self.device.write(target, values)

    def download(self, values: Array, source: Buffer) -> None:
        self.device.read_into(values, source)

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.device.copy(target, source)

    def launch(self, recording: Recording) -> None:
        recording()


class Device(ABC):
    kind: ClassVar[DeviceKind]
    kernels_launched = 0
    """Counts launches of our own kernels, which tells them from a library's."""

    @abstractmethod
    def used_bytes(self) -> int:
        """The memory in use: on a GPU by everyone, on the CPU by this process at its peak."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def fill(self, buffer: Buffer, byte: int) -> None: ...

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None: ...

    @abstractmethod
    def write(self, target: Buffer, values: Array) -> None:
        """Copy a contiguous array from the host."""

    @abstractmethod
    def read_into(self, values: Array, source: Buffer) -> None:
        """Copy to a contiguous array on the host, once earlier launches are done."""

    def synchronize(self) -> None:  # noqa: B027 (the CPU has nothing to wait for)
        """Wait for all launches."""

    def in_use(self) -> AbstractContextManager[None]:
        """Makes this the calling thread's device for a while."""
        return nullcontext()

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:  # noqa: B027
        """Side by side, where binding would compile them one after another."""

    def record(self, launch: Launch) -> Launch:
        """The cheapest way to repeat `launch`: on a GPU, one CUDA graph."""
        return launch

    def record_movable(self, launch: Launch, ports: Mapping[int, Buffer]) -> Recording:
        """`ports` are numbered buffers that only our own kernels use."""
        return Recording(launch)

    def main_queue(self) -> Queue:
        """The one that launches and copies go to."""
        return Queue(self)

    def new_queue(self) -> Queue:
        return Queue(self)

    def allocate_host(self, nbytes: int) -> Array:
        """Bytes on the host that a queue can transfer while launches run."""
        return np.empty(nbytes, np.uint8)

    def allocate_result(self, nbytes: int) -> Array:
        """As `allocate_host`, for a caller to keep: it outlasts the device, and a fork has it."""
        return np.empty(nbytes, np.uint8)

    def mapped(self, values: Array) -> Buffer | None:
        """A host array as kernels see it, if it is pinned."""
        return None

    def upload(self, values: Array) -> Buffer:
        buffer = self.allocate(values.nbytes)
        self.write(buffer, np.ascontiguousarray(values))
        return buffer

    def read(self, source: Buffer, layout: Layout) -> Array:
        values = np.empty(layout.shape, numpy_type(layout.element))
        self.read_into(values, source)
        return values
