"""From a source (the Hub, a path, a built-in name) to a graph with checked weights."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

from tunebench.errors import ConfigError, SourceError, UnknownArchitectureError
from tunebench.frontends.architectures import (
    bert,
    llama,
    resnet,
    speaker_embedding,
    speaker_segmentation,
    vit,
)
from tunebench.frontends.architectures.sentence_embedding import with_sentence_vector
from tunebench.frontends.checkpoints.checkpoint import Checkpoint, SeededCheckpoint, read_checkpoint
from tunebench.frontends.checkpoints.sentence_modules import read_sentence_modules
from tunebench.frontends.network import Architecture, Network, Task
from tunebench.frontends.sources import Source, resolve

ARCHITECTURES: tuple[Architecture, ...] = (
    speaker_segmentation.ARCHITECTURE,
    speaker_embedding.ARCHITECTURE,
    bert.ARCHITECTURE,
    llama.ARCHITECTURE,
    vit.ARCHITECTURE,
    resnet.ARCHITECTURE,
)


def open_network(
    source: Source | str, *, task: Task = "auto", architecture: str | None = None
) -> Network:
    """Recognise the architecture of a source. Its tensors are checked as graphs are built.

    `architecture` says what a checkpoint with no config.json is, such as `resnet50`.
    """
    if task not in get_args(Task):
        raise ConfigError(f"Unknown task {task!r}. Choose from {', '.join(get_args(Task))}.")
    if not (architecture is None or (isinstance(architecture, str) and architecture)):
        raise ConfigError(f"architecture is a name such as resnet50, not {architecture!r}.")
    source = resolve(source) if isinstance(source, str) else source
    if source.builtin is not None:
        return _as_asked(*_builtin(source), task, architecture)
    path = source.path
    if source.format == "gguf":
        raise SourceError(
            f"{source.name} is a GGUF file, which only the llama-cpp backend of `tunebench tune` "
            "runs. Name the model's safetensors weights instead."
        )
    if source.format == "onnx":
        from tunebench.frontends.onnx import OnnxNetwork  # The onnx package is slow to import.

        if architecture or task != "auto":
            setting = "architecture" if architecture else "task"
            raise ConfigError(
                f"{source.name} is an ONNX file, which defines its own output. Remove `{setting}`."
            )
        return OnnxNetwork(path)
    checkpoint = read_checkpoint(path)
    return _as_asked(_recognise(checkpoint), checkpoint, task, architecture)


def _as_asked(
    found: Architecture, checkpoint: Checkpoint, task: Task, named: str | None
) -> Network:
    if task != "auto" and not found.has_features:
        raise ConfigError(
            f"{checkpoint.origin} is a {found.name} model, which has one task. Remove `task`."
        )
    checkpoint.with_head = task == "auto"
    config = checkpoint.config
    if found is resnet.ARCHITECTURE and named and not config.get("architecture"):
        checkpoint.config = {**config, "architecture": named}
    elif named not in (None, found.name, config.get("model_type"), config.get("architecture")):
        said = config.get("architecture") or config.get("model_type") or found.name
        raise ConfigError(
            f"{checkpoint.origin} says that it is a {said} model, not {named}. Remove "
            "`architecture` (--architecture), which is for a ResNet with no config.json."
        )
    return Network(
        _embedding(found, checkpoint) if task == "embedding" else found, checkpoint, task
    )


def _embedding(encoder: Architecture, checkpoint: Checkpoint) -> Architecture:
    """The encoder, followed by the modules of its sentence-transformers folder."""
    modules, build = read_sentence_modules(Path(checkpoint.origin)), encoder.build
    assert build
    checkpoint.task_files = modules.files
    return replace(encoder, build=lambda *given: with_sentence_vector(build(*given), modules))


def _builtin(source: Source) -> tuple[Architecture, Checkpoint]:
    name = source.builtin or ""
    for architecture in ARCHITECTURES:
        if name in architecture.builtins:
            return architecture, SeededCheckpoint(source.name, architecture.builtins[name])
    names = ", ".join(name for each in ARCHITECTURES for name in each.builtins)
    raise ConfigError(f"There is no {source.name}. The built-in models are {names}.")


def _recognise(checkpoint: Checkpoint) -> Architecture:
    for architecture in ARCHITECTURES:
        if architecture.recognises(checkpoint):
            return architecture
    layers = "encoder.layer.0.", "layers.0.self_attn"
    if not checkpoint.config and any(each in name for name in checkpoint.names for each in layers):
        raise SourceError(
            f"{checkpoint.origin} looks like a transformer, which needs its config.json. "
            "Put that file beside the weights."
        )
    kind = checkpoint.config.get("model_type") or checkpoint.config.get("architecture")
    found = f"a {kind!r} model" if kind else f"tensors such as {sorted(checkpoint.names)[:3]}"
    known = ", ".join(architecture.name for architecture in ARCHITECTURES)
    raise UnknownArchitectureError(
        f"{checkpoint.origin} holds {found}. The implemented architectures are {known}."
    )
