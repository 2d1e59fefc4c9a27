"""Exchanges device arrays and streams with CuPy, and through it with PyTorch and others.

CuPy is imported only once a caller brings such an array.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunebench.devices.base import Buffer
from tunebench.devices.packages import require_module

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

DLPACK_CUDA, DLPACK_MANAGED = 2, 13


def cupy() -> Any:
    return require_module("cupy", "CuPy")


def is_device_array(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def as_cupy(value: Any) -> Any:
    """A view of a device array. DLPack also orders its producer's stream before CuPy's."""
    if isinstance(value, cupy().ndarray):
        return value
    value = value.detach() if hasattr(value, "detach") else value
    return cupy().from_dlpack(value) if hasattr(value, "__dlpack__") else cupy().asarray(value)


def streams_of(values: Iterable[Any]) -> set[int]:
    """The streams on which a caller works with these arrays, and with a CuPy array that it gets."""
    streams, torch = {cupy().cuda.get_current_stream().ptr}, sys.modules.get("torch")
    for value in filter(is_device_array, values):
        if torch and isinstance(value, torch.Tensor):
            streams.add(torch.cuda.current_stream(value.device).cuda_stream)
        elif not isinstance(value, cupy().ndarray):
            streams.add(getattr(value, "__cuda_array_interface__", {}).get("stream"))
    return streams - {None}


def buffer_of(array: Any) -> Buffer:
    return Buffer(array.data.ptr, array.nbytes, array)


@dataclass(frozen=True)
class _StreamHandle:
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


def as_cupy_stream(gpu: "Gpu") -> Any:
    return cupy().cuda.Stream.from_external(_StreamHandle(int(gpu.stream)))
