"""A decoder's attention in PyTorch, with a static cache."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from tunebench.engines.pytorch.layers import Layer
from tunebench.ir.ops import rotations
from tunebench.ir.precision import Array


class Place(NamedTuple):
    """What follows from the tokens' positions alone, so that all layers can share it."""

    turns: Tensor
    """[2, ..., T, 1, D]: the factors of each element, and of its partner."""
    slots: tuple[Tensor, Tensor] | None = None
    """A step's items, and their positions."""
    bias: Tensor | None = None
    """Hides the part of the cache that a step has not reached."""


class CausalAttention(Layer):
    kernel: Any = None
    """The `SDPBackend` to insist on."""
    written_out = False
    """Whether a step is plain arithmetic, for the compiler to fuse, instead of fused attention."""

    def take(self, weights: dict[str, Array]) -> None:
        cosine, sine = rotations(weights["frequencies"], np.arange(self.op.length)).transpose(
            2, 0, 1
        )
        turns = np.stack([np.stack(pair, -1) for pair in ((cosine, cosine), (-sine, sine))])
        super().take({"turns": turns.reshape(2, self.op.length, 1, -1)})

    def place(self, position: Tensor | None = None) -> Place:
        if position is None:
            return Place(self.turns)
        items, tokens = (
            torch.arange(n, device=position.device) for n in (len(position), self.op.length)
        )
        bias = torch.where(tokens <= position, 0, -torch.inf).to(self.dtype)[:, None, None]
        return Place(self.turns[:, position], (items, position[:, 0]), bias)

    def forward(self, x: Tensor, cache: Tensor, position: Tensor | None = None) -> Tensor:
        return self.attend(x, cache, self.place(position))

    def attend(self, x: Tensor, cache: Tensor, place: Place) -> Tensor:
        op = self.op
        heads = x.unflatten(2, (op.heads + 2 * op.key_heads, -1))
        turning, values = heads[:, :, : -op.key_heads], heads[:, :, -op.key_heads :]
        partners = turning.unflatten(3, (-1, 2)).flip(4).flatten(3)
        turned = torch.addcmul(turning * place.turns[0], partners, place.turns[1])
        queries, keys = turned[:, :, : op.heads], turned[:, :, op.heads :]
        fresh = torch.stack([keys, values], 2)
        with sdpa_kernel(self.kernel) if self.kernel is not None else nullcontext():
            if place.slots is None:
                cache[:, :, :, : op.length] = fresh.permute(0, 2, 3, 1, 4)
                return self._prompt(*(each.transpose(1, 2) for each in (queries, keys, values)))
            cache[place.slots[0], :, :, place.slots[1]] = fresh[:, 0]
            keys, values = cache[:, :, :, : op.length].unbind(1)
            return self._step(queries, keys, values, place.bias)

    def _prompt(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if queries.is_cuda and self.dtype == torch.float32:  # Its fused kernel cannot share keys.
            sharing = self.op.heads // self.op.key_heads
            keys, values = keys.repeat_interleave(sharing, 1), values.repeat_interleave(sharing, 1)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=keys.shape[1] < queries.shape[1]
        )
        return mixed.transpose(1, 2).flatten(2)

    def _step(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """The heads of a group pass as one head's queries, so their keys are read only once."""
        queries = queries[:, 0].unflatten(1, (self.op.key_heads, -1))
        if self.written_out:
            products = queries[:, :, :, None].float() * keys[:, :, None]
            shares = (products.sum(4) * queries.shape[3] ** -0.5 + bias).softmax(3)
            mixed = (shares[..., None] * values[:, :, None]).sum(3).to(self.dtype)
        else:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, bias)
        return mixed.flatten(1)[:, None]
