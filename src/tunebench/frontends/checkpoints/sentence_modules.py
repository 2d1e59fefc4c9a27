"""Reads the modules that follow the transformer in a sentence-transformers folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebench.errors import (
    ConfigError,
    SourceError,
    SourceMissingError,
    UnknownArchitectureError,
    WeightsFileError,
)
from tunebench.frontends.checkpoints.accounting import Implemented, other_keys, other_values
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.frontends.checkpoints.stored import stored_tensors
from tunebench.frontends.sources.companions import CONFIG, beside, inside, read_json_object
from tunebench.frontends.sources.formats import PICKLE_ADVICE
from tunebench.frontends.sources.sentence_folder import (
    MODEL_CONFIG,
    MODULE_WEIGHTS,
    MODULES,
    TRANSFORMER_CONFIGS,
    listed_modules,
)

FEATURES = "module_input_name", "module_output_name"
KEYS = {
    "Pooling": (
        *("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"),
        *("pooling_mode_cls_token", "pooling_mode_max_tokens", "pooling_mode_mean_tokens"),
        *("pooling_mode_mean_sqrt_len_tokens", "pooling_mode_weightedmean_tokens"),
        "pooling_mode_lasttoken",
    ),
    "Dense": (
        *("in_features", "out_features", "bias", "activation_function", "use_residual"),
        *FEATURES,
    ),
    "LayerNorm": ("dimension",),
    "Normalize": FEATURES,
    "Dropout": ("dropout",),
}
"""The classes that are implemented, and the keys of their configs."""
NEEDED_FILES = {
    "Pooling": (CONFIG,),
    "Dense": (CONFIG, MODULE_WEIGHTS),
    "LayerNorm": (CONFIG, MODULE_WEIGHTS),
}
TRANSFORMER: Implemented = {
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "modality_config": (
        {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    ),
}
FOR_THE_TOKENIZER = (
    *("max_seq_length", "do_lower_case", "query_length", "document_length", "unpad_inputs"),
    *("tokenizer_args", "tokenizer_name_or_path", "processor_kwargs", "processing_kwargs"),
)


@dataclass(frozen=True)
class SentenceModules:
    origin: Path
    modules: tuple[tuple[str, Checkpoint], ...]
    """Each one's class, one of `KEYS`, with its config and tensors."""
    kept_channels: int | None
    """How many of the vector's first channels are given, if not all."""
    files: tuple[OpenFile, ...]
    """All that was read. They belong in the model's identity."""


def read_sentence_modules(weights: Path) -> SentenceModules:
    """Those that follow the transformer with these weights."""
    origin = _modules_file(weights)
    listed, files = listed_modules(origin), [OpenFile(origin)]

    def config_at(path: Path) -> dict[str, Any]:
        if not path.exists():
            return {}
        config = read_json_object(path)
        files.append(OpenFile(path))
        return config

    first, *kinds = (_class_of(name) for name, _ in listed)
    lacking = [first] * (first != "Transformer") + [kind for kind in kinds if kind not in KEYS]
    _refuse(origin, *(f"the module {kind}" for kind in lacking))
    model = config_at(path := origin.with_name(MODEL_CONFIG))
    _refuse(path, *other_values(model, {"model_type": ("SentenceTransformer",)}))
    kept = model.get("truncate_dim")
    if not (kept is None or (type(kept) is int and kept > 0)):
        raise SourceError(f"{path} has truncate_dim: {kept!r}, which is no size. Fetch it again.")
    for path in (beside(weights, name) for name in TRANSFORMER_CONFIGS):
        if transformer := config_at(path):
            _check_transformer(path, transformer)
            break

    modules = []
    for kind, (_, name) in zip(kinds, listed[1:], strict=True):
        folder = inside(origin.parent, name, origin) if name else origin.parent
        needed = NEEDED_FILES.get(kind, ())
        for each in needed:
            _require_file(folder / each, origin)
        config = config_at(folder / CONFIG) if name or needed else {}
        _refuse(folder / CONFIG, *other_keys(config, KEYS[kind]))
        tensors = stored_tensors(folder / MODULE_WEIGHTS) if MODULE_WEIGHTS in needed else {}
        files += {tensor.file for tensor in tensors.values()}
        modules.append((kind, Checkpoint(str(folder), config, tensors)))
    return SentenceModules(origin, tuple(modules), kept, tuple(files))


def _modules_file(weights: Path) -> Path:
    """Early versions kept the transformer in a folder of its own, such as `0_Transformer`."""
    folder = weights.absolute().parent
    for path, own in (beside(weights, MODULES), ""), (folder.parent / MODULES, folder.name):
        if path.exists() and Path(listed_modules(path)[0][1]) == Path(own):
            return path
    raise ConfigError(
        f"No {MODULES} says how this model gives a sentence's vector. Name a folder that "
        "sentence-transformers saved, or use the task features and pool its output."
    )


def _class_of(name: str) -> str:
    """The library has moved its classes among its packages. Any other's name stays whole."""
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else repr(name)


def _check_transformer(path: Path, config: Mapping[str, Any]) -> None:
    """Its other keys, such as `config_args`, change the model that transformers loads."""
    ignored = {"trust_remote_code": True}, {"trust_remote_code": False}
    acted_on = {key: value for key, value in config.items() if value not in ignored}
    others = other_keys(acted_on, (*TRANSFORMER, *FOR_THE_TOKENIZER))
    _refuse(path, *other_values(config, TRANSFORMER), *others)


def _require_file(path: Path, named_by: Path) -> None:
    if path.exists():
        return
    if path.name == MODULE_WEIGHTS and (pickle := path.with_name("pytorch_model.bin")).exists():
        raise WeightsFileError(f"{pickle} is {PICKLE_ADVICE}.")
    raise SourceMissingError(
        f"{path} does not exist, and {named_by.name} needs it. Copy the whole folder. Weights that "
        "were published only as a pickle must be saved as safetensors."
    )


def _refuse(path: Path, *lacking: str) -> None:
    if lacking:
        raise UnknownArchitectureError(
            f"{path} uses {' and '.join(lacking)}, which is not implemented. The task features "
            "gives the last hidden state."
        )
