"""Llama-architecture decoders: Llama, SmolLM, and Mistral and Qwen2 with no sliding window."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tunebench.errors import ConfigError
from tunebench.frontends.architectures import heads, rotary
from tunebench.frontends.checkpoints.accounting import Implemented
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph, GraphBuilder, Tensor
from tunebench.ir.ops import Weights
from tunebench.ir.precision import Array

MODEL_TYPES = ("llama", "mistral", "qwen2")
EMBEDDING, NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
USUAL_PROMPT_TOKENS, USUAL_LENGTH, USUAL_WINDOW = 512, 128, 4096
IMPLEMENTED: Implemented = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "clip_qkv": (0,),
    # transformers' cache heeds these in any decoder.
    "attention_chunk_size": (),
    "num_kv_shared_layers": (0,),
    "kv_sharing_modes": (),
}


def generates(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a decoder with its head, for want of the weights."""
    return (
        config.get("model_type") in MODEL_TYPES
        and _head(Checkpoint("", config, {})) == heads.CAUSAL_LM
    )


def _head(checkpoint: Checkpoint) -> str:
    return heads.head_of(checkpoint, "Llama|Mistral|Qwen2", usual=heads.CAUSAL_LM)


def _window(checkpoint: Checkpoint) -> object:
    config, family = checkpoint.config, checkpoint.config["model_type"]
    if family == "qwen2" and not config.get("use_sliding_window"):
        return None
    return config.get("sliding_window", None if family == "llama" else USUAL_WINDOW)


def _lacking(checkpoint: Checkpoint) -> Iterator[str]:
    yield from rotary.lacking(checkpoint)
    if window := _window(checkpoint):
        yield f"sliding_window: {window!r}"
    if kinds := sorted(set(checkpoint.listed("layer_types")) - {"full_attention"}):
        yield f"layer_types: {kinds}"
    yield from heads.other_head(_head(checkpoint), heads.CAUSAL_LM)


def _size(checkpoint: Checkpoint, key: str, default: int) -> int:
    return default if checkpoint.config.get(key) is None else checkpoint.setting(key, int)


def _longest(checkpoint: Checkpoint) -> int:
    return _size(checkpoint, "max_position_embeddings", 2048)


@dataclass
class _Decoder:
    checkpoint: Checkpoint
    length: int
    graph: GraphBuilder = field(default_factory=GraphBuilder)

    def __post_init__(self) -> None:
        checkpoint, setting = self.checkpoint, self.checkpoint.setting
        self.width, self.vocabulary = setting("hidden_size", int), setting("vocab_size", int)
        self.heads = setting("num_attention_heads", int)
        self.groups = _size(checkpoint, "num_key_value_heads", self.heads)
        self.head_size = _size(checkpoint, "head_dim", self.width // self.heads)
        self.eps = setting("rms_norm_eps", float, 1e-6)
        lacking = list(_lacking(checkpoint))
        if self.heads % self.groups:
            lacking.append(f"{self.heads} heads on {self.groups} key-value heads")
        if self.head_size % 2 or self.head_size < 2:
            lacking.append(f"a head of {self.head_size} elements")
        checkpoint.require(IMPLEMENTED, *lacking)

    def _matrix(self, name: str, rows: int, depth: int) -> Array:
        return self.checkpoint.take(f"{name}.weight", rows, depth)

    def _has_bias(self, key: str) -> bool:
        """Only Llama's code reads these keys."""
        llama = self.checkpoint.config["model_type"] == "llama"
        return llama and self.checkpoint.setting(key, bool, False)

    def _in_rotary_pairs(self, part: str, rows: Array) -> Array:
        """transformers turns elements i and i + D / 2 together, and we turn neighbours."""
        if not part.endswith(("q_proj", "k_proj")):
            return rows
        halves = rows.reshape(-1, 2, self.head_size // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    def _fuse(self, parts: dict[str, int], depth: int, norm: str | None, biased: bool) -> Weights:
        take, paired = self.checkpoint.take, self._in_rotary_pairs
        matrices = [paired(part, self._matrix(part, rows, depth)) for part, rows in parts.items()]
        weights = {"weight": np.concatenate(matrices) if norm else matrices[0]}
        if norm:
            weights["weight"] *= take(f"{norm}.weight", depth)
            for part in parts:
                self.checkpoint.release(f"{part}.weight")
        if biased:
            biases = [paired(part, take(f"{part}.bias", rows)) for part, rows in parts.items()]
            weights["bias"] = np.concatenate(biases)
        return weights

    def _project(
        self,
        name: str,
        parts: dict[str, int],
        *inputs: Tensor,
        norm: str | None = None,
        gated: bool = False,
        biased: bool = False,
    ) -> Tensor:
        """One product for all `parts`, which give their rows by name."""
        fused = self.checkpoint.derived
        if name not in fused:
            fused[name] = self._fuse(parts, inputs[0].shape[-1], norm, biased)
        channels, eps = sum(parts.values()) // (1 + gated), self.eps if norm else None
        op = ops.Linear(channels, eps=eps, gated=gated, biased=biased)
        return self.graph.add(name, op, *inputs, weights=fused[name])

    def _attention(self, layer: str, x: Tensor, *position: Tensor) -> Tensor:
        name, size = f"{layer}.self_attn", self.head_size
        biased = self._has_bias("attention_bias")
        counts = {"q": self.heads, "k": self.groups, "v": self.groups}
        qkv = self._project(
            f"{name}.qkv_proj",
            {f"{name}.{part}_proj": count * size for part, count in counts.items()},
            x,
            norm=f"{layer}.input_layernorm",
            biased=biased or self.checkpoint.config["model_type"] == "qwen2",
        )
        cache = Tensor(f"{name}.cache", (2, self.groups, self.length, size), content="cache")
        op = ops.Attention(self.heads, groups=self.groups, length=self.length)
        weights = {"frequencies": rotary.frequencies(self.checkpoint, size)}
        mixed = self.graph.add(name, op, qkv, cache, *position, weights=weights)
        out = f"{name}.o_proj"
        return self._project(out, {out: self.width}, mixed, x, biased=biased)

    def _mlp(self, layer: str, x: Tensor) -> Tensor:
        name, setting = f"{layer}.mlp", self.checkpoint.setting
        biased, inner = self._has_bias("mlp_bias"), setting("intermediate_size", int)
        wide = self._project(
            f"{name}.gate_up_proj",
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner},
            x,
            norm=f"{layer}.post_attention_layernorm",
            gated=True,
            biased=biased,
        )
        out = f"{name}.down_proj"
        return self._project(out, {out: self.width}, wide, x, biased=biased)

    def _final_norm(self, x: Tensor) -> Tensor:
        """RMS norm exists only as the start of a product, so this one is by a diagonal matrix."""
        derived = self.checkpoint.derived
        if NORM not in derived:
            derived[NORM] = {"weight": np.diag(self.checkpoint.take(f"{NORM}.weight", self.width))}
        return self.graph.add(
            NORM, ops.Linear(self.width, eps=self.eps, biased=False), x, weights=derived[NORM]
        )

    def build(self, step: bool = False, last_only: bool = False) -> Graph:
        graph = self.graph
        ids = graph.input(Tensor("input_ids", (self.length,), "int64", "tokens", self.vocabulary))
        position = [Tensor("position", (1,), "int64", "position", self.length)] * step
        words = {"words": self._matrix(EMBEDDING, self.vocabulary, self.width)}
        lookup = ops.TokenEmbedding(self.vocabulary, self.width, positioned=False, step=step)
        x = graph.add(EMBEDDING, lookup, ids, *position, weights=words)
        for index in range(self.checkpoint.setting("num_hidden_layers", int)):
            layer = f"model.layers.{index}"
            x = self._mlp(layer, self._attention(layer, x, *position))
        if last_only:
            x = graph.add("last_token", ops.LastToken(), x)
        if _head(self.checkpoint) == heads.NO_HEAD:
            self._final_norm(x)
        else:
            self._project(HEAD, {HEAD: self.vocabulary}, x, norm=NORM)
        return graph.finish()


def _usual_workload(checkpoint: Checkpoint) -> Workload:
    """With no head there is nothing to generate, so it is timed as an encoder is."""
    if _head(checkpoint) == heads.NO_HEAD:
        return Workload(sequence_length=min(USUAL_LENGTH, _longest(checkpoint)))
    return Workload(prompt_tokens=min(USUAL_PROMPT_TOKENS, _longest(checkpoint)))


def _build(checkpoint: Checkpoint, workload: Workload) -> Graph:
    """A `sequence_length` gives the output for every token, and the others that of the last."""
    length = workload.tokens or workload.sequence_length
    assert length
    if length > _longest(checkpoint):
        raise ConfigError(
            f"{checkpoint.origin} has positions for {_longest(checkpoint)} tokens, and {length} "
            "were asked for. Choose fewer."
        )
    at_once = _Decoder(checkpoint, length).build(last_only=bool(workload.tokens))
    if not workload.generated_tokens:
        return at_once
    return replace(_Decoder(checkpoint, length).build(step=True), at_once=at_once)


ARCHITECTURE = Architecture(
    name="llama",
    recognises=lambda checkpoint: checkpoint.config.get("model_type") in MODEL_TYPES,
    build=_build,
    builtins={
        "smollm2": {
            "model_type": "llama",
            "vocab_size": 49152,
            "max_position_embeddings": 8192,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "num_hidden_layers": 30,
            "rms_norm_eps": 1e-5,
            "rope_theta": 100000,
            "tie_word_embeddings": True,
        }
    },
    usual_workload=_usual_workload,
    workload_of=lambda x: Workload(x[1] if len(x) == 2 else None),
    has_features=True,
)
