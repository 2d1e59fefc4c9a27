"""Says what a GGUF file's keys say, in the words of transformers' config.json.

llama.cpp acts on the keys under the architecture's name, so each of those is used or refused.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunebench.errors import SourceError
from tunebench.frontends.checkpoints.accounting import other_keys
from tunebench.frontends.gguf_file import SIZES, GgufFile

MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
}
"""transformers' name for each of llama.cpp's architectures that we run."""
GEMMAS = {"gemma2": (2, 46), "gemma3": (6, 62)}
"""Those with windows: how often a layer has none, and the layer count of the 27B model."""
FIRST_CONTEXT = "rope.scaling.original_context_length"
HARMLESS = "vocab_size", "tensor_data_layout", "rope.scaling.finetuned"
END_KEYS = "eos_token_id", "eot_token_id", "eom_token_id"
END_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<EOT>"),
}
"""Files often name one end token of several, so llama.cpp knows the others by their text."""


@dataclass
class _Keys:
    """Those under the architecture's name. It remembers which were asked for."""

    file: GgufFile
    asked: set[str] = field(default_factory=lambda: set(HARMLESS))

    def peek(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"{self.file.architecture}.{key}", default)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return self.peek(key, default)

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.get(key, default)
        if type(value) not in (int, float) or not (value > 0 or value == default):
            raise SourceError(
                f"{self.file.path} has {self.file.architecture}.{key}: {value!r:.60}, where "
                "tunebench needs one positive number."
            )
        return value

    def others(self) -> Iterator[str]:
        prefix = f"{self.file.architecture}."
        own = {key: value for key, value in self.file.metadata.items() if key.startswith(prefix)}
        return other_keys(own, [prefix + key for key in self.asked])


def _rotation(keys: _Keys, factors: Mapping[str, list[float]]) -> dict[str, Any]:
    """transformers' `rope_scaling`. `factors` are the tensors that divide the frequencies."""
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1
    if kind != "none" and factor != 1:
        return {"rope_type": kind, "factor": factor, **factors}  # Any factors are then refused.
    if not factors:
        return {}
    both = factors.get("rope_freqs")
    return {
        "rope_type": "longrope",
        "short_factor": both or factors.get("rope_factors_short"),
        "long_factor": both or factors.get("rope_factors_long"),
        "attention_factor": keys.number("rope.scaling.attn_factor", 1),
    }


def _gemma(keys: _Keys, config: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults are those that llama.cpp has in its code."""
    is_second = keys.file.architecture == "gemma2"
    layers, (period, largest) = config["num_hidden_layers"], GEMMAS[keys.file.architecture]
    window = keys.get("attention.sliding_window", 4096 if is_second else 0)
    slides = keys.get("attention.sliding_window_pattern", period)
    if not isinstance(slides, tuple):
        period = keys.number("attention.sliding_window_pattern", period)
        slides = [(layer + 1) % period for layer in range(layers)]
    by_width = config["hidden_size"] // config["num_attention_heads"]
    own = {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": by_width if layers == largest else config["head_dim"],
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and x else "full_attention" for x in slides],
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0 * is_second) or None,
    }
    if is_second:
        return own | {"attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0)}
    return own | {"rope_local_base_freq": keys.number("rope.freq_base_swa", 10000.0)}


def _tokens(metadata: Mapping[str, Any]) -> dict[str, Any]:
    named = [metadata.get(f"tokenizer.ggml.{key}") for key in END_KEYS]
    texts = metadata.get("tokenizer.ggml.tokens")
    texts = texts if isinstance(texts, tuple) else ()
    known = [token for token, text in enumerate(texts) if text in END_TEXTS]
    return {
        "eos_token_id": [token for token in dict.fromkeys(named + known) if token is not None],
        "pad_token_id": metadata.get("tokenizer.ggml.padding_token_id"),
    }


def config_of(
    file: GgufFile, factors: Mapping[str, list[float]]
) -> tuple[dict[str, Any], list[str]]:
    """The config, and the keys that it has no words for."""
    keys, tensors = _Keys(file), file.tensors
    heads, context = keys.number("attention.head_count"), keys.number("context_length")
    usual = {"attention.head_count_kv": heads}
    config = {ours: keys.number(theirs, usual.get(theirs)) for theirs, ours in SIZES.items()}
    head = keys.number("attention.key_length", config["hidden_size"] // heads)
    config |= {
        "model_type": MODEL_TYPES[file.architecture],
        "vocab_size": tensors["token_embd.weight"].shape[-1],
        "max_position_embeddings": context,
        "original_max_position_embeddings": keys.number(FIRST_CONTEXT, context),
        "head_dim": head,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.number("rope.freq_base", 10000.0),
        "rope_scaling": _rotation(keys, factors),
        "is_causal": keys.get("attention.causal", True),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        **_tokens(file.metadata),
    }
    if file.architecture in GEMMAS:
        config |= _gemma(keys, config)
    if file.architecture == "phi3":
        config["sliding_window"] = keys.get("attention.sliding_window") or None
        # transformers rounds down, and a quotient of floats may fall short.
        turned = keys.number("rope.dimension_count", head)
        config["partial_rotary_factor"] = min(1, (turned + 0.5) / head)
    # These keys change nothing where they have these values.
    neutral = {"attention.value_length": head, "rope.dimension_count": head}
    neutral |= {"rope.scaling.attn_factor": 1, "rope.freq_base_swa": config["rope_theta"]}
    neutral |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
    keys.asked |= {key for key, x in neutral.items() if keys.peek(key) == x}
    return config, list(keys.others())
