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
