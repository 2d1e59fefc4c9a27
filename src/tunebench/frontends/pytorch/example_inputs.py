"""Makes one item of inputs for an upstream model, from its config and its `forward`."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tunebench.errors import UnknownArchitectureError

TOKENS, DECODER_TOKENS, PIXELS = 128, 32, 224
SAMPLES, FRAMES = 80_000, 500
"""Five seconds of sound."""


def example_inputs(model: Any, origin: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    if timm_config := getattr(model, "pretrained_cfg", None):
        _, *sides = timm_config.get("input_size") or (3, PIXELS, PIXELS)
        return {"pixels": torch.randn(1, getattr(model, "in_chans", 3), *sides)}
    config, takes = model.config, inspect.signature(model.forward).parameters
    first = model.main_input_name if model.main_input_name in takes else next(iter(takes))
    # A model of texts and images, such as CLIP, has two main inputs.
    mains = ["input_ids", "pixel_values"] if hasattr(config, "vision_config") else [first]
    inputs: dict[str, Tensor] = {}
    for name in filter(takes.__contains__, mains):
        if name not in MAKERS:
            raise UnknownArchitectureError(
                f"{origin} takes {name}, which cannot be made from its config. Build the module, "
                "and pass it to tunebench.tune with example inputs."
            )
        inputs |= MAKERS[name](config)
    if type(model).__name__.endswith("MultipleChoice"):
        inputs = {
            name: torch.stack([x, x.flip(1) if name == first else x], 1)
            for name, x in inputs.items()
        }
    shifts_its_input = type(model).__name__.endswith(("Classification", "QuestionAnswering"))
    if "decoder_input_ids" in takes and not shifts_its_input:
        inputs["decoder_input_ids"] = _ids(config.get_text_config(decoder=True), DECODER_TOKENS)
    return {name: x for name, x in inputs.items() if name in takes}


def _ids(config: Any, usual: int) -> Tensor:
    """Some families keep two positions for padding."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    positions = getattr(config, "max_target_positions", positions)
    length = min(usual, positions - 2) if positions > 4 else usual
    return torch.randint(config.vocab_size, (1, length))


def _text(config: Any) -> dict[str, Tensor]:
    config = getattr(config, "text_config", config)
    ids = _ids(config, TOKENS)
    real = ids.shape[1] - ids.shape[1] // 4
    places = torch.arange(ids.shape[1])[None]
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        ids[:, real - 1] = end  # Some heads read it.
    inputs = {"input_ids": ids, "attention_mask": (places < real).long()}
    # With 0, as in DeBERTa, the model ignores those that its tokenizer gives.
    has_types = getattr(config, "type_vocab_size", 1) != 1 or config.model_type == "xlnet"
    return inputs | ({"token_type_ids": (places >= real // 2).long()} if has_types else {})


def _image(config: Any) -> dict[str, Tensor]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    sized = config, getattr(config, "backbone_config", None)
    size = next(filter(None, (getattr(each, "image_size", None) for each in sized)), PIXELS)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    pixels = torch.randn(1, *frames, getattr(config, "num_channels", 3), *sides)
    mask = torch.ones(1, *sides, dtype=torch.int64)
    mask[..., sides[1] - sides[1] // 4 :] = 0
    return {"pixel_values": pixels, "pixel_mask": mask}


def _waveform(config: Any) -> dict[str, Tensor]:
    if hasattr(config, "num_mel_bins"):  # The Audio Spectrogram Transformer's are spectra.
        return {"input_values": torch.randn(1, config.max_length, config.num_mel_bins)}
    inputs = {"input_values": torch.randn(1, SAMPLES)}
    if getattr(config, "feat_extract_norm", None) == "layer":  # The others never see padding.
        inputs["attention_mask"] = (torch.arange(SAMPLES)[None] < 3 * SAMPLES // 4).long()
    return inputs


def _spectrogram(config: Any) -> dict[str, Tensor]:
    if hasattr(config, "num_mel_bins"):  # Whisper, whose second convolution halves the frames.
        shape = config.num_mel_bins, 2 * config.max_source_positions
        return {"input_features": torch.randn(1, *shape)}
    bins = getattr(config, "input_feat_per_channel", None) or config.feature_projection_input_dim
    mask = (torch.arange(FRAMES)[None] < 3 * FRAMES // 4).long()
    return {"input_features": torch.randn(1, FRAMES, bins), "attention_mask": mask}


MAKERS = {
    "input_ids": _text,
    "pixel_values": _image,
    "input_values": _waveform,
    "input_features": _spectrogram,
}
