"""The array libraries that callers use: NumPy, CuPy and PyTorch. Others come in through DLPack.

CuPy is imported only once a caller brings a device array that is not PyTorch's.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from tunebench.devices.packages import require_module
from tunebench.errors import InputError
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array, numpy_type

DLPACK_CUDA, DLPACK_MANAGED = 2, 13


def cupy() -> Any:
    return require_module("cupy", "CuPy")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_device_array(value: Any) -> bool:
    if _is_tensor(value):
        return bool(value.is_cuda)  # DLPack would call a pinned one something else.
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def to_host(value: Any) -> Array:
    """Any array or list as NumPy's. One on a device is waited for."""
    if _is_tensor(value):
        value = value.detach().cpu()
        if type_name(value) == "bfloat16":
            bits: Array = value.view(sys.modules["torch"].int16).numpy()
            return bits.view(numpy_type("bfloat16"))
    elif is_device_array(value):
        value = CuPy(0).view(value).get()
    return np.asarray(value)


class ArrayLibrary:
    """Reads and makes one library's arrays. This one is NumPy's."""

    on_host = True
    form_of: Callable[[Any], object] = attrgetter("__class__", "shape", "dtype")
    """All that a call is bound for, and all that decides `is_ready`. It is quick to compare."""

    def is_ready(self, value: Any) -> bool:
        """Whether a call can use it as it is."""
        return type(value) is np.ndarray

    def view(self, value: Any) -> Any:
        """As this library's array, over the same memory if that is on its side of the bus."""
        return to_host(value)

    def dense(self, array: Any, element: str | None = None) -> Any:
        return np.ascontiguousarray(array, element)

    def reinterpreted(self, array: Any, element: str) -> Any:
        """The same bytes as another type."""
        return array.view(element)

    def is_dense(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def for_caller(self, array: Any) -> Any:
        return array


class TorchOnHost(ArrayLibrary):
    def for_caller(self, array: Any) -> Any:
        return sys.modules["torch"].from_numpy(array)


class DeviceLibrary(ArrayLibrary):
    """For arrays on the GPU of one number."""

    on_host = False
    address: Callable[[Any], int]

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    def empty(self, shape: Shape) -> Any:
        raise NotImplementedError

    def ordinal_of(self, array: Any) -> int:
        raise NotImplementedError

    def on_its_gpu(self, array: Any) -> Any:
        if self.ordinal_of(array) != self.ordinal:
            raise InputError(
                f"This model runs on device {self.ordinal}, and an array is on device "
                f"{self.ordinal_of(array)}."
            )
        return array

    def stream(self) -> int:
        """The caller's current one."""
        raise NotImplementedError

    def wait(self) -> None:
        """For all that is queued on that stream."""
        raise NotImplementedError


class CuPy(DeviceLibrary):
    form_of = attrgetter("__class__", "shape", "dtype", "strides", "data.device_id")
    address = attrgetter("data.ptr")

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self._cupy = cupy()

    def is_ready(self, value: Any) -> bool:
        own = type(value) is self._cupy.ndarray
        return own and value.flags.c_contiguous and value.data.device_id == self.ordinal

    def view(self, value: Any) -> Any:
        if not is_device_array(value):
            return self._cupy.asarray(to_host(value))
        value = value.detach() if _is_tensor(value) else value
        if isinstance(value, self._cupy.ndarray):
            return value
        # DLPack also orders the producer's stream before CuPy's.
        return (self._cupy.from_dlpack if hasattr(value, "__dlpack__") else self._cupy.asarray)(
            value
        )

    def dense(self, array: Any, element: str | None = None) -> Any:
        return self._cupy.ascontiguousarray(array, element)

    def empty(self, shape: Shape) -> Any:
        return self._cupy.empty(shape, np.float32)

    def ordinal_of(self, array: Any) -> int:
        return int(array.data.device_id)

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()


class Torch(DeviceLibrary):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self._torch = sys.modules["torch"]
        self._device = self._torch.device("cuda", ordinal)
        self.address = self._torch.Tensor.data_ptr
        self.form_of = lambda x: (type(x), x.shape, x.dtype, x.get_device(), x.is_contiguous())

    def is_ready(self, value: Any) -> bool:
        own = type(value) is self._torch.Tensor
        return own and value.get_device() == self.ordinal and value.is_contiguous()

    def view(self, value: Any) -> Any:
        if _is_tensor(value):
            return value.detach() if value.is_cuda else value.detach().to(self._device)
        if is_device_array(value):
            return self._torch.from_dlpack(CuPy(self.ordinal).view(value))
        return self._torch.from_numpy(np.array(value, order="C")).to(self._device)

    def dense(self, array: Any, element: str | None = None) -> Any:
        return (array.to(getattr(self._torch, element)) if element else array).contiguous()

    def reinterpreted(self, array: Any, element: str) -> Any:
        return array.view(getattr(self._torch, element))

    def is_dense(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def empty(self, shape: Shape) -> Any:
        return self._torch.empty(shape, dtype=self._torch.float32, device=self._device)

    def ordinal_of(self, array: Any) -> int:
        return int(array.get_device())

    def stream(self) -> int:
        # As in Triton's launcher. The public way builds a Python object, and takes microseconds.
        return int(self._torch._C._cuda_getCurrentRawStream(self.ordinal))

    def wait(self) -> None:
        self._torch.cuda.current_stream(self._device).synchronize()


NUMPY, TORCH_ON_HOST = ArrayLibrary(), TorchOnHost()


@cache
def _on_gpu(kind: type[DeviceLibrary], ordinal: int) -> DeviceLibrary:
    return kind(ordinal)


def library_for(values: Sequence[Any], ordinal: int) -> ArrayLibrary:
    """The one that a call on these arrays works in, and answers in."""
    if on_device := list(filter(is_device_array, values)):
        return _on_gpu(Torch if all(map(_is_tensor, on_device)) else CuPy, ordinal)
    return TORCH_ON_HOST if values and _is_tensor(values[0]) else NUMPY


def streams_of(values: Iterable[Any], ordinal: int) -> set[int]:
    """The streams on which a caller works with these arrays."""
    streams = set()
    for value in filter(is_device_array, values):
        if _is_tensor(value) or isinstance(value, cupy().ndarray):
            streams.add(_on_gpu(Torch if _is_tensor(value) else CuPy, ordinal).stream())
        elif stream := getattr(value, "__cuda_array_interface__", {}).get("stream"):
            streams.add(stream)
    return streams


@dataclass(frozen=True)
class _StreamHandle:
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


def as_cupy_stream(stream: Any) -> Any:
    return cupy().cuda.Stream.from_external(_StreamHandle(int(stream)))
