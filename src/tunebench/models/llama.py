"""Llama-architecture decoders: Llama, SmolLM, and Mistral and Qwen2 with no sliding window."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tunebench.errors import ConfigError
from tunebench.graph.decoder_ops import CausalAttention, LastToken, Projection, WordEmbedding
from tunebench.graph.graph import Graph, GraphBuilder, Tensor, Weights
from tunebench.graph.precision import Array
from tunebench.models import rotary
from tunebench.models.checkpoint import Checkpoint
from tunebench.models.network import Architecture, Workload

MODEL_TYPES = ("llama", "mistral", "qwen2")
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
USUAL_PROMPT_TOKENS = 512


def _names(checkpoint: Checkpoint, key: str) -> list[str]:
    given = checkpoint.config.get(key) or []
    return [str(each) for each in (given if isinstance(given, list) else [given])]


def _lacking(checkpoint: Checkpoint) -> Iterator[str]:
    config = checkpoint.config
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        yield f"hidden_act: {config['hidden_act']!r}"
    yield from rotary.lacking(checkpoint)
    window = config.get("sliding_window", 4096 if config["model_type"] == "mistral" else None)
    if window and config.get("use_sliding_window", config["model_type"] != "qwen2"):
        yield f"sliding_window: {window!r}"
    if kinds := sorted(set(_names(checkpoint, "layer_types")) - {"full_attention"}):
        yield f"layer_types: {kinds}"
    yield from (key for key in ("quantization_config", "clip_qkv") if config.get(key))
    for name in _names(checkpoint, "architectures"):
        if "For" in name and "CausalLM" not in name:
            yield f"the head of {name}"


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
        if lacking:
            raise checkpoint.unimplemented(" and ".join(lacking))

    def _matrix(self, name: str, rows: int, depth: int) -> Array:
        tied = self.checkpoint.setting("tie_word_embeddings", bool, False)
        if name == HEAD and tied and f"{HEAD}.weight" not in self.checkpoint:
            name = EMBEDDING
        return self.checkpoint.take(f"{name}.weight", rows, depth)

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
        op = Projection(
            sum(parts.values()) // (1 + gated), self.eps if norm else None, gated, biased
        )
        return self.graph.add(name, op, *inputs, weights=fused[name])

    def _attention(self, layer: str, x: Tensor, *position: Tensor) -> Tensor:
        name, size = f"{layer}.self_attn", self.head_size
        biased = self.checkpoint.setting("attention_bias", bool, False)
        heads = {"q": self.heads, "k": self.groups, "v": self.groups}
        qkv = self._project(
            f"{name}.qkv_proj",
            {f"{name}.{part}_proj": count * size for part, count in heads.items()},
            x,
            norm=f"{layer}.input_layernorm",
            biased=biased or self.checkpoint.config["model_type"] == "qwen2",
        )
        cache = Tensor(f"{name}.cache", (2, self.groups, self.length, size), content="cache")
        op = CausalAttention(self.heads, self.groups, self.length)
        weights = {"frequencies": rotary.frequencies(self.checkpoint, size)}
        mixed = self.graph.add(name, op, qkv, cache, *position, weights=weights)
        out = f"{name}.o_proj"
        return self._project(out, {out: self.width}, mixed, x, biased=biased)

    def _mlp(self, layer: str, x: Tensor) -> Tensor:
        name, setting = f"{layer}.mlp", self.checkpoint.setting
        biased, inner = setting("mlp_bias", bool, False), setting("intermediate_size", int)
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

    def build(self, step: bool = False, last_only: bool = False) -> Graph:
        graph = self.graph
        ids = graph.input(Tensor("input_ids", (self.length,), "int64", "tokens", self.vocabulary))
        position = [Tensor("position", (1,), "int64", "position", self.length)] * step
        words = {"words": self._matrix(EMBEDDING, self.vocabulary, self.width)}
        lookup = WordEmbedding(self.vocabulary, self.width, step)
        x = graph.add(EMBEDDING, lookup, ids, *position, weights=words)
        for index in range(self.checkpoint.setting("num_hidden_layers", int)):
            layer = f"model.layers.{index}"
            x = self._mlp(layer, self._attention(layer, x, *position))
        if last_only:
            x = graph.add("last_token", LastToken(), x)
        self._project(HEAD, {HEAD: self.vocabulary}, x, norm="model.norm")
        return graph.finish()


def _build(checkpoint: Checkpoint, workload: Workload) -> Graph:
    """A `sequence_length` gives the logits of every token, and the others those of the last."""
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
    usual_workload=lambda checkpoint: Workload(
        prompt_tokens=min(USUAL_PROMPT_TOKENS, _longest(checkpoint))
    ),
    workload_of=lambda x: Workload(x[1] if len(x) == 2 else None),
)
