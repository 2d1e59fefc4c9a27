"""Runs a decoder in PyTorch. A generation replays one CUDA graph for each token, as ours does."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunebench.devices.base import Launch
from tunebench.engines.base import Commission, Runner
from tunebench.engines.pytorch.layered import LayeredModel
from tunebench.engines.pytorch.layers import LAYERS, Layer, RmsNorm
from tunebench.engines.pytorch.runner import Variants, require_compiled
from tunebench.ir import ops
from tunebench.ir.precision import Array
from tunebench.ir.random_inputs import cache_before_a_run

KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


class Place(NamedTuple):
    """What follows from the tokens' positions alone, so that all layers can share it."""

    turns: Tensor
    """[2, ..., T, 1, D]: the factors of each element, and of its partner."""
    slots: tuple[Tensor, Tensor] | None = None
    """A step's items, and their positions."""
    bias: Tensor | None = None
    """Hides keys, where that takes more than a causal mask."""


class CausalAttention(Layer):
    """With a static cache."""

    kernel: Any = None
    """The `SDPBackend` to insist on."""
    written_out = False
    """Whether a step is plain arithmetic, for the compiler to fuse, instead of fused attention."""

    def take(self, weights: dict[str, Array]) -> None:
        angles = self.op.rotations(weights, self.op.length, np.arange(self.op.length))
        cosine, sine = angles.transpose(2, 0, 1)
        turns = np.stack([np.stack(pair, -1) for pair in ((cosine, cosine), (-sine, sine))])
        super().take({"turns": turns.reshape(2, self.op.length, 1, -1)})
        if self.op.eps is not None:
            super().take({"gains": weights["gains"].repeat((self.op.heads, self.op.key_heads), 0)})

    def _bias(self, queries: Tensor) -> Tensor:
        back = queries - torch.arange(self.op.length, device=queries.device)
        seen = (back >= 0) & (back < self.op.window) if self.op.window else back >= 0
        return torch.where(seen, 0, -torch.inf).to(self.dtype)

    def place(self, position: Tensor | None = None) -> Place:
        op, device = self.op, self.turns.device
        if position is not None:
            slots = torch.arange(len(position), device=device), position[:, 0]
            return Place(self.turns[:, position], slots, self._bias(position)[:, None, None])
        if op.cap or (op.window or op.length) < op.length:
            return Place(
                self.turns, None, self._bias(torch.arange(op.length, device=device)[:, None])
            )
        return Place(self.turns)

    def forward(self, x: Tensor, cache: Tensor, position: Tensor | None = None) -> Tensor:
        return self.attend(x, cache, self.place(position))

    def attend(self, x: Tensor, cache: Tensor, place: Place) -> Tensor:
        op = self.op
        heads = x.unflatten(2, (op.heads + 2 * op.key_heads, -1))
        turning, values = heads[:, :, : -op.key_heads], heads[:, :, -op.key_heads :]
        if op.eps is not None:
            turning = functional.rms_norm(turning, turning.shape[-1:], eps=op.eps) * self.gains
        partners = turning.unflatten(3, (-1, 2)).flip(4).flatten(3)
        turned = torch.addcmul(turning * place.turns[0], partners, place.turns[1])
        queries, keys = turned[:, :, : op.heads], turned[:, :, op.heads :]
        fresh = torch.stack([keys, values], 2)
        with sdpa_kernel(self.kernel) if self.kernel is not None else nullcontext():
            if place.slots is None:
                cache[:, :, :, : op.length] = fresh.permute(0, 2, 3, 1, 4)
                queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
                return self._prompt(queries, keys, values, place.bias)
            cache[place.slots[0], :, :, place.slots[1]] = fresh[:, 0]
            keys, values = cache[:, :, :, : op.length].unbind(1)
            return self._step(queries, keys, values, place.bias)

    def _shares(self, products: Tensor, size: int, bias: Tensor) -> Tensor:
        scores, cap = products * self.op.score_scale(size), self.op.cap
        return ((cap * torch.tanh(scores / cap) if cap else scores) + bias).softmax(3)

    def _prompt(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        # Its fused kernels for fp32 and for masks cannot share keys.
        if bias is not None or (queries.is_cuda and self.dtype == torch.float32):
            sharing = self.op.heads // self.op.key_heads
            keys, values = keys.repeat_interleave(sharing, 1), values.repeat_interleave(sharing, 1)
        if self.op.cap:  # None of them caps the scores.
            mixed = self._shares(queries @ keys.mT, queries.shape[3], bias) @ values
        else:
            how = {"is_causal": bias is None, "enable_gqa": keys.shape[1] < queries.shape[1]}
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, bias, scale=self.op.scale, **how
            )
        return mixed.transpose(1, 2).flatten(2)

    def _step(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """The heads of a group pass as one head's queries, so their keys are read only once."""
        queries = queries[:, 0].unflatten(1, (self.op.key_heads, -1))
        if self.written_out or self.op.cap:
            products = queries[:, :, :, None].float() * keys[:, :, None]
            shares = self._shares(products.sum(4), queries.shape[3], bias)
            mixed = (shares[..., None] * values[:, :, None]).sum(3).to(self.dtype)
        else:
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, bias, scale=self.op.scale
            )
        return mixed.flatten(1)[:, None]


# The model is cut into these three, and one compiled block serves every layer. Compiling it whole
# takes minutes. The cut lies before the residual's addition, which so fuses with the next norm as
# it would in the whole.
def _entry(
    embedding: Layer, kinds: Sequence[CausalAttention], ids: Tensor, *position: Tensor
) -> tuple[Tensor, list[Place]]:
    return embedding(ids, *position), [each.place(*position) for each in kinds]


def _block(
    layers: Sequence[Layer], x: Tensor, addend: Tensor, cache: Tensor, place: Place
) -> tuple[Tensor, Tensor]:
    qkv, attention, out, *rest = layers
    x = x + addend
    mixed = attention.attend(qkv(x), cache, place)
    x = addend = rest.pop(0)(out(mixed), x) if isinstance(rest[0], RmsNorm) else out(mixed, x)
    for layer in rest:
        addend = layer(addend)
    return x, addend


def _exit(layers: Sequence[Layer], x: Tensor, addend: Tensor) -> tuple[Tensor, bool]:
    x = x + addend
    for layer in layers:
        x = layer(x)
    return x.float(), torch.compiler.is_compiling()


class TorchDecoder(LayeredModel):
    kinds = LAYERS | {ops.Attention: CausalAttention}

    def __init__(self, commission: Commission, threads: int) -> None:
        super().__init__(commission, threads)
        graph, batch = commission.graph, commission.batch
        zeros = partial(torch.zeros, device=self._place, dtype=self._dtype)
        self._caches = [zeros(batch, *x.shape) for x in graph.state if x.content == "cache"]
        self._nothing = zeros(batch, *graph.boundaries[0].output.shape)
        self._position = [zeros(batch, 1, dtype=torch.int64)] * (graph.at_once is not None)
        self._places = (graph.depth + torch.arange(graph.steps, device=self._place)).unbind()
        self._earlier = torch.from_numpy(cache_before_a_run(graph.state[0], 0))

        self._embedding, *rest = self._layers.values()
        size = 7 if isinstance(rest[3], RmsNorm) else 5  # A norm may follow each half.
        starts = range(0, size * len(self._caches), size)
        self._blocks = [rest[start : start + size] for start in starts]
        self._head = rest[starts.stop :]
        self._kinds = {attention.op: attention for _, attention, *_ in self._blocks}

    def compiled_variants(self) -> Variants:
        if self.on_gpu and self._position:
            # With this option, Inductor turns a product with one row into a tuned reduction.
            tuned = partial(self._compiled, options={"coordinate_descent_tuning": True})
            return {
                "inductor_graph": self._compiled,
                "inductor_reductions_graph": partial(tuned, written_out=True),
            }
        if self.on_gpu and self._dtype != torch.float32:
            return {f"inductor_{n}_graph": partial(self._compiled, k) for n, k in KERNELS.items()}
        return super().compiled_variants()

    def eager(self, graphed: bool = False, fused: bool = False) -> Runner:
        return self._whole_runs((_entry, _block, _exit), graphed)

    def compiled(self, mode: str, fused: bool = False) -> Runner:
        return self._compiled(written_out=mode != "default", mode=mode)

    def _compiled(self, kernel: Any = None, written_out: bool = False, **how: Any) -> Runner:
        compile_ = partial(torch.compile, fullgraph=True, dynamic=False, **how)
        parts = [compile_(part) for part in (_entry, _block, _exit)]
        return require_compiled(self._whole_runs(parts, self.on_gpu, kernel, written_out))

    def _whole_runs(
        self, parts: Sequence[Any], graphed: bool, kernel: Any = None, written_out: bool = False
    ) -> Runner:
        entry, block, exit_ = parts

        def one_pass() -> tuple[list[Tensor], bool]:
            (ids,), addend = self._inputs.values(), self._nothing
            x, places = entry(self._embedding, [*self._kinds.values()], ids, *self._position)
            by_kind = dict(zip(self._kinds, places, strict=True))
            for layers, cache in zip(self._blocks, self._caches, strict=True):
                layers[1].kernel, layers[1].written_out = kernel, written_out
                x, addend = block(layers, x, addend, cache, by_kind[layers[1].op])
            logits, compiled = exit_(self._head, x, addend)
            return [logits], compiled

        once = self._runner(one_pass, graphed)

        def every_step(step: Callable[[], object]) -> None:
            for place in self._places:
                if self._position:
                    self._position[0].copy_(place)
                step()

        def collect(run: Launch) -> None:
            for cache in self._caches:  # An earlier run's keys must not pass for this one's.
                cache.copy_(self._earlier)
            once.collect(run)

        assert once.calls
        launch = partial(every_step, once.launch) if self._position else once.launch
        if not self.on_gpu:
            return replace(once, launch=launch, collect=collect)
        stepwise = partial(every_step, once.calls(once.launch).from_numpy.run)
        return replace(once, launch=launch, collect=collect, stepwise=stepwise)
