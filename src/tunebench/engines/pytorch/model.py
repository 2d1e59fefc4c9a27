"""Runs a graph in PyTorch, on the stream and the input buffers that our own plans use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import nan
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from tunebench.devices.base import Buffer, Launch
from tunebench.devices.cpu import view
from tunebench.engines.base import Call, Calls, Commission, Runner
from tunebench.engines.pytorch.layers import LAYERS, Conv, Layer, attention_bias
from tunebench.errors import ExecutionError, LibraryMissingError
from tunebench.ir import ops
from tunebench.ir.graph import Boundary
from tunebench.ir.precision import PRECISIONS, numpy_type
from tunebench.ir.problem import Layout

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

Values = dict[str, Tensor]
WARM_UP_CALLS = 3


class Stage(nn.Module):
    """Consecutive boundaries, from the tensors that are alive before them to those alive after."""

    def __init__(self, layers: dict[Boundary, Layer], last_reader: dict[str, str]) -> None:
        super().__init__()
        self.layers, boundaries = nn.ModuleList(layers.values()), list(layers)
        self.wiring = [(each.name, [x.name for x in each.inputs]) for each in boundaries]
        self.masks = sorted(
            {x.name for each in boundaries for x in each.inputs if x.content == "padding_mask"}
        )
        self.last_reader, self.dtype = last_reader, self.layers[0].dtype

    def forward(self, given: Values) -> tuple[Values, bool]:
        """Also says whether this ran compiled."""
        values = dict(given)
        biases = {name: attention_bias(values[name], self.dtype) for name in self.masks}
        for layer, (name, inputs) in zip(self.layers, self.wiring, strict=True):
            y = layer(*[biases[x] if x in biases else values[x] for x in inputs])
            values[name] = y if name in self.last_reader else y.float()
            for x in inputs:
                if self.last_reader[x] == name:
                    values.pop(x, None)
        return values, torch.compiler.is_compiling()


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


class TorchModel:
    kinds = LAYERS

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
        self._layers = {
            each: self.kinds[type(each.op)](each, self._dtype).to(self._place).eval()
            for each in graph.boundaries
        }
        self._last_reader = {x.name: each.name for each in graph.boundaries for x in each.inputs}
        self._convs = [layer for layer in self._layers.values() if isinstance(layer, Conv)]
        self._result_name = graph.output.tensor.name
        self._earlier_bytes = 0

    @property
    def can_fuse(self) -> bool:
        return self.on_gpu and any(conv.op.activation == "relu" for conv in self._convs)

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

    @contextmanager
    def _fusing(self, fused: bool) -> Iterator[None]:
        """Only a captured graph is fused, and afterwards that is past changing."""
        try:
            for conv in self._convs:
                conv.fused = fused
            yield
        finally:
            for conv in self._convs:
                conv.fused = False

    def eager(self, graphed: bool = False, fused: bool = False) -> Runner:
        with self._fusing(fused):
            return self._runner([Stage(self._layers, self._last_reader)], graphed)

    def compiled_variants(self) -> dict[str, Callable[[], Runner]]:
        variants: dict[str, Callable[[], Runner]] = {
            "inductor" + "_graph" * self.on_gpu: partial(self.compiled, "default")
        }
        if self.can_fuse:
            variants["inductor_fused_graph"] = partial(self.compiled, "default", fused=True)
        return variants

    def compiled(self, mode: str, fused: bool = False) -> Runner:
        """The compiler can trace neither an LSTM nor a fused convolution, so it goes round them."""
        torch._inductor.config.freezing = True  # Read while tracing, so no option of one call.
        untraceable, stages = (ops.Lstm, ops.Conv) if fused else ops.Lstm, []
        for eager, run in groupby(self._layers, lambda each: isinstance(each.op, untraceable)):
            stage = Stage({each: self._layers[each] for each in run}, self._last_reader)
            stages.append(
                stage if eager else torch.compile(stage, mode=mode, fullgraph=True, dynamic=False)
            )
        with self._fusing(fused):
            return require_compiled(self._runner(stages, graphed=self.on_gpu))

    def _runner(self, stages: Sequence[Callable[..., Any]], graphed: bool) -> Runner:
        latest: Values = {}

        def call() -> bool:
            latest.clear()
            values, compiled = self._inputs, False
            for stage in stages:
                values, was_compiled = stage(values)
                compiled |= was_compiled
            latest.update(values)
            return compiled

        def collect(run: Launch) -> None:
            latest[self._result_name].fill_(nan)
            run()
            self._output.copy_(latest[self._result_name])

        for _ in range(WARM_UP_CALLS):
            compiled = call()
        memory_bytes = self._peak_bytes(call) if self.on_gpu else None
        launch: Any = call
        if graphed:
            recording = torch.cuda.CUDAGraph()
            with torch.cuda.graph(recording, stream=torch.cuda.current_stream()):
                call()
            launch = recording.replay
        result = latest[self._result_name]
        self._earlier_bytes += result.nbytes
        backend = "torch-compile" if compiled else "torch"
        calls = partial(self._calls, lambda: latest[self._result_name], graphed)
        seen = backend, result.device.type
        return Runner(launch, collect, graphed, *seen, memory_bytes, calls=calls)

    def _calls(self, result: Callable[[], Tensor], graphed: bool, launch: Launch) -> Calls:
        """A graph has fixed addresses, so its inputs and result are copied. Eager's are not."""
        given = [(x, x.clone(), x.cpu().numpy()) for x in self._inputs.values()]
        wait = torch.cuda.current_stream().synchronize

        def on_device() -> Tensor:
            for fixed, tensor, _ in given if graphed else ():
                fixed.copy_(tensor)
            launch()
            found = result().clone() if graphed else result()
            wait()
            return found

        def from_numpy() -> Any:
            for fixed, _, array in given:
                fixed.copy_(torch.from_numpy(array))
            launch()
            return result().cpu().numpy()

        def store(found: Any) -> None:
            self._output.copy_(torch.as_tensor(found))

        return Calls(Call(on_device, store), Call(from_numpy, store))

    def _peak_bytes(self, call: Callable[[], object]) -> int:
        """What the allocator has handed out at most, less the other variants' results."""
        torch.cuda.reset_peak_memory_stats()
        call()
        return int(torch.cuda.max_memory_allocated()) - self._earlier_bytes
