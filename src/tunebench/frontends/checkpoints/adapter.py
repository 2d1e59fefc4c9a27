"""A LoRA adapter, as peft saves it beside a model's weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite, sqrt
from pathlib import Path
from typing import Any

import numpy as np

from tunebench.errors import SourceError, UnknownArchitectureError, WeightsFileError
from tunebench.frontends.checkpoints.accounting import Implemented, other_keys, other_values
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.frontends.checkpoints.stored import StoredTensor, stored_tensors
from tunebench.frontends.checkpoints.tensor_names import plain_name
from tunebench.frontends.sources.companions import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    beside,
    read_json_object,
)
from tunebench.frontends.sources.folders import USUAL_FILE, USUAL_INDEX
from tunebench.frontends.sources.formats import PICKLE_ADVICE
from tunebench.ir.weights import LazyArray

IMPLEMENTED: Implemented = {
    "peft_type": ("LORA",),
    # The others, such as PiSSA, also change the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
USED = (
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "auto_mapping"),
)
HARMLESS = (
    *("base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    *("inference_mode", "lora_dropout", "eva_config"),  # For training.
    *("bias", "modules_to_save", "layers_pattern"),  # The tensors show these.
    *("megatron_core", "qalora_group_size"),  # Of features that other keys turn on.
    "fan_in_fan_out",  # peft heeds it only for GPT-2's transposed layers.
)
MERGE_ADVICE = "Merge it with peft's `merge_and_unload`, and save that to another folder."
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)\.")
_FACTOR = re.compile(r"(?P<module>.*)\.lora_(?:(?P<table>embedding_)[AB]|[AB]\.weight)")


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds `scale * up @ down` to a weight, or its transpose to a token table."""

    down: StoredTensor
    up: StoredTensor
    rank: int
    scale: float
    transposed: bool

    def merged(self, *tensors: LazyArray) -> Any:
        weight, down, up = map(np.asarray, tensors)
        change = self.scale * up.reshape(len(up), -1) @ down.reshape(len(down), -1)
        return weight + (change.T if self.transposed else change.reshape(weight.shape))


@dataclass(frozen=True)
class Adapter:
    """Its tensors go by the plain names of the weights that they change."""

    files: tuple[OpenFile, ...]
    task_type: object
    model_class: object
    """The class that it was trained in, which peft records where there is no task type."""
    replacements: Mapping[str, StoredTensor]
    updates: Mapping[str, LowRankUpdate]


NO_ADAPTER = Adapter((), None, None, {}, {})


def read_adapter(weights: Path) -> Adapter:
    """The one that transformers would apply to these weights."""
    path = beside(weights, ADAPTER_CONFIG)
    if not path.exists():
        return NO_ADAPTER
    config, file = read_json_object(path), _adapter_weights(path, weights)
    known = (*IMPLEMENTED, *USED, *HARMLESS)
    if lacking := list(other_values(config, IMPLEMENTED)) or list(other_keys(config, known)):
        raise UnknownArchitectureError(
            f"{path} uses {' and '.join(lacking)}, which is not implemented. {MERGE_ADVICE}"
        )
    tensors = {k.removeprefix("base_model.model."): x for k, x in stored_tensors(file).items()}
    replacements, updates = {}, {}
    for name, tensor in tensors.items():
        if not (factor := _FACTOR.fullmatch(name)):
            if ".original_module." not in name:  # Which a saved module stands in for.
                replacements[plain_name(_WRAPPER.sub(".", name))] = tensor
            continue
        try:
            update = _update(config, tensors, factor["module"], bool(factor["table"]))
        except (KeyError, TypeError, ValueError, ArithmeticError, re.error) as error:
            raise SourceError(
                f"{path} does not fit tensor {name} of {file.name} ({error!r}). Save the adapter "
                "again."
            ) from error
        updates[plain_name(f"{factor['module']}.weight")] = update
    mapping = config.get("auto_mapping")
    model_class = mapping.get("base_model_class") if isinstance(mapping, Mapping) else None
    files = OpenFile(path), *{x.file for x in tensors.values()}
    return Adapter(files, config.get("task_type"), model_class, replacements, updates)


def _adapter_weights(config: Path, base: Path) -> Path:
    if base.name == ADAPTER_WEIGHTS:
        raise SourceError(
            f"{base} is an adapter alone. Put its base model's {USUAL_FILE} and config.json "
            "beside it, and name the folder."
        )
    usual = (config.with_name(name) for name in (USUAL_FILE, USUAL_INDEX))
    if not any(each.exists() and each.samefile(base) for each in usual):
        raise SourceError(
            f"{config} may or may not be meant for {base.name}. To apply it, name the weights "
            f"{USUAL_FILE}; otherwise move them to another folder."
        )
    file = config.with_name(ADAPTER_WEIGHTS)
    if not file.exists() and file.with_suffix(".bin").exists():
        raise WeightsFileError(f"{file.with_suffix('.bin')} is {PICKLE_ADVICE}.")
    return file


def _update(
    config: Mapping[str, Any], tensors: Mapping[str, StoredTensor], module: str, table: bool
) -> LowRankUpdate:
    def for_module(patterns: str, usual: str) -> Any:
        for pattern, value in dict(config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return config.get(usual, 8)

    if not _is_target(config, module):
        raise ValueError("its module is not among the targets")
    rank, alpha = for_module("rank_pattern", "r"), for_module("alpha_pattern", "lora_alpha")
    scale = alpha / (sqrt(rank) if config.get("use_rslora") else rank)
    if not isfinite(scale):
        raise ValueError(f"lora_alpha is {alpha}")
    spelling = "{}.lora_embedding_{}" if table else "{}.lora_{}.weight"
    down, up = (tensors[spelling.format(module, factor)] for factor in "AB")
    return LowRankUpdate(down, up, rank, scale, table)


def _is_target(config: Mapping[str, Any], module: str) -> bool:
    def named(names: Any) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    layers, index = config.get("layers_to_transform"), re.search(r"\.(\d+)\.", module)
    layers = [layers] if isinstance(layers, int) else layers
    if index and layers and int(index[1]) not in layers:
        return False
    targets, excluded = config.get("target_modules") or ".*", config.get("exclude_modules") or []
    return named(targets) and not named(excluded)
