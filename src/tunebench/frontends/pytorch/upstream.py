"""Builds the module that transformers or timm has for a checkpoint, from our reading of its files.

The libraries are given a config and tensors, never a path, so they run no repository's code and
unpickle nothing.
"""

import inspect
import json
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunebench.errors import (
    ConfigError,
    SourceError,
    TensorMissingError,
    TensorShapeError,
    TunebenchError,
    UnknownArchitectureError,
)
from tunebench.frontends.architectures import heads
from tunebench.frontends.checkpoints.accounting import is_harmless
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.tensor_names import plain_name
from tunebench.frontends.pytorch.libraries import library_of
from tunebench.frontends.sources.companions import CONFIG

FEATURES = "last_hidden_state"
INNER_OUTPUTS = ("hidden_state", "attentions", "past_key", "pooler_output", "extract_features")
"""Parts of the names of those that are steps on the way to a model's result."""
WITHOUT_WEIGHTS = ("masked_spec_embed", "mask_token")
"""Used only in training, and left out of some checkpoints."""


class Upstream(nn.Module):
    """Takes inputs by name, and gives what `task` asks for: one tensor, or a dict of several."""

    def __init__(self, model: nn.Module, features: bool) -> None:
        super().__init__()
        self.model, self._features = model, features

    def forward(self, **inputs: Tensor) -> Tensor | dict[str, Tensor]:
        if hasattr(self.model, "pretrained_cfg"):
            return (self.model.forward_features if self._features else self.model)(inputs["pixels"])
        given = {"pixel_values" if name == "pixels" else name: x for name, x in inputs.items()}
        outputs = {name: y for name, y in self.model(**given).items() if isinstance(y, Tensor)}
        own = {n: y for n, y in outputs.items() if not any(part in n for part in INNER_OUTPUTS)}
        if self._features and FEATURES not in outputs:
            raise ConfigError(f"{type(self.model).__name__} has no {FEATURES}. Remove `task`.")
        if self._features or not own:
            return outputs[FEATURES if FEATURES in outputs else next(iter(outputs))]
        return own if len(own) > 1 else next(iter(own.values()))


def upstream_module(checkpoint: Checkpoint) -> Upstream:
    """In float32, on the CPU."""
    library = library_of(checkpoint.config)
    state = {name: torch.from_numpy(x) for name, x in checkpoint.state_dict().items()}
    try:
        module = (_of_timm if library == "timm" else _of_transformers)(checkpoint, state)
    except (TunebenchError, ImportError):
        raise
    except Exception as error:  # A config can make them raise anything.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise SourceError(
            f"{library} cannot build {checkpoint.origin} ({type(error).__name__}: {cause}). Use "
            "the config.json that was published with the weights."
        ) from error
    module.eval().requires_grad_(False)
    return module


def _unknown(checkpoint: Checkpoint, library: Any, name: object) -> UnknownArchitectureError:
    return UnknownArchitectureError(
        f"{checkpoint.origin} is a {name} model, which {library.__name__} {library.__version__} "
        "does not have. Upgrade that, or build the module yourself and pass it to tunebench.tune."
    )


def _of_timm(checkpoint: Checkpoint, state: Mapping[str, Tensor]) -> Upstream:
    import timm

    config = dict(checkpoint.config)
    state = {name.removeprefix("timm_model."): x for name, x in state.items()}
    if not timm.is_model(name := str(config["architecture"])):
        raise _unknown(checkpoint, timm, name)
    arguments = dict(config.get("model_args") or {})
    if "global_pool" in config:
        arguments.setdefault("global_pool", config["global_pool"])
    if "pretrained_cfg" not in config:  # An older config, or just a name.
        usual = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        head, stem = (state.get(f"{each}.weight") for each in (usual.classifier, usual.first_conv))
        config["pretrained_cfg"] = {"input_size": config.get("input_size", usual.input_size)}
        config.setdefault("num_classes", 0 if head is None else len(head))
        arguments = ({} if stem is None else {"in_chans": stem.shape[1]}) | arguments
    with tempfile.TemporaryDirectory() as folder:  # It reads a config only from a file.
        Path(folder, CONFIG).write_text(json.dumps(config | {"model_args": arguments}))
        model = timm.create_model(f"local-dir:{folder}", pretrained=False)
    loaded = model.load_state_dict(state, strict=False)
    features = not checkpoint.with_head or "TimmWrapperModel" in checkpoint.listed("architectures")
    classifier = set(map(id, model.get_classifier().parameters())) if features else set()
    tensors = model.state_dict(keep_vars=True)
    missing = [each for each in loaded.missing_keys if id(tensors[each]) not in classifier]
    _account_for(checkpoint, missing, loaded.unexpected_keys, tensors)
    return Upstream(model, features)


def _config_and_class(checkpoint: Checkpoint, state: Mapping[str, Tensor]) -> tuple[Any, Any]:
    import transformers

    if (kind := checkpoint.config["model_type"]) not in transformers.CONFIG_MAPPING:
        raise _unknown(checkpoint, transformers, kind)
    # A config may name kernels to download, or a backbone to.
    plain = json.loads(json.dumps(checkpoint.config), object_hook=_without_downloads)
    config = transformers.CONFIG_MAPPING[kind].from_dict(plain)
    config.output_hidden_states = config.output_attentions = False
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if each is not None:
            each.use_cache, each.return_dict = False, True

    # This refuses a task head that the tensors show and nothing names.
    head = heads.head_of(checkpoint, r".*?(?=For[A-Z]|Model$)", heads.NO_HEAD)
    name = next(iter(checkpoint.listed("architectures")), None)
    if not name or (checkpoint.adapter.replacements and head != heads.NO_HEAD):
        name = transformers.MODEL_MAPPING[type(config)].__name__.removesuffix("Model") + head
    if not hasattr(model_class := getattr(transformers, name, None), "from_pretrained"):
        raise _unknown(checkpoint, transformers, name)
    matrices = ((n, x) for n, x in sorted(state.items()) if x.ndim > 1)
    classifiers = [x for n, x in matrices if n.startswith(heads.TASK_MODULES)]
    if classifiers and "id2label" not in plain:
        config.num_labels = len(classifiers[-1])
    return config, model_class


def _of_transformers(checkpoint: Checkpoint, state: Mapping[str, Tensor]) -> Upstream:
    config, model_class = _config_and_class(checkpoint, state)
    whole, loading = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(state),
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # Its own error does not name them.
    )
    for name, stored, wanted in sorted(loading["mismatched_keys"]):
        raise TensorShapeError(
            f"{checkpoint.origin}: tensor {name} has shape {list(stored)}, expected "
            f"{list(wanted)}. Check that the weights belong to this config.json."
        )

    features = not checkpoint.with_head or model_class.__name__.endswith(heads.PRETRAINING)
    model = whole.base_model if features else whole
    if features and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        model = model.get_encoder()
    used = {id(x) for n, x in model.state_dict(keep_vars=True).items() if _is_read(n, model, whole)}
    tensors = whole.state_dict(keep_vars=True)
    missing = [each for each in loading["missing_keys"] if id(tensors.get(each)) in used]

    def bare(names: Collection[str]) -> list[str]:
        return [each.removeprefix(f"{whole.base_model_prefix}.") for each in names]

    _account_for(checkpoint, missing, bare(loading["unexpected_keys"]), bare(tensors))
    return Upstream(model, features)


def _is_read(name: str, model: nn.Module, whole: Any) -> bool:
    """A model without a head, or an encoder, gives its last hidden state, and not its pooler's."""
    headless = model is whole.base_model
    pools = name.startswith("encoder.pooler.") and whole.config.is_encoder_decoder
    return not (
        name.endswith(WITHOUT_WEIGHTS) or pools or (headless and name.startswith("pooler."))
    )


def _without_downloads(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if "_implementation" not in key}
    return kept | dict.fromkeys(kept.keys() & {"use_pretrained_backbone"}, False)


def _account_for(
    checkpoint: Checkpoint,
    missing: Collection[str],
    unexpected: Collection[str],
    used: Collection[str],
) -> None:
    """Upstream would fill the missing with random numbers, and drop the unexpected."""
    if lacking := sorted(x for x in missing if not is_harmless(x, [x], False, True)):
        raise TensorMissingError(
            f"{checkpoint.origin}: tensor {lacking[0]} is missing. Check that the file is a whole "
            "model, of the class that its config.json names."
        )
    adapted = {*checkpoint.adapter.updates, *checkpoint.adapter.replacements}
    checkpoint.refuse(
        name
        for name in unexpected
        if plain_name(name) in adapted or not is_harmless(name, used, False, with_head=False)
    )
