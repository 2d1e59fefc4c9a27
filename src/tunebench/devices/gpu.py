"""A GPU: its memory, its kernels, CUDA graphs and events.

This uses the driver alone. Importing CuPy maps cuBLASLt, which a driver-only plan must not do.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import pairwise
from math import prod
from typing import Any, cast

from tunebench.cores import usable_cores
from tunebench.devices.base import Buffer, Device, Launch, Queue
from tunebench.devices.cards import Card
from tunebench.devices.collection import collector_paused
from tunebench.devices.compiler import Kernel, Precompiled, compile_kernel, nvrtc_version
from tunebench.devices.driver import api, call, failure, release_with
from tunebench.devices.graphs import KernelNode, Replay
from tunebench.devices.launches import Argument, Geometry, Parameters, buffers_in
from tunebench.devices.streams import Stream, pinned, registered
from tunebench.devices.toolchain import check_precompiled, check_toolchain
from tunebench.errors import CallError, CaptureError, CompileError, ModuleLoadError
from tunebench.ir.precision import Array

UNFIT_MODULE = re.compile("BINARY|IMAGE|PTX|SOURCE|SHARED_OBJECT|NOT_SUPPORTED")
AS_IT_IS = nullcontext()
KEPT_MODULES = 1024
"""Beside those that a launch holds. Generated kernels differ from one size to the next."""
SMALL_GRID = 256
"""Threads for each multiprocessor. With more, a kernel needs its L1 cache for loads in flight."""


class _Allocation:
    """Owns device memory."""


class _Module:
    """Owns a kernel's loaded code."""

    def __init__(self, context: Any, cubin: bytes) -> None:
        self.handle = call("cuModuleLoadData", cubin)
        release_with(self, context, "cuModuleUnload", self.handle)


class Gpu(Device):
    kind = "cuda"

    def __init__(
        self,
        card: Card,
        tier: str = "auto",
        guest: bool = False,
        precompiled: Precompiled | None = None,
    ) -> None:
        """A `guest` shares its process with other GPU work, and neither waits for nor stalls it.

        Otherwise work that escapes to another stream is waited for, so that a timer notices it.
        """
        self.card, self.target, self._guest = card, card.target(tier), guest
        self._precompiled = precompiled
        if precompiled:
            check_precompiled(card, precompiled)
        else:
            check_toolchain(card)
        call("cuInit", 0)
        self.context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", card.ordinal))
        if not guest:
            call("cuCtxSetCurrent", self.context)
        flags = api.CUstream_flags
        with self.in_use():
            kind = flags.CU_STREAM_NON_BLOCKING if guest else flags.CU_STREAM_DEFAULT
            self.stream = call("cuStreamCreate", kind)
        self._modules: dict[tuple[Kernel, bool], _Module] = {}
        self._ahead: dict[Kernel, bytes] = {}
        """The machine code from the latest `compile_ahead`."""
        self._events: list[Any] = []
        self._watched: Sequence[Buffer] = ()
        self._watching: list[KernelNode] = []
        """During a capture, the kernels that use the watched buffers."""

    def in_use(self) -> AbstractContextManager[None]:
        # Unchecked: a lost device shows in the enclosed work, where a caller can recover from it.
        _, earlier = api.cuCtxGetCurrent()
        return AS_IT_IS if earlier == self.context else self._in_place_of(earlier)

    @contextmanager
    def _in_place_of(self, earlier: Any) -> Iterator[None]:
        api.cuCtxSetCurrent(self.context)
        try:
            yield
        finally:
            # A thread with no context is on device 0 anyway, and CuPy may by now rely on one.
            if earlier is not None and (int(earlier) or self.card.ordinal):
                api.cuCtxSetCurrent(earlier)

    def synchronize(self) -> None:
        if self._guest:
            call("cuStreamSynchronize", self.stream)
        else:
            call("cuCtxSynchronize")

    def allocate(self, nbytes: int) -> Buffer:
        pointer, owner = call("cuMemAlloc", max(nbytes, 1)), _Allocation()
        release_with(owner, self.context, "cuMemFree", pointer)
        return Buffer(int(pointer), nbytes, owner)

    def used_bytes(self) -> int:
        free, total = call("cuMemGetInfo")
        return int(total - free)

    def free_bytes(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def fill(self, buffer: Buffer, byte: int) -> None:
        call("cuMemsetD8Async", buffer.address, byte, buffer.nbytes, self.stream)

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.main_queue().copy(target, source)

    def write(self, target: Buffer, values: Array) -> None:
        self.main_queue().upload(target, values)

    def read_into(self, values: Array, source: Buffer) -> None:
        self.main_queue().download(values, source)
        call("cuStreamSynchronize", self.stream)

    def main_queue(self) -> Stream:
        return Stream(self, self.context, self.stream)

    def new_queue(self) -> Stream:
        return Stream(self, self.context)

    def queue_of(self, stream: int) -> Stream:
        """Another library's stream."""
        return Stream(self, self.context, api.CUstream(stream))

    def mapped(self, values: Array) -> Buffer | None:
        attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        status, address = api.cuPointerGetAttribute(attribute, values.ctypes.data)
        return None if status or not int(address) else Buffer(int(address), values.nbytes, values)

    def allocate_host(self, nbytes: int) -> Array:
        return pinned(self.context, nbytes)

    def allocate_result(self, nbytes: int) -> Array:
        return registered(self.context, nbytes)

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:
        def compile_one(kernel: Kernel) -> None:
            with suppress(CompileError):  # Binding it says where that is.
                self._ahead[kernel] = compile_kernel(kernel, self.target)

        new, self._ahead = {*kernels} - {kernel for kernel, _ in self._modules}, {}
        if new and not self._precompiled:
            # Once the interpreter has begun to exit, a pool takes no more work.
            with suppress(RuntimeError), ThreadPoolExecutor(usable_cores()) as pool:
                list(pool.map(compile_one, new))

    def launcher(
        self,
        kernel: Kernel,
        geometry: Geometry,
        *arguments: Argument,
        entry: str | None = None,
        queue: Queue | None = None,
    ) -> Launch:
        """Bind a kernel to its arguments, so that each launch costs one driver call."""
        # A multiprocessor cannot resize its shared memory while a block is on it. Unless a small
        # kernel leaves it all, its successor crowds onto the others, differently in each process.
        small = prod(geometry.grid) * geometry.threads <= SMALL_GRID * self.target.multiprocessors
        roomy = geometry.roomy and (small or geometry.roomy_at_any_size) and self._overlaps
        name = (entry or kernel.source.stem).encode()
        module = self._module(kernel, roomy)
        function = call("cuModuleGetFunction", module.handle, name)
        if roomy:
            share = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            call("cuFuncSetAttribute", function, share, 100)
        if geometry.shared_bytes > 32 << 10:  # Static shared memory counts towards the 48 KiB.
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if call("cuFuncGetAttribute", limit, function) < geometry.shared_bytes:
                call("cuFuncSetAttribute", function, limit, geometry.shared_bytes)
        stream = cast(Stream, queue).handle if queue else self.stream
        config, parameters = self._launch_config(geometry, stream), Parameters(arguments)

        def launch(_kept_loaded: _Module = module) -> None:
            self.kernels_launched += 1
            (status,) = api.cuLaunchKernelEx(config, function, parameters.address, 0)
            if status:
                raise failure(f"cuLaunchKernelEx of {kernel}", status)
            if self._watched and any(
                port.holds(each) for each in buffers_in(arguments) for port in self._watched
            ):
                self._watching.append(KernelNode(self.stream, function, geometry, arguments))

        return launch

    def record(self, launch: Launch, repeats: int = 1) -> Replay:
        launched = self.kernels_launched
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with collector_paused():
            call("cuStreamBeginCapture", self.stream, relaxed)
            try:
                for _ in range(repeats):
                    launch()
            except BaseException as error:
                status, graph = api.cuStreamEndCapture(self.stream)
                if not status:
                    api.cuGraphDestroy(graph)
                if isinstance(error, Exception) and (status or "captur" in str(error).lower()):
                    raise CaptureError(f"It cannot run inside a capture: {error}") from error
                raise
            status, graph = api.cuStreamEndCapture(self.stream)
        if status:
            raise CaptureError(f"Its capture ended with {status.name}.")
        return Replay(self.context, self.stream, graph, self.kernels_launched - launched, launch)

    def record_movable(self, launch: Launch, ports: Mapping[int, Buffer]) -> Replay:
        self._watched = list(ports.values())
        try:
            replay = self.record(launch)
            replay.allow_moves(ports, self._watching)
            return replay
        finally:
            self._watched, self._watching = (), []

    def time_each(self, lead_in: Launch, launches: Sequence[Launch]) -> list[float]:
        """Milliseconds of each launch. `lead_in` keeps the GPU busy while they are queued."""
        events = [self._event(index + 1) for index in range(len(launches) + 1)]
        lead_in()
        call("cuEventRecord", events[0], self.stream)
        for launch, event in zip(launches, events[1:], strict=True):
            launch()
            call("cuEventRecord", event, self.stream)
        call("cuEventSynchronize", events[-1])
        return [call("cuEventElapsedTime", start, end) for start, end in pairwise(events)]

    def _event(self, index: int) -> Any:
        while len(self._events) <= index:
            self._events.append(call("cuEventCreate", api.CUevent_flags.CU_EVENT_DEFAULT))
        return self._events[index]

    def _module(self, kernel: Kernel, roomy: bool) -> _Module:
        """Roomy launches have a copy of their own, since that is an attribute of a function."""
        if (kernel, roomy) not in self._modules:
            if len(self._modules) >= KEPT_MODULES:
                del self._modules[next(iter(self._modules))]
            cubin, nvrtc = self._machine_code(kernel)
            try:
                self._modules[kernel, roomy] = _Module(self.context, cubin)
            except CallError as error:
                if not UNFIT_MODULE.search(error.code):
                    raise
                raise ModuleLoadError(
                    f"{kernel} does not load at tier sm{self.target.tier}: {error.call} failed "
                    "with "
                    f"{error.code}. It was built by NVRTC {nvrtc}, and the driver runs "
                    f"CUDA {self.card.cuda_version}; install the CUDA extra that matches the "
                    "driver."
                ) from error
        return self._modules[kernel, roomy]

    def _machine_code(self, kernel: Kernel) -> tuple[bytes, str]:
        """With the version of NVRTC that compiled it."""
        if self._precompiled:
            if cubin := self._precompiled.find(kernel, self.target):
                return cubin, self._precompiled.nvrtc
            check_toolchain(self.card)
        return self._ahead.get(kernel) or compile_kernel(kernel, self.target), nvrtc_version()

    @property
    def _overlaps(self) -> bool:
        """Whether a kernel may start while its predecessor ends. A graph allows that from 12.3."""
        return self.target.tier >= 90 and self.card.cuda >= (12, 3)

    def _launch_config(self, geometry: Geometry, stream: Any) -> Any:
        config, attributes = api.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = geometry.blocks
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
        config.sharedMemBytes, config.hStream = geometry.shared_bytes, stream
        if geometry.overlap and self._overlaps:
            overlap = api.CUlaunchAttribute()
            overlap.id = (
                api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        if geometry.cluster > 1:
            cluster = api.CUlaunchAttribute()
            cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = 1, 1, geometry.cluster
            attributes.append(cluster)
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config
