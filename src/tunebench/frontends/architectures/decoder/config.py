"""A decoder's config.json, read as its family's code in transformers reads it."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.decoder.families import FAMILIES, FULL, SLIDING
from tunebench.frontends.architectures.decoder.rotary import Rotary
from tunebench.frontends.checkpoints.accounting import Implemented
from tunebench.frontends.checkpoints.checkpoint import Checkpoint

WITH_VISION = "gemma3"
"""Its text model is a decoder, which runs alone on text."""
MODEL_TYPES = (*FAMILIES, WITH_VISION)
IMPLEMENTED: Implemented = {
    "is_causal": (True, False),
    "is_encoder_decoder": (False,),
    "clip_qkv": (0,),
    # transformers' cache heeds these in any decoder.
    "attention_chunk_size": (),
    "num_kv_shared_layers": (0,),
    "kv_sharing_modes": (),
}


def _text_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    config = checkpoint.config
    if config["model_type"] != WITH_VISION:
        return config
    if not isinstance(text := config.get("text_config") or {}, Mapping):
        raise checkpoint.inconsistent(f"has text_config: {text!r}")
    outer = "architectures", "auto_map", "quantization_config", "tie_word_embeddings"
    fixed = {"model_type": "gemma3_text", "final_logit_softcapping": None}  # It caps no logits.
    return {**text, **{key: config[key] for key in outer if config.get(key) is not None}, **fixed}


class DecoderConfig:
    def __init__(self, checkpoint: Checkpoint) -> None:
        given = _text_config(checkpoint)
        self.family = FAMILIES[given["model_type"]]
        self.checkpoint = copy(checkpoint)  # The two share their account of the tensors in use.
        self.checkpoint.config = self._config = {**self.family.defaults, **given}

    def size(self, key: str, default: int | None = None) -> int:
        if default is not None and self._config.get(key) is None:
            return default
        return self.checkpoint.setting(key, int)

    def is_on(self, key: str) -> bool:
        return self._is_given(key) and self.checkpoint.setting(key, bool)

    def positive(self, key: str) -> float | None:
        if not self._is_given(key):
            return None
        if not (number := self.checkpoint.setting(key, float)):
            raise self.checkpoint.inconsistent(f"has {key}: 0")
        return number

    def _is_given(self, key: str) -> bool:
        return key in self.family.reads and self._config.get(key) is not None

    @property
    def head(self) -> str:
        head = heads.head_of(
            self.checkpoint, "Llama|Mistral|Qwen[23]|Phi3|Gemma(3Text|[23])?", heads.CAUSAL_LM
        )
        return heads.CAUSAL_LM if head == "ForConditionalGeneration" else head

    @property
    def causal(self) -> bool:
        turned_off = self._config.get("is_causal") not in (None, True)
        return not (turned_off or self.is_on("use_bidirectional_attention"))

    @property
    def head_size(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def longest(self) -> int:
        """The most tokens that it has positions for."""
        stated = self.size(
            "max_position_embeddings", self.family.defaults["max_position_embeddings"]
        )
        return max(stated, self.rotary(FULL).stretched_context)

    def rotary(self, kind: str) -> Rotary:
        return Rotary.of(self.checkpoint, self.family, kind, self.head_size)

    @property
    def _window(self) -> int | None:
        switched_off = "use_sliding_window" in self.family.reads and not self.is_on(
            "use_sliding_window"
        )
        if switched_off or self._config.get("sliding_window") is None:
            return None
        return self.size("sliding_window")

    def window(self, kind: str) -> int | None:
        """As `ops.Attention` counts it."""
        if kind == FULL or not (window := self._window):
            return None
        if self.is_on("use_bidirectional_attention"):  # Gemma 3 then states both sides together.
            window //= 2
        return window if self.causal else window + 1

    @property
    def layer_kinds(self) -> list[str]:
        count, slides = self.size("num_hidden_layers"), self.family.slides
        if self._is_given("layer_types"):
            if len(listed := self.checkpoint.listed("layer_types")) != count:
                raise self.checkpoint.inconsistent(
                    f"has {len(listed)} layer_types for {count} layers"
                )
            return listed
        sliding = slides if self._window else None
        return [SLIDING if sliding and sliding(self.checkpoint, n) else FULL for n in range(count)]

    def _lacking(self) -> Iterator[str]:
        family, kinds = self.family, set(self.layer_kinds)
        yield from dict.fromkeys(x for kind in (FULL, SLIDING) for x in self.rotary(kind).lacking())
        # In some families transformers heeds these two keys in `generate`, and not in a plain call.
        if self._window and not family.slides:
            yield f"sliding_window: {self._window}"
        possible = kinds & {FULL, SLIDING if self._window else FULL}
        if others := sorted(set(self.checkpoint.listed("layer_types")) - possible):
            yield f"layer_types: {others}"
        key = "use_bidirectional_attention"
        if family.norms_add_one and key not in family.reads and self._config.get(key):
            yield f"{key} (set is_causal: false instead)"
        yield from heads.other_head(self.head, heads.CAUSAL_LM)
        if self.head_size % 2 or self.head_size < 2:
            yield f"a head of {self.head_size} elements"
        if self.size("hidden_size") < 2:
            yield "a hidden size of 1"

    def check(self) -> None:
        """Refuse, in one message, all that it asks for and that is not implemented."""
        activation = {self.family.activation_key: self.family.activations}
        self.checkpoint.require({**activation, **IMPLEMENTED}, *self._lacking())
