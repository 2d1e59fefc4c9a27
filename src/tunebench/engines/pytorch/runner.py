"""Runs PyTorch on the stream and the input buffers that our own plans use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import nan
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from tunebench.devices.base import Buffer, Launch
from tunebench.devices.cpu import view
from tunebench.engines.base import Call, Calls, Commission, Runner
from tunebench.errors import ExecutionError, LibraryMissingError
from tunebench.ir.precision import PRECISIONS, numpy_type
from tunebench.ir.problem import Layout

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

Forward = Callable[[], tuple[Sequence[Tensor], bool]]
"""One pass. It gives the outputs, and says whether it ran compiled."""
Variants = dict[str, Callable[[], Runner]]
WARM_UP_CALLS = 3


@dataclass(frozen=True)
class _DeviceArray:
    buffer: Buffer
    layout: Layout

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        kind, data = numpy_type(self.layout.element).str, (self.buffer.address, False)
        return {"shape": self.layout.shape, "typestr": kind, "data": data, "version": 2}


def require_compiled(runner: Runner) -> Runner:
    if runner.backend_active != "torch-compile":
        raise ExecutionError(
            "PyTorch ran the model uncompiled. Unset TORCHDYNAMO_DISABLE and its like."
        )
    return runner


def _replay(recording: torch.cuda.CUDAGraph, _kept_alive: Forward) -> None:
    """A graph holds only the addresses of a module's weights."""
    recording.replay()


class TorchModel(ABC):
    def __init__(self, commission: Commission, threads: int) -> None:
        graph, batch, math = commission.graph, commission.batch, commission.math
        self.on_gpu = commission.device.kind == "cuda"
        torch.set_grad_enabled(False)
        torch.set_num_threads(threads)
        if self.on_gpu:
            self._take_over(cast("Gpu", commission.device), PRECISIONS[math].tensor_cores)
        self._place = torch.device("cuda" if self.on_gpu else "cpu")
        self._inputs = {
            port.tensor.name: self._wrap(buffer, port.tensor.layout(batch, math))
            for port, buffer in zip(graph.inputs, commission.inputs, strict=True)
        }
        self._output = self._wrap(commission.output, graph.output.tensor.layout(batch, math))
        self._dtype = getattr(torch, PRECISIONS[math].activations)
        self._earlier_bytes = 0

    @abstractmethod
    def eager(self, graphed: bool = False) -> Runner: ...

    @abstractmethod
    def compiled(self, mode: str) -> Runner: ...

    def eager_variants(self) -> Variants:
        variants: Variants = {"eager": self.eager}
        if self.on_gpu:
            variants["eager_graph"] = partial(self.eager, graphed=True)
        return variants

    def compiled_variants(self) -> Variants:
        return {"inductor" + "_graph" * self.on_gpu: partial(self.compiled, "default")}

    @staticmethod
    def _take_over(gpu: "Gpu", allow_tf32: bool) -> None:
        if not torch.cuda.is_available():
            raise LibraryMissingError(
                f"PyTorch {torch.__version__} cannot use this GPU. Install a build of it for "
                f"CUDA {gpu.card.cuda_version}."
            )
        torch.cuda.set_device(gpu.card.ordinal)
        torch.cuda.set_stream(torch.cuda.ExternalStream(int(gpu.stream)))
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allow_tf32

    def _wrap(self, buffer: Buffer, layout: Layout) -> Tensor:
        memory = _DeviceArray(buffer, layout) if self.on_gpu else view(buffer, layout)
        return torch.as_tensor(memory, device=self._place)

    def _store(self, outputs: Sequence[Any]) -> None:
        """Not timed."""
        self._output.copy_(torch.as_tensor(outputs[0]))

    def _runner(self, forward: Forward, graphed: bool) -> Runner:
        latest: list[Tensor] = []

        def call() -> bool:
            latest.clear()
            outputs, compiled = forward()
            latest.extend(outputs)
            return compiled

        def collect(run: Launch) -> None:
            given = {x.untyped_storage().data_ptr() for x in self._inputs.values()}
            for y in filter(torch.is_floating_point, latest):
                if y.untyped_storage().data_ptr() not in given:  # A module may return its input.
                    y.fill_(nan)
            run()
            self._store(latest)

        for _ in range(WARM_UP_CALLS):
            compiled = call()
        memory_bytes = self._peak_bytes(call) if self.on_gpu else None
        launch: Any = call
        if graphed:
            recording = torch.cuda.CUDAGraph()
            with torch.cuda.graph(recording, stream=torch.cuda.current_stream()):
                call()
            launch = partial(_replay, recording, forward)
        self._earlier_bytes += sum(y.nbytes for y in latest)
        seen = "torch-compile" if compiled else "torch", latest[0].device.type
        calls = partial(self._calls, latest, graphed)
        return Runner(launch, collect, graphed, *seen, memory_bytes, calls=calls)

    def _calls(self, latest: Sequence[Tensor], graphed: bool, launch: Launch) -> Calls:
        """A graph has fixed addresses, so its inputs and result are copied. Eager's are not."""
        given = [(x, x.clone(), x.cpu().numpy()) for x in self._inputs.values()]
        wait = torch.cuda.current_stream().synchronize

        def on_device() -> list[Tensor]:
            for fixed, tensor, _ in given if graphed else ():
                fixed.copy_(tensor)
            launch()
            found = [y.clone() if graphed else y for y in latest]
            wait()
            return found

        def from_numpy() -> list[Any]:
            for fixed, _, array in given:
                fixed.copy_(torch.from_numpy(array))
            launch()
            return [y.cpu().numpy() for y in latest]

        return Calls(Call(on_device, self._store), Call(from_numpy, self._store))

    def _peak_bytes(self, call: Callable[[], object]) -> int:
        """What the allocator has handed out at most, less the other variants' results."""
        torch.cuda.reset_peak_memory_stats()
        call()
        return int(torch.cuda.max_memory_allocated()) - self._earlier_bytes
