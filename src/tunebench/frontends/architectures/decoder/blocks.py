"""The blocks that every family of decoders is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import sqrt

import numpy as np

from tunebench.errors import TensorMissingError
from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.decoder.config import DecoderConfig
from tunebench.frontends.architectures.decoder.rotary import Rotary
from tunebench.frontends.architectures.layers import Layers, linear, named, side_by_side
from tunebench.ir import ops
from tunebench.ir.graph import Tensor
from tunebench.ir.precision import Array
from tunebench.ir.reductions import rms
from tunebench.ir.values import PlainGraph, Value, apply, operation, reshaped, sliced
from tunebench.ir.weights import AnyArray, LazyArray, stacked

EMBEDDING, NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"


def _in_rotary_pairs(rows: LazyArray, rotary: Rotary) -> LazyArray:
    """transformers turns an element with its twin in the second half, and we turn neighbours."""
    order = np.arange(rows.shape[0]).reshape(-1, rotary.head_size)
    order[:, : rotary.turning] = order[:, np.arange(rotary.turning).reshape(2, -1).T.ravel()]
    return rows[order.ravel()]


class Decoder:
    """Builds one graph of a model: a pass over `length` tokens, or one of that many steps."""

    def __init__(self, config: DecoderConfig, length: int) -> None:
        config.check()
        self.config, self.family, self.length = config, config.family, length
        self.layers = Layers(config.checkpoint)
        self.width, self.vocabulary = config.size("hidden_size"), config.size("vocab_size")
        self.heads = config.size("num_attention_heads")
        self.groups = config.size("num_key_value_heads", self._stored_key_heads())
        self.eps = config.checkpoint.setting("rms_norm_eps", float, 1e-6)
        if self.heads % self.groups:
            raise config.checkpoint.inconsistent(
                f"has {self.heads} heads on {self.groups} key-value heads"
            )

    def _stored_key_heads(self) -> int:
        """For a config that does not count them, since each family has another default."""
        checkpoint, keys = self.config.checkpoint, "model.layers.0.self_attn.k_proj.weight"
        rows = checkpoint.shape(keys, 2)[0] if keys in checkpoint else 0
        return rows // self.config.head_size or self.heads

    def _weights(self, module: str, channels: int, x: Value, biased: bool) -> list[LazyArray]:
        weight = self.layers.take(f"{module}.weight", channels, x.shape[-1])
        return [weight, self.layers.take(f"{module}.bias", channels)] if biased else [weight]

    def _linear(self, module: str, channels: int, x: Value, biased: bool = False) -> Value:
        return linear(module, x, *self._weights(module, channels, x, biased))

    def _siblings(
        self, block: str, fused: str, parts: dict[str, int], x: Value, biased: bool
    ) -> Iterator[list[LazyArray]]:
        """The weights of linears that share their input, which a family may store as one."""
        if not self.family.fused_weights:
            return (self._weights(f"{block}.{name}", n, x, biased) for name, n in parts.items())
        whole = self._weights(f"{block}.{fused}", sum(parts.values()), x, biased)
        spans = zip(accumulate(parts.values()), parts.values(), strict=True)
        return ([each[end - n : end] for each in whole] for end, n in spans)

    def _gain(self, module: str, size: int) -> LazyArray:
        stored = self.layers.take(f"{module}.weight", size)
        return stored + 1 if self.family.norms_add_one else stored

    def _norm(self, module: str, x: Value, gain: AnyArray | None = None) -> Value:
        gain = self._gain(module, self.width) if gain is None else gain
        return named(module, x / rms(x, [-1], self.eps) * gain)

    def _attention(self, name: str, kind: str, x: Value, more: Sequence[Value]) -> Value:
        """`more` is a step's position, or the mask of a model that is not causal."""
        config, rotary, size = self.config, self.config.rotary(kind), self.config.head_size
        biased = config.is_on("attention_bias")
        parts = {
            f"{p}_proj": n * size
            for p, n in zip("qkv", (self.heads, self.groups, self.groups), strict=True)
        }
        *turning, plain = self._siblings(
            name, "qkv_proj", parts, x, biased or self.family.qkv_biased
        )
        paired = [[_in_rotary_pairs(each, rotary) for each in weights] for weights in turning]
        q, k, v = (
            linear(f"{name}.{p}", x, *w) for p, w in zip(parts, (*paired, plain), strict=True)
        )
        norms = [f"{name}.{part}_norm" for part in "qk" if self.family.normed_heads]
        gains = [_in_rotary_pairs(self._gain(each, size), rotary) for each in norms]
        scalar = config.positive("query_pre_attn_scalar")
        op = ops.Attention(
            self.heads,
            groups=self.groups,
            window=config.window(kind),
            scale=scalar**-0.5 if scalar else None,
            cap=config.positive("attn_logit_softcapping"),
            short_context=rotary.short_context,
        )
        weights: dict[str, AnyArray] = {}
        if config.causal:
            op = replace(op, length=self.length, eps=self.eps if gains else None)
            cache = Tensor(f"{name}.cache", (2, self.groups, self.length, size), content="cache")
            more, weights = [self.layers.state(cache), *more], {**rotary.weights()}
            weights |= {"gains": stacked(gains).reshape(2, size)} if gains else {}
        else:
            q, k = (reshaped(each, (1, -1, size)) for each in (q, k))
            if gains:
                q, k = map(self._norm, norms, (q, k), gains)
            turns = op.rotations(rotary.weights(), self.length, np.arange(self.length))
            q, k = _rotated(q, turns), _rotated(k, turns)
        mixed = operation(name, op, side_by_side(f"{name}.qkv_proj", q, k, v), *more, **weights)
        return self._linear(f"{name}.o_proj", self.width, mixed, biased)

    def _mlp(self, name: str, x: Value) -> Value:
        biased = self.config.is_on("mlp_bias")
        parts = dict.fromkeys(("gate_proj", "up_proj"), self.config.size("intermediate_size"))
        weights = self._siblings(name, "gate_up_proj", parts, x, biased)
        gate, up = (linear(f"{name}.{p}", x, *w) for p, w in zip(parts, weights, strict=True))
        opened = (
            gate * apply("sigmoid", gate)
            if self.family.gate == "silu"
            else apply(self.family.gate, gate)
        )
        wide = named(f"{name}.gate_up_proj", opened * up)
        return self._linear(f"{name}.down_proj", self.width, wide, biased)

    def _layer(self, name: str, kind: str, x: Value, more: Sequence[Value]) -> Value:
        def norm(module: str, x: Value) -> Value:
            return self._norm(f"{name}.{module}_layernorm", x)

        mixed = self._attention(f"{name}.self_attn", kind, norm("input", x), more)
        if not self.family.norms_after:
            x = mixed + x
            return self._mlp(f"{name}.mlp", norm("post_attention", x)) + x
        x = norm("post_attention", mixed) + x
        return norm("post_feedforward", self._mlp(f"{name}.mlp", norm("pre_feedforward", x))) + x

    def _embedding(self, ids: Value, *position: Value) -> Value:
        words = self.layers.take(f"{EMBEDDING}.weight", self.vocabulary, self.width)
        if self.family.scaled_embedding:
            words = words * sqrt(self.width)
        op = ops.TokenEmbedding(self.vocabulary, self.width, positioned=False, step=bool(position))
        return operation(EMBEDDING, op, ids, *position, words=words)

    def _head(self, x: Value) -> Value:
        try:
            logits = self._linear(HEAD, self.vocabulary, x)
        except TensorMissingError as error:  # An embedding model may still name the class with it.
            raise TensorMissingError(f"{error} Without a head, {heads.FEATURES_ADVICE}.") from None
        cap = self.config.positive("final_logit_softcapping")
        return operation(f"{HEAD}.cap", ops.SoftCap(cap), logits) if cap else logits

    def build(self, step: bool = False, last_only: bool = False) -> PlainGraph:
        layers, length = self.layers, self.length
        ids = layers.input(Tensor("input_ids", (length,), "int64", "tokens", self.vocabulary))
        position = Tensor("position", (1,), "int64", "position", length)
        more = [layers.state(position)] if step else []
        x = self._embedding(ids, *more)
        if not self.config.causal:
            more = [layers.input(Tensor("attention_mask", (length,), "int64", "padding_mask"))]
        for index, kind in enumerate(self.config.layer_kinds):
            x = self._layer(f"model.layers.{index}", kind, x, more)
        x = self._norm(NORM, operation("last_token", ops.LastToken(), x) if last_only else x)
        bare = self.config.head == heads.NO_HEAD
        return layers.finish(x if bare else self._head(x), gives_features=bare)


def _rotated(x: Value, turns: Array) -> Value:
    """Heads [1, T heads, D] as [1, T, heads D], each pair turned by `turns` [T, D / 2, 2]."""
    length, half, _ = turns.shape
    pairs = reshaped(x, (1, length, -1, half, 2))
    cosine, sine = turns[:, None, :, :1], turns[:, None, :, 1:]
    partners = sliced(pairs, {-1: slice(None, None, -1)})
    return reshaped(pairs * cosine + partners * (sine * (-1, 1)), (1, length, -1))
