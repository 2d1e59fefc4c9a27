"""A GPU's queues and marks, which are CUDA's streams and events, and its pinned host memory."""

import ctypes
import mmap
from typing import Any, Self

import numpy as np

from tunebench.devices.base import Buffer, Device, Mark, Queue
from tunebench.devices.driver import api, call, failure, release_with
from tunebench.ir.precision import Array


class Event(Mark):
    def __init__(self, context: Any, timed: bool) -> None:
        flags = api.CUevent_flags
        kind = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        self.handle = call("cuEventCreate", kind)
        release_with(self, context, "cuEventDestroy", self.handle)

    def synchronize(self) -> None:
        call("cuEventSynchronize", self.handle)

    def ms_since(self, earlier: Self) -> float:
        return float(call("cuEventElapsedTime", earlier.handle, self.handle))


class Stream(Queue):
    def __init__(self, gpu: Device, context: Any, handle: Any = None) -> None:
        """A new stream, unless it is given one."""
        super().__init__(gpu)
        self._context, self.handle = context, handle
        if handle is None:
            self.handle = call("cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING)
            release_with(self, context, "cuStreamDestroy", self.handle)

    def new_mark(self, timed: bool = True) -> Mark:
        return Event(self._context, timed)

    def set(self, mark: Any) -> None:
        if status := api.cuEventRecord(mark.handle, self.handle)[0]:
            raise failure("cuEventRecord", status)

    def wait_for(self, mark: Any) -> None:
        if status := api.cuStreamWaitEvent(self.handle, mark.handle, 0)[0]:
            raise failure("cuStreamWaitEvent", status)

    def launch(self, recording: Any) -> None:
        recording.launch_on(self.handle)

    def copy(self, target: Buffer, source: Buffer) -> None:
        target.expect(source.nbytes, "A copy")
        call("cuMemcpyDtoDAsync", target.address, source.address, source.nbytes, self.handle)

    def upload(self, target: Buffer, values: Array) -> None:
        target.expect(values.nbytes, "An upload")
        call("cuMemcpyHtoDAsync", target.address, values.ctypes.data, values.nbytes, self.handle)

    def download(self, values: Array, source: Buffer) -> None:
        source.expect(values.nbytes, "A download")
        call("cuMemcpyDtoHAsync", values.ctypes.data, source.address, values.nbytes, self.handle)


def pinned(context: Any, nbytes: int) -> Array:
    address = int(call("cuMemHostAlloc", max(nbytes, 1), 0))
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    release_with(memory, context, "cuMemFreeHost", address)
    return np.frombuffer(memory, np.uint8)


def registered(context: Any, nbytes: int) -> Array:
    """Pinned like the above, but NumPy's own memory. It has whole pages, which no other shares."""
    block = np.empty(nbytes + 2 * mmap.PAGESIZE, np.uint8)
    start = -block.ctypes.data % mmap.PAGESIZE
    memory: Any = (ctypes.c_char * nbytes).from_buffer(block.data, start)
    call("cuMemHostRegister", ctypes.addressof(memory), nbytes, api.CU_MEMHOSTREGISTER_DEVICEMAP)
    release_with(memory, context, "cuMemHostUnregister", ctypes.addressof(memory))
    return np.frombuffer(memory, np.uint8)
