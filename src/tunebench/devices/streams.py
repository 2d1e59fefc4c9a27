"""A GPU's queues and marks, which are CUDA's streams and events, and its pinned host memory."""

import ctypes
from typing import Any, Self, cast

import numpy as np

from tunebench.devices.base import Buffer, Device, Mark, Queue
from tunebench.devices.driver import api, call, release_with
from tunebench.ir.precision import Array


class Event(Mark):
    def __init__(self, context: Any) -> None:
        self.handle = call("cuEventCreate", api.CUevent_flags.CU_EVENT_DEFAULT)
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

    def new_mark(self) -> Mark:
        return Event(self._context)

    def set(self, mark: Mark) -> None:
        call("cuEventRecord", cast(Event, mark).handle, self.handle)

    def wait_for(self, mark: Mark) -> None:
        call("cuStreamWaitEvent", self.handle, cast(Event, mark).handle, 0)

    def upload(self, target: Buffer, values: Array) -> None:
        target.expect(values.nbytes, f"An array of shape {list(values.shape)}")
        call("cuMemcpyHtoDAsync", target.address, values.ctypes.data, values.nbytes, self.handle)

    def download(self, values: Array, source: Buffer) -> None:
        source.expect(values.nbytes, f"An array of shape {list(values.shape)}")
        call("cuMemcpyDtoHAsync", values.ctypes.data, source.address, values.nbytes, self.handle)


def pinned(context: Any, nbytes: int) -> Array:
    address = int(call("cuMemHostAlloc", max(nbytes, 1), 0))
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    release_with(memory, context, "cuMemFreeHost", address)
    return np.frombuffer(memory, np.uint8)
