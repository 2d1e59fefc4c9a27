"""Checked calls into the CUDA driver."""

import weakref
from typing import Any

from tunebench.devices.packages import require_module
from tunebench.errors import CallError, OutOfMemoryError

api: Any = require_module("cuda.bindings.driver", "The CUDA driver's Python binding")


def failure(call: str, status: Any) -> CallError:
    code = f"{status.name} ({int(status)})"
    if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfMemoryError(call, code, "Use a smaller batch, or free the GPU's memory.")
    return CallError(call, code)


def call(name: str, *arguments: object) -> Any:
    """Call the driver, and return its result: nothing, one value or a tuple."""
    status, *results = getattr(api, name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else tuple(results)


def _release(context: Any, destructor: str, handle: Any) -> None:
    # The collector may run in any thread. A failure here means that the context is already lost.
    api.cuCtxPushCurrent(context)
    getattr(api, destructor)(handle)
    api.cuCtxPopCurrent()


def release_with(owner: object, context: Any, destructor: str, handle: Any) -> None:
    """Destroy `handle` when `owner` is collected. At exit the driver does that itself."""
    weakref.finalize(owner, _release, context, destructor, handle).atexit = False
