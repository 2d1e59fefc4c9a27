"""Llama and the decoders that are built as it is: Mistral, Qwen, Phi-3 and Gemma."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunebench.errors import ConfigError
from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.decoder.blocks import Decoder
from tunebench.frontends.architectures.decoder.config import MODEL_TYPES, DecoderConfig
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir.values import PlainGraph

USUAL_PROMPT_TOKENS, USUAL_LENGTH = 512, 128


def generates(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a causal decoder with its head, for want of the weights."""
    checkpoint = Checkpoint("", config, {})
    return _is_decoder(checkpoint) and _generates(DecoderConfig(checkpoint))


def _is_decoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in MODEL_TYPES


def _generates(config: DecoderConfig) -> bool:
    return config.causal and config.head == heads.CAUSAL_LM


def _usual_workload(checkpoint: Checkpoint) -> Workload:
    """One that cannot generate is timed as an encoder is."""
    if _generates(config := DecoderConfig(checkpoint)):
        return Workload(prompt_tokens=min(USUAL_PROMPT_TOKENS, config.longest))
    return Workload(sequence_length=min(USUAL_LENGTH, config.longest))


def _length(checkpoint: Checkpoint, workload: Workload) -> int:
    length, longest = workload.tokens or workload.sequence_length, DecoderConfig(checkpoint).longest
    assert length
    if length > longest:
        raise ConfigError(
            f"{checkpoint.origin} has positions for {longest} tokens, and {length} were asked "
            "for. Choose fewer."
        )
    return length


def _build(checkpoint: Checkpoint, workload: Workload) -> PlainGraph:
    """A `sequence_length` gives the output for every token, and the others that of the last."""
    config, length = DecoderConfig(checkpoint), _length(checkpoint, workload)
    at_once = Decoder(config, length).build(last_only=bool(workload.tokens))
    if not workload.generated_tokens:
        return at_once
    return replace(Decoder(config, length).build(step=True), at_once=at_once)


CAUSAL = Architecture(
    name="llama",
    recognises=lambda checkpoint: _is_decoder(checkpoint) and DecoderConfig(checkpoint).causal,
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
    unused_tensors=r"(vision_tower|multi_modal_projector)\..*",
    has_features=True,
)
BIDIRECTIONAL = replace(
    CAUSAL, name="bidirectional_llama", recognises=_is_decoder, decoder_length=None, builtins={}
)
"""With its causal mask off, a decoder is an encoder: it takes any mask, and has no cache."""
