"""Llama-architecture decoders: Llama, SmolLM, and Mistral and Qwen2 with no sliding window."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tunebench.errors import ConfigError
from tunebench.frontends.architectures import heads, rotary
from tunebench.frontends.architectures.layers import Layers, linear, named, side_by_side
from tunebench.frontends.checkpoints.accounting import Implemented
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.graph import Tensor
from tunebench.ir.reductions import rms
from tunebench.ir.values import PlainGraph, Value, apply, operation
from tunebench.ir.weights import LazyArray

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
    is_decoder = config.get("model_type") in MODEL_TYPES
    return is_decoder and _head(Checkpoint("", config, {})) == heads.CAUSAL_LM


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

    def __post_init__(self) -> None:
        checkpoint, setting = self.checkpoint, self.checkpoint.setting
        self.layers = Layers(checkpoint)
        self.width, self.vocabulary = setting("hidden_size", int), setting("vocab_size", int)
        self.heads = setting("num_attention_heads", int)
        self.groups = _size(checkpoint, "num_key_value_heads", self.heads)
        self.head_size = _size(checkpoint, "head_dim", self.width // self.heads)
        self.eps = setting("rms_norm_eps", float, 1e-6)
        lacking = list(_lacking(checkpoint))
        if self.head_size % 2 or self.head_size < 2:
            lacking.append(f"a head of {self.head_size} elements")
        if self.width < 2:
            lacking.append("a hidden size of 1")
        checkpoint.require(IMPLEMENTED, *lacking)
        if self.heads % self.groups:
            raise checkpoint.inconsistent(
                f"has {self.heads} heads on {self.groups} key-value heads"
            )

    def _has_bias(self, key: str) -> bool:
        """Only Llama's code reads these keys."""
        llama = self.checkpoint.config["model_type"] == "llama"
        return llama and self.checkpoint.setting(key, bool, False)

    def _in_rotary_pairs(self, rows: LazyArray) -> LazyArray:
        """transformers turns elements i and i + D / 2 together, and we turn neighbours."""
        halves = rows.reshape(rows.shape[0] // self.head_size, 2, self.head_size // 2, -1)
        return halves.transpose(0, 2, 1, 3).reshape(*rows.shape)

    def _linear(self, module: str, channels: int, x: Value, biased: bool = False) -> Value:
        weights = [self.layers.take(f"{module}.weight", channels, x.shape[-1])]
        weights += [self.layers.take(f"{module}.bias", channels)] if biased else []
        rotated = module.endswith(("q_proj", "k_proj"))
        return linear(module, x, *map(self._in_rotary_pairs, weights) if rotated else weights)

    def _norm(self, module: str, x: Value) -> Value:
        scale = self.layers.take(f"{module}.weight", self.width)
        return named(module, x / rms(x, [-1], self.eps) * scale)

    def _attention(self, name: str, x: Value, *position: Value) -> Value:
        size, biased = self.head_size, self._has_bias("attention_bias")
        qkv_biased = biased or self.checkpoint.config["model_type"] == "qwen2"
        q, k, v = (
            self._linear(f"{name}.{part}_proj", count * size, x, qkv_biased)
            for part, count in (("q", self.heads), ("k", self.groups), ("v", self.groups))
        )
        cache = Tensor(f"{name}.cache", (2, self.groups, self.length, size), content="cache")
        mixed = operation(
            name,
            ops.Attention(self.heads, groups=self.groups, length=self.length),
            side_by_side(f"{name}.qkv_proj", q, k, v),
            self.layers.state(cache),
            *position,
            frequencies=rotary.frequencies(self.checkpoint, size),
        )
        return self._linear(f"{name}.o_proj", self.width, mixed, biased)

    def _mlp(self, name: str, x: Value) -> Value:
        biased = self._has_bias("mlp_bias")
        inner = self.checkpoint.setting("intermediate_size", int)
        gate = self._linear(f"{name}.gate_proj", inner, x, biased)
        up = self._linear(f"{name}.up_proj", inner, x, biased)
        wide = named(f"{name}.gate_up_proj", gate * apply("sigmoid", gate) * up)
        return self._linear(f"{name}.down_proj", self.width, wide, biased)

    def build(self, step: bool = False, last_only: bool = False) -> PlainGraph:
        layers = self.layers
        ids = layers.input(Tensor("input_ids", (self.length,), "int64", "tokens", self.vocabulary))
        position = [layers.state(Tensor("position", (1,), "int64", "position", self.length))] * step
        words = layers.take(f"{EMBEDDING}.weight", self.vocabulary, self.width)
        lookup = ops.TokenEmbedding(self.vocabulary, self.width, positioned=False, step=step)
        x: Value = operation(EMBEDDING, lookup, ids, *position, words=words)
        for index in range(self.checkpoint.setting("num_hidden_layers", int)):
            layer = f"model.layers.{index}"
            normal = self._norm(f"{layer}.input_layernorm", x)
            x = self._attention(f"{layer}.self_attn", normal, *position) + x
            normal = self._norm(f"{layer}.post_attention_layernorm", x)
            x = self._mlp(f"{layer}.mlp", normal) + x
        x = self._norm(NORM, operation("last_token", ops.LastToken(), x) if last_only else x)
        headless = _head(self.checkpoint) == heads.NO_HEAD
        return layers.finish(x if headless else self._linear(HEAD, self.vocabulary, x))


def _usual_workload(checkpoint: Checkpoint) -> Workload:
    """With no head there is nothing to generate, so it is timed as an encoder is."""
    if _head(checkpoint) == heads.NO_HEAD:
        return Workload(sequence_length=min(USUAL_LENGTH, _longest(checkpoint)))
    return Workload(prompt_tokens=min(USUAL_PROMPT_TOKENS, _longest(checkpoint)))


def _length(checkpoint: Checkpoint, workload: Workload) -> int:
    length = workload.tokens or workload.sequence_length
    assert length
    if length > _longest(checkpoint):
        raise ConfigError(
            f"{checkpoint.origin} has positions for {_longest(checkpoint)} tokens, and {length} "
            "were asked for. Choose fewer."
        )
    return length


def _build(checkpoint: Checkpoint, workload: Workload) -> PlainGraph:
    """A `sequence_length` gives the output for every token, and the others that of the last."""
    length = _length(checkpoint, workload)
    at_once = _Decoder(checkpoint, length).build(last_only=bool(workload.tokens))
    if not workload.generated_tokens:
        return at_once
    return replace(_Decoder(checkpoint, length).build(step=True), at_once=at_once)


ARCHITECTURE = Architecture(
    name="llama",
    recognises=lambda checkpoint: checkpoint.config.get("model_type") in MODEL_TYPES,
    build=_build,
    decoder_length=_length,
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
