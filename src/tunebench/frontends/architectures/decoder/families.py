"""How each family of decoders differs from Llama, as transformers has it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.ir.ops import Gate

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the keys that a config.json leaves out."""
    reads: tuple[str, ...] = ()
    """The optional keys that its code acts on. To another family they are stray."""
    slides: Callable[[Checkpoint, int], bool] | None = None
    """Whether a layer has the window, where the config has no `layer_types`."""
    gate: Gate = "silu"
    activation_key: str = "hidden_act"
    activations: tuple[str, ...] = ("silu", "swish")
    """What that key may call the gate."""
    qkv_biased: bool = False
    normed_heads: bool = False
    """Whether queries and keys are RMS-normed."""
    fused_weights: bool = False
    """Whether it stores `qkv_proj` and `gate_up_proj`."""
    norms_after: bool = False
    """Whether the attention and the MLP each have a norm after them too."""
    norms_add_one: bool = False
    scaled_embedding: bool = False
    """By the root of the hidden size."""


_QWEN2 = Family(
    {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
    reads=("use_sliding_window", "layer_types"),
    slides=lambda checkpoint, layer: layer >= checkpoint.setting("max_window_layers", int, 0),
    qkv_biased=True,
)
_GEMMA = Family(
    {"max_position_embeddings": 8192, "head_dim": 256, "tie_word_embeddings": True},
    reads=("attention_bias",),
    gate="gelu_tanh",
    activations=("gelu_pytorch_tanh", "gelu_new", "gelu"),  # Its first configs misname it.
    norms_add_one=True,
    scaled_embedding=True,
)
_GEMMA2_SIZES = {
    **_GEMMA.defaults,
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2_KEYS = "attention_bias", "layer_types", "query_pre_attn_scalar", "final_logit_softcapping"
_GEMMA2 = replace(
    _GEMMA,
    defaults=_GEMMA2_SIZES | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    reads=(*_GEMMA2_KEYS, "attn_logit_softcapping"),
    slides=lambda _, layer: layer % 2 == 0,
    activation_key="hidden_activation",
    activations=("gelu_pytorch_tanh", "gelu_new"),
    norms_after=True,
)
_GEMMA3 = replace(
    _GEMMA2,
    defaults={
        **_GEMMA2_SIZES,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    reads=(*_GEMMA2_KEYS, "rope_local_base_freq", "use_bidirectional_attention"),
    slides=lambda given, layer: (layer + 1) % given.setting("sliding_window_pattern", int) > 0,
    normed_heads=True,
)

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, reads=("attention_bias", "mlp_bias")),
    "mistral": Family(
        {"max_position_embeddings": 131072, "sliding_window": 4096}, slides=lambda *_: True
    ),
    "qwen2": _QWEN2,
    "qwen3": replace(
        _QWEN2,
        defaults={**_QWEN2.defaults, "head_dim": 128},
        reads=(*_QWEN2.reads, "attention_bias"),
        qkv_biased=False,
        normed_heads=True,
    ),
    "phi3": Family(
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        reads=("partial_rotary_factor",),
        slides=lambda *_: True,
        fused_weights=True,
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
}
"""By `model_type`."""
