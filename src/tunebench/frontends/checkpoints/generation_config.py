"""What a decoder's generation_config.json says about greedy decoding."""

import sys
from dataclasses import dataclass
from pathlib import Path

from tunebench.errors import SourceError, UnknownArchitectureError
from tunebench.frontends.checkpoints.accounting import Implemented, other_values
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.sources.companions import (
    CONFIG,
    GENERATION_CONFIG,
    beside,
    read_json_object,
)

# The other keys are for sampling, for lengths that the caller gives, or for speed.
IMPLEMENTED: Implemented = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids"), ()),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "constraints"), ()),
    **dict.fromkeys(("stop_strings", "max_time", "watermarking_config", "dola_layers"), ()),
    "cache_implementation": ("dynamic", "static", "hybrid", "offloaded", "offloaded_static"),
}


@dataclass(frozen=True)
class GenerationConfig:
    end_tokens: tuple[int, ...] = ()
    pad_token: int | None = None
    repetition_penalty: float = 1


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    """As in transformers, config.json is read only where there is no generation_config.json."""
    if checkpoint.seeded:
        return GenerationConfig()
    path = beside(Path(checkpoint.origin), GENERATION_CONFIG)
    if not checkpoint.has_companions:
        path, sections = Path(checkpoint.origin), [checkpoint.config]
    elif path.exists():
        sections = [read_json_object(path)]
    else:
        path, sections = path.with_name(CONFIG), [checkpoint.config]
        # A model with a vision tower may have its tokens in the text model's part alone.
        if isinstance(text := checkpoint.config.get("text_config"), dict):
            sections.insert(0, text)
    given = {key: value for each in sections for key, value in each.items() if value is not None}
    if lacking := list(other_values(given, IMPLEMENTED)):
        raise UnknownArchitectureError(
            f"{path} asks for {' and '.join(lacking)}, which `generate` does not implement. "
            "Remove that from a copy of the model's folder."
        )
    ends, pad = given.get("eos_token_id", []), given.get("pad_token_id")
    ends, penalty = ends if isinstance(ends, list) else [ends], given.get("repetition_penalty", 1)
    for key, sound in {
        "eos_token_id": all(map(_is_token, ends)),
        "pad_token_id": pad is None or _is_token(pad),
        "repetition_penalty": type(penalty) in (int, float) and 0 < penalty < sys.float_info.max,
    }.items():
        if not sound:
            raise SourceError(
                f"{path} has {key}: {given[key]!r}, which makes no sense. Use the file that was "
                "published with the weights."
            )
    return GenerationConfig(tuple(ends), pad, penalty)


def _is_token(value: object) -> bool:
    return type(value) is int and abs(value) < 1 << 63
