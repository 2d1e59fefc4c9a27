"""A stand-in for the driver's Python binding that accepts every call and runs nothing.

With `FakeMachine` it lets the real `Gpu` bind and launch a model, which shows what it would load.
"""

import ctypes
from itertools import count
from types import SimpleNamespace

from cuda.bindings import driver

SUCCESS = driver.CUresult.CUDA_SUCCESS
FREE_BYTES = 64 << 30


class IdleDriver:
    def __init__(self):
        self.modules = []
        """The machine code that was loaded."""
        self._next_address, self._host_memory = 1 << 40, []

    def _allocate(self, nbytes):
        address, self._next_address = self._next_address, self._next_address + (nbytes | 511) + 1
        return (address,)

    def _allocate_host(self, nbytes, *_):
        self._host_memory.append(ctypes.create_string_buffer(nbytes))
        return (ctypes.addressof(self._host_memory[-1]),)

    def _download(self, host, _device, nbytes, _stream):
        ctypes.memset(host, 0, nbytes)
        return ()

    def _load(self, code):
        self.modules.append(code)
        return (len(self.modules),)

    def _tensor_map(self, *_):
        return (SimpleNamespace(getPtr=lambda: self._allocate_host(128)[0]),)

    def install(self, monkeypatch):
        handles = count(1)
        results = {
            "cuMemAlloc": self._allocate,
            "cuMemHostAlloc": self._allocate_host,
            "cuMemcpyDtoHAsync": self._download,
            "cuModuleLoadData": self._load,
            "cuTensorMapEncodeTiled": self._tensor_map,
            "cuTensorMapEncodeIm2col": self._tensor_map,
            "cuMemGetInfo": lambda: (FREE_BYTES, FREE_BYTES),
            "cuCtxGetCurrent": lambda: (0,),
            "cuPointerGetAttribute": lambda *_: (0,),
            "cuGraphGetNodes": lambda *_: (None, 1),
            "cuStreamGetCaptureInfo": lambda _: (0, 0, 0, [next(handles)]),
        }
        results |= dict.fromkeys(
            (
                *("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuEventCreate"),
                *("cuModuleGetFunction", "cuFuncGetAttribute", "cuEventElapsedTime"),
                *("cuStreamEndCapture", "cuGraphInstantiate"),
            ),
            lambda *_: (next(handles),),
        )
        for name in (name for name in dir(driver) if name[:2] == "cu" and name[2].isupper()):
            give = results.get(name, lambda *_: ())
            monkeypatch.setattr(driver, name, lambda *given, give=give: (SUCCESS, *give(*given)))
        # What is collected after the test must not reach a real driver.
        monkeypatch.setattr("tunebench.devices.driver._release", lambda *_: None)
        return self
