"""Runs our own graph as PyTorch layers, for a model that no library has a module for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from tunebench.engines.base import Commission, Runner
from tunebench.engines.pytorch.layers import LAYERS, Conv, Layer
from tunebench.engines.pytorch.runner import TorchModel, Variants, require_compiled
from tunebench.ir import ops
from tunebench.ir.graph import Boundary

Values = dict[str, Tensor]


class Stage(nn.Module):
    """Consecutive boundaries, from the tensors that are alive before them to those alive after."""

    def __init__(self, layers: dict[Boundary, Layer], last_reader: dict[str, str]) -> None:
        super().__init__()
        self.layers, self.last_reader = nn.ModuleList(layers.values()), last_reader
        self.wiring = [(each.name, [x.name for x in each.inputs]) for each in layers]

    def forward(self, given: Values) -> tuple[Values, bool]:
        """Also says whether this ran compiled."""
        values = dict(given)
        for layer, (name, inputs) in zip(self.layers, self.wiring, strict=True):
            y = layer(*[values[x] for x in inputs])
            values[name] = y if name in self.last_reader else y.float()
            for x in inputs:
                if self.last_reader[x] == name:
                    values.pop(x, None)
        return values, torch.compiler.is_compiling()


class LayeredModel(TorchModel):
    kinds = LAYERS

    def __init__(self, commission: Commission, threads: int) -> None:
        super().__init__(commission, threads)
        graph = commission.graph
        self._layers = {
            each: self.kinds[type(each.op)](each, self._dtype).to(self._place).eval()
            for each in graph.boundaries
        }
        self._last_reader = {x.name: each.name for each in graph.boundaries for x in each.inputs}
        self._convs = [layer for layer in self._layers.values() if isinstance(layer, Conv)]
        self._can_fuse = self.on_gpu and any(conv.op.activation == "relu" for conv in self._convs)
        self._result_name = graph.output.tensor.name

    def eager_variants(self) -> Variants:
        variants = super().eager_variants()
        if self._can_fuse:
            variants["eager_fused_graph"] = partial(self.eager, graphed=True, fused=True)
        return variants

    def compiled_variants(self) -> Variants:
        variants = super().compiled_variants()
        if self._can_fuse:
            variants["inductor_fused_graph"] = partial(self.compiled, "default", fused=True)
        return variants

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
            stages = [Stage(self._layers, self._last_reader)]
            return self._runner(partial(self._through, stages), graphed)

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
            return require_compiled(self._runner(partial(self._through, stages), self.on_gpu))

    def _through(self, stages: Sequence[Callable[..., Any]]) -> tuple[list[Tensor], bool]:
        values, compiled = self._inputs, False
        for stage in stages:
            values, was_compiled = stage(values)
            compiled |= was_compiled
        return [values[self._result_name]], compiled
