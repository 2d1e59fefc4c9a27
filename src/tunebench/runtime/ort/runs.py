"""One run of a file in a session of ONNX Runtime, on host arrays or on a caller's device arrays."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tunebench.devices.interop import DeviceLibrary, type_name
from tunebench.errors import CallError, InputError, LibraryMissingError, OutOfMemoryError
from tunebench.frontends.onnx.reading import OnnxFile, dtype_of
from tunebench.ir.ops import Shape
from tunebench.ir.other_engines import UnsupportedModel
from tunebench.ir.precision import Array
from tunebench.runtime.call_lock import CallLock
from tunebench.runtime.ort import PROVIDERS
from tunebench.runtime.ort.sessions import SessionSettings, named_sizes

NO_MEMORY = re.compile("bad_alloc|failed to allocate|out of memory|ALLOC_FAILED", re.IGNORECASE)
DEVICE_FAILURE = re.compile(r"CU(DA|DNN|BLAS) (failure|error)")
Shapes = tuple[Shape, ...]


class _DeviceArray:
    """An output of ONNX Runtime on the GPU, as array libraries can read it."""

    def __init__(self, value: Any) -> None:
        self._value = value  # It owns the memory.
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": tuple(value.shape()) or (1,),
            "typestr": np.dtype(dtype_of(value.element_type())).str,
            "data": (value.data_ptr(), False),
        }


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors share no other base class.
        said = " ".join(str(error).split()).rstrip(".")
        if isinstance(error, MemoryError) or NO_MEMORY.search(said):
            raise OutOfMemoryError("ONNX Runtime", said, "Pass fewer items at once.") from error
        if DEVICE_FAILURE.search(said):
            raise CallError("ONNX Runtime", said) from error
        raise InputError(f"The inputs do not fit the model. ONNX Runtime says: {said}.") from error


class Runs:
    """A tuned size has a session of its own, as it had when it was timed. The rest share one."""

    def __init__(
        self, file: OnnxFile, settings: SessionSettings, tuned: Collection[Shapes]
    ) -> None:
        self._file, self._settings, self._tuned = file, settings, tuned
        self._outputs = [y.name for y in file.model.graph.output]
        computed = {name for node in file.model.graph.node for name in node.output}
        self.takes_device_arrays = computed.issuperset(self._outputs)
        """An output that is an input or a weight would come back as that very memory."""
        self._sessions: dict[tuple[int, Shapes | None], Any] = {}
        self.lock = CallLock(survives_fork=settings.device == "cpu")

    def session(self, shapes: Shapes | None) -> Any:
        """A forked child has none of its parent's threads, so it opens its own."""
        key = os.getpid(), shapes if shapes in self._tuned else None
        with self.lock:
            if key not in self._sessions:
                self._sessions[key] = self._open(named_sizes(self._file, key[1]) if key[1] else {})
        return self._sessions[key]

    def _open(self, sizes: dict[str, int]) -> Any:
        provider, file = PROVIDERS[self._settings.device], self._file
        is_open = not sizes and any(isinstance(n, str) for x in file.inputs for n in x.dimensions)
        model = file.without_stated_shapes() if is_open else file.for_a_session()
        try:
            session = self._settings.open(model, sizes)
        except Exception as error:
            raise UnsupportedModel.unopened(self._file.origin, (), error) from error
        if provider not in session.get_providers():
            raise LibraryMissingError(
                f"ONNX Runtime's {provider} does not load, and it would run on the CPU. Install "
                "its build for this machine's CUDA and cuDNN, or pass backend='cpu'."
            )
        return session

    def on_host(self, inputs: Sequence[Array]) -> dict[str, Any]:
        feeds = {
            x.name: np.asarray(values, dtype_of(x.element), "C").reshape(x.fed(values.shape))
            for x, values in zip(self._file.inputs, inputs, strict=True)
        }
        session = self.session(tuple(x.shape for x in feeds.values()))
        with _own_errors():
            return dict(zip(self._outputs, session.run(self._outputs, feeds), strict=True))

    def on_device(self, inputs: Sequence[Any], library: DeviceLibrary) -> dict[str, Any]:
        """It reads the inputs where they lie, on a stream of its own, and waits for that."""
        declared, where = self._file.inputs, (self._settings.device, library.ordinal)
        given = zip(declared, inputs, strict=True)
        inputs = [library.dense(y, np.dtype(dtype_of(x.element)).name) for x, y in given]
        shapes = [x.fed(tuple(y.shape)) for x, y in zip(declared, inputs, strict=True)]
        session = self.session(tuple(shapes))
        library.wait()
        with _own_errors():
            binding = session.io_binding()
            for x, values, shape in zip(declared, inputs, shapes, strict=True):
                binding.bind_input(x.name, *where, x.element, shape, library.address(values))
            for name in self._outputs:
                binding.bind_output(name, *where)
            session.run_with_iobinding(binding)
            made = [library.view(_DeviceArray(y)) for y in binding.get_outputs()]
        widened = (library.dense(y, "float32") if type_name(y) == "float16" else y for y in made)
        return dict(zip(self._outputs, widened, strict=True))
