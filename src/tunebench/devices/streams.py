"""A GPU's queues and marks, which are CUDA's streams and events, and its pinned host memory."""

import ctypes
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from tunebench.devices.base import Buffer
from tunebench.devices.driver import api, call, release_with
from tunebench.devices.queues import Mark, Queue
from tunebench.ir.precision import Array

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu


class Event(Mark):
    def __init__(self, gpu: "Gpu") -> None:
        self.handle = call("cuEventCreate", api.CUevent_flags.CU_EVENT_DEFAULT)
        release_with(self, gpu.context, "cuEventDestroy", self.handle)

    def synchronize(self) -> None:
        call("cuEventSynchronize", self.handle)

    def ms_since(self, earlier: Self) -> float:
        return float(call("cuEventElapsedTime", earlier.handle, self.handle))


class Stream(Queue):
    device: "Gpu"

    def __init__(self, gpu: "Gpu", handle: Any = None) -> None:
        """A new stream, unless it is given one."""
        super().__init__(gpu)
        self.handle = handle
        if handle is None:
            self.handle = call("cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING)
            release_with(self, gpu.context, "cuStreamDestroy", self.handle)

    def new_mark(self) -> Mark:
        return Event(self.device)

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


def pinned(gpu: "Gpu", nbytes: int) -> Array:
    address = int(call("cuMemHostAlloc", max(nbytes, 1), 0))
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    release_with(memory, gpu.context, "cuMemFreeHost", address)
    return np.frombuffer(memory, np.uint8)
