"""Runs a decoder in PyTorch. A generation replays one CUDA graph for each token, as ours does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from tunebench.devices.base import Launch
from tunebench.engines.base import Commission, Runner
from tunebench.engines.pytorch.decoder_layers import CausalAttention, Place
from tunebench.engines.pytorch.layers import Layer
from tunebench.engines.pytorch.model import TorchModel, Values, require_compiled
from tunebench.ir.precision import PRECISIONS

BOUNDARIES_A_BLOCK = 5
KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


# The model is cut into these three, and one compiled block serves every layer. Compiling it whole
# takes minutes. The cut lies before the residual's addition, which so fuses with the next norm as
# it would in the whole.
def _entry(
    embedding: Layer, attention: CausalAttention, ids: Tensor, *position: Tensor
) -> tuple[Tensor, Place]:
    return embedding(ids, *position), attention.place(*position)


def _block(
    layers: Sequence[Layer], x: Tensor, addend: Tensor, cache: Tensor, place: Place
) -> tuple[Tensor, Tensor]:
    qkv, attention, out, gate_up, down = layers
    x = x + addend
    x = out(attention.attend(qkv(x), cache, place), x)
    return x, down(gate_up(x))


def _exit(layers: Sequence[Layer], x: Tensor, addend: Tensor) -> tuple[Tensor, bool]:
    x = x + addend
    for layer in layers:
        x = layer(x)
    return x.float(), torch.compiler.is_compiling()


class TorchDecoder(TorchModel):
    def __init__(self, commission: Commission, threads: int) -> None:
        super().__init__(commission, threads)
        graph, batch = commission.graph, commission.batch
        dtype = getattr(torch, PRECISIONS[commission.math].activations)
        zeros = partial(torch.zeros, device=self._place, dtype=dtype)
        self._caches = [zeros(batch, *x.shape) for x in graph.state if x.content == "cache"]
        self._nothing = zeros(batch, *graph.boundaries[0].output.shape)
        self._position = [zeros(batch, 1, dtype=torch.int64)] * (graph.at_once is not None)
        self._places = torch.arange(graph.steps, device=self._place).unbind()

        self._embedding, *rest = self._layers.values()
        starts = range(0, BOUNDARIES_A_BLOCK * len(self._caches), BOUNDARIES_A_BLOCK)
        self._blocks = [rest[start : start + BOUNDARIES_A_BLOCK] for start in starts]
        self._head = rest[starts.stop :]

    def compiled_variants(self) -> dict[str, Callable[[], Runner]]:
        if self.on_gpu and self._position:
            # With this option, Inductor turns a product with one row into a tuned reduction.
            tuned = partial(self._compiled, options={"coordinate_descent_tuning": True})
            return {
                "inductor_graph": self._compiled,
                "inductor_reductions_graph": partial(tuned, written_out=True),
            }
        if self.on_gpu and self._nothing.dtype != torch.float32:
            return {f"inductor_{n}_graph": partial(self._compiled, k) for n, k in KERNELS.items()}
        return super().compiled_variants()

    def eager(self, graphed: bool = False, fused: bool = False) -> Runner:
        return self._whole_runs(_entry, _block, _exit, graphed)

    def compiled(self, mode: str, fused: bool = False) -> Runner:
        return self._compiled(written_out=mode != "default", mode=mode)

    def _compiled(self, kernel: Any = None, written_out: bool = False, **how: Any) -> Runner:
        entry, block, exit_ = (
            torch.compile(part, fullgraph=True, dynamic=False, **how)
            for part in (_entry, _block, _exit)
        )
        return require_compiled(
            self._whole_runs(entry, block, exit_, self.on_gpu, kernel, written_out)
        )

    def _whole_runs(
        self,
        entry: Callable[..., Any],
        block: Callable[..., Any],
        exit_: Callable[..., Any],
        graphed: bool,
        kernel: Any = None,
        written_out: bool = False,
    ) -> Runner:
        def one_pass(given: Values) -> tuple[Values, bool]:
            (ids,), addend = given.values(), self._nothing
            x, place = entry(self._embedding, self._blocks[0][1], ids, *self._position)
            for layers, cache in zip(self._blocks, self._caches, strict=True):
                layers[1].kernel, layers[1].written_out = kernel, written_out
                x, addend = block(layers, x, addend, cache, place)
            logits, compiled = exit_(self._head, x, addend)
            return {self._result_name: logits}, compiled

        once = self._runner([one_pass], graphed)

        def every_step() -> None:
            for place in self._places:
                self._position[0].copy_(place)
                once.launch()

        def collect(run: Launch) -> None:
            for cache in self._caches:  # An earlier run's keys must not pass for this one's.
                cache.zero_()
            once.collect(run)

        return replace(once, launch=every_step if self._position else once.launch, collect=collect)
