"""An array library whose device arrays lie in host memory."""

from types import SimpleNamespace

import numpy as np

from tunebench.devices.interop import DeviceLibrary


class DeviceArray(np.ndarray):
    pass


class HostAsDevice(DeviceLibrary):
    waits = 0

    def view(self, value):
        if interface := getattr(value, "__cuda_array_interface__", None):
            value = SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=value)
        return np.asarray(value).view(DeviceArray)

    def address(self, array):
        return array.ctypes.data

    def wait(self):
        self.waits += 1


class ReadyArrays(HostAsDevice):
    def is_ready(self, value):
        return type(value) is DeviceArray

    def empty(self, shape):
        return np.full(shape, np.nan, np.float32).view(DeviceArray)

    def stream(self):
        return 0


def take_device_arrays(model, gpu):
    """Gives the queue that its calls on a `DeviceArray` then run on."""
    queue = gpu.new_queue()
    model._libraries[DeviceArray], gpu.queue_of = ReadyArrays(0), lambda _: queue
    return queue
