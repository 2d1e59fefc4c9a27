"""Runs a model's own PyTorch module: the user's, or that of transformers or timm."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunebench.engines.arrays import write_results
from tunebench.engines.base import Commission, Runner
from tunebench.engines.pytorch.runner import TorchModel, Variants, require_compiled
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.pytorch.calls import HALVES, ModuleCall
from tunebench.frontends.pytorch.upstream import upstream_module


def own_module(source: Path | Checkpoint) -> nn.Module:
    """On the CPU. The user's is a `ModuleCall`, with its example."""
    if isinstance(source, Path):
        from tunebench.frontends.pytorch.pickles import read_call

        return read_call(source)
    return upstream_module(source)


class InPrecision(nn.Module):
    """A copy of a module in one type and layout, with the conversions that its caller must make."""

    def __init__(
        self, call: ModuleCall, place: torch.device, dtype: torch.dtype, layout: torch.memory_format
    ) -> None:
        super().__init__()
        self.call = call.converted(lambda x: x.to(place, dtype if x.is_floating_point() else None))
        self.types, self.layout = [x.dtype for x in self.call.inputs.values()], layout
        self.eval().to(place)  # This also gathers an LSTM's weights for cuDNN.
        for weight in (each for each in self.parameters() if each.ndim == 4):
            weight.data = weight.data.contiguous(memory_format=layout)
        for encoder in (each for each in self.modules() if isinstance(each, nn.TransformerEncoder)):
            encoder.use_nested_tensor = False  # It would zero padded positions, and defeat a graph.

    def forward(self, *inputs: Tensor) -> tuple[list[Tensor], bool]:
        compiled = torch.compiler.is_compiling()
        given = [
            x.to(dtype, memory_format=self.layout) if x.ndim == 4 else x.to(dtype)
            for x, dtype in zip(inputs, self.types, strict=True)
        ]
        return [y.float() if y.dtype in HALVES else y for y in self.call(*given)], compiled


class ModuleModel(TorchModel):
    def __init__(self, commission: Commission, threads: int, module: nn.Module) -> None:
        super().__init__(commission, threads)
        graph = commission.graph
        # A graph without a batch takes its items one call at a time.
        self._commission, calls = commission, 1 if graph.batched else commission.batch
        stacked = [
            self._inputs[port.tensor.name].reshape(calls, -1, *port.shape) for port in graph.inputs
        ]
        if isinstance(module, ModuleCall):
            self._call = module
        else:
            named = {name: x[0] for name, x in zip(self._inputs, stacked, strict=True)}
            self._call = ModuleCall(module, (), named)
        examples = self._call.inputs.values()
        stacked = [x if like.ndim else x[:, 0] for x, like in zip(stacked, examples, strict=True)]
        self._given = list(zip(*stacked, strict=True))
        self._convolves = any(isinstance(each, nn.Conv2d) for each in self._call.modules())

    def compiled_variants(self) -> Variants:
        variants = super().compiled_variants()
        if self.on_gpu and self._convolves:  # Channels-last slows down a convolution over patches.
            variants["inductor_contiguous_graph"] = partial(self.compiled, "default", False)
        return variants

    def _module(self, channels_last: bool) -> nn.Module:
        channels_last &= self.on_gpu and self._convolves
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return InPrecision(self._call, self._place, self._dtype, layout)

    def eager(self, graphed: bool = False) -> Runner:
        return self._runner(partial(self._through, self._module(channels_last=True)), graphed)

    def compiled(self, mode: str, channels_last: bool = True) -> Runner:
        # These are read while tracing, so they are no options of one call.
        torch._inductor.config.freezing = True
        torch._inductor.config.layout_optimization = channels_last
        module = torch.compile(self._module(channels_last), mode=mode, dynamic=False)
        return require_compiled(self._runner(partial(self._through, module), self.on_gpu))

    def _through(self, module: Callable[..., Any]) -> tuple[list[Tensor], bool]:
        passes = [module(*inputs) for inputs in self._given]
        return [y for outputs, _ in passes for y in outputs], passes[0][1]

    def _store(self, outputs: Sequence[Any]) -> None:
        arrays = [y.cpu().numpy() if torch.is_tensor(y) else y for y in outputs]
        each = len(arrays) // len(self._given)
        write_results(self._commission, [arrays[n : n + each] for n in range(0, len(arrays), each)])
