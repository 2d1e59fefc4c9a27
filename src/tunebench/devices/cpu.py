"""Host memory as a device."""

import ctypes
import resource
import sys
from typing import Any

import numpy as np
import psutil

from tunebench.devices.base import ALIGNMENT, Buffer, Device
from tunebench.errors import OutOfMemoryError
from tunebench.ir.precision import Array, numpy_type
from tunebench.ir.problem import Layout


def view(buffer: Buffer, layout: Layout) -> Array:
    """A host buffer as an array, with no copy."""
    buffer.expect(layout.nbytes, f"A tensor of shape {list(layout.shape)}")
    memory: Any = (ctypes.c_char * buffer.nbytes).from_address(buffer.address)
    memory.owner = buffer.owner  # The array then keeps the buffer alive.
    return np.frombuffer(memory, numpy_type(layout.element)).reshape(layout.shape)


def _buffer_of(values: Array) -> Buffer:
    return Buffer(values.ctypes.data, values.nbytes, values)


class Cpu(Device):
    kind = "cpu"

    def used_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def allocate(self, nbytes: int) -> Buffer:
        try:
            block = _buffer_of(np.empty(nbytes + ALIGNMENT, np.uint8))
        except MemoryError as error:
            advice = f"{nbytes / 2**30:.1f} GiB were asked for. Use a smaller batch."
            raise OutOfMemoryError("malloc", "ENOMEM", advice) from error
        return block.part(-block.address % ALIGNMENT, nbytes)

    def fill(self, buffer: Buffer, byte: int) -> None:
        ctypes.memset(buffer.address, byte, buffer.nbytes)

    def copy(self, target: Buffer, source: Buffer) -> None:
        target.expect(source.nbytes, "A copy")
        ctypes.memmove(target.address, source.address, source.nbytes)

    def write(self, target: Buffer, values: Array) -> None:
        self.copy(target, _buffer_of(values))

    def read_into(self, values: Array, source: Buffer) -> None:
        self.copy(_buffer_of(values), source)
