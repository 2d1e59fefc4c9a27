"""From a source (the Hub, a path, a built-in name) to a graph with checked weights."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

from tunebench.errors import ConfigError, SourceError, TunebenchError, UnknownArchitectureError
from tunebench.frontends.architectures import (
    bert,
    decoder,
    resnet,
    speaker_embedding,
    speaker_segmentation,
    vit,
)
from tunebench.frontends.architectures.sentence_embedding import with_sentence_vector
from tunebench.frontends.checkpoints.checkpoint import Checkpoint, SeededCheckpoint, read_checkpoint
from tunebench.frontends.checkpoints.sentence_modules import read_sentence_modules
from tunebench.frontends.gguf_checkpoint import GgufCheckpoint
from tunebench.frontends.gguf_file import read_gguf
from tunebench.frontends.network import Architecture, Network, Task
from tunebench.frontends.pytorch.libraries import EXTRA, absent, library_of, require_libraries
from tunebench.frontends.sources import Source, resolve
from tunebench.frontends.sources.hub import HUB, config_on_the_hub

ARCHITECTURES: tuple[Architecture, ...] = (
    speaker_segmentation.ARCHITECTURE,
    speaker_embedding.ARCHITECTURE,
    bert.ARCHITECTURE,
    decoder.CAUSAL,
    decoder.BIDIRECTIONAL,
    vit.ARCHITECTURE,
    resnet.ARCHITECTURE,
)


def fetch(name: str) -> Source:
    """Downloads a source, unless its config shows that it could not be opened here."""
    source = resolve(name, download=False)
    if not name.startswith(HUB):
        return source
    if source.awaits_download and absent(*EXTRA) and (config := config_on_the_hub(name)):
        described = SeededCheckpoint(name, config)
        described.with_head = False  # Then it is refused under every task.
        if why := _why_exported(described, "features"):
            require_libraries(config, why)
    return resolve(name)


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
    source = fetch(source) if isinstance(source, str) else source
    if source.builtin is not None:
        found, seeded = _builtin(source)
        return _own(found, _as_asked(seeded, found, task, architecture), task)
    path = source.path
    if source.format == "gguf":
        return _from_gguf(GgufCheckpoint(read_gguf(path)), task, architecture)
    if source.format == "onnx":
        if architecture or task != "auto":
            setting = "architecture" if architecture else "task"
            raise ConfigError(
                f"{source.name} is an ONNX file, which defines its own output. Remove `{setting}`."
            )
        from tunebench.frontends.pytorch.network import open_onnx  # onnx is slow to import.

        return open_onnx(path)
    checkpoint = read_checkpoint(path)
    own = recognise(checkpoint)
    if why := _why_exported(_as_asked(checkpoint, own, task, architecture), task):
        from tunebench.frontends.pytorch.exported_checkpoints import exported_network

        return exported_network(checkpoint, task, why)
    if not own:
        raise _unrecognised(checkpoint)
    return _own(own, checkpoint, task)


def recognise(checkpoint: Checkpoint) -> Architecture | None:
    return next((each for each in ARCHITECTURES if each.recognises(checkpoint)), None)


def _as_asked(
    checkpoint: Checkpoint, found: Architecture | None, task: Task, named: str | None
) -> Checkpoint:
    if found and task != "auto" and not found.has_features:
        raise ConfigError(
            f"{checkpoint.origin} is a {found.name} model, which has one task. Remove `task`."
        )
    checkpoint.with_head = task == "auto"
    config = checkpoint.config
    said = [config.get("architecture"), config.get("model_type"), found and found.name]
    if named and not config.get("architecture") and (found is resnet.ARCHITECTURE or not any(said)):
        checkpoint.config = {**config, "architecture": named}
    elif named and named not in said:
        raise ConfigError(
            f"{checkpoint.origin} says that it is a {next(filter(None, said))} model, not {named}. "
            "Remove `architecture` (--architecture), which is for a checkpoint with no config.json."
        )
    return checkpoint


def _why_exported(checkpoint: Checkpoint, task: Task) -> str | None:
    """What keeps our own architectures from running it, if upstream's module can."""
    config, found = checkpoint.config, recognise(checkpoint)
    is_decoder = found is decoder.CAUSAL
    # An export could not generate, and would be a poor stand-in for a decoder of ours.
    if not library_of(config) or (task != "embedding" and decoder.generates(config)):
        return None
    checkpoint.require({})  # Code of its own and quantised weights are refused either way.
    if not found:
        return str(_unrecognised(checkpoint))
    if is_decoder and task == "embedding":
        return f"{checkpoint.origin} is a decoder, and ours take no attention_mask to pool by."
    try:
        assert found.build
        found.build(checkpoint, found.usual_workload(checkpoint))
    except UnknownArchitectureError as error:
        return str(error)
    except TunebenchError:
        pass  # It may come from these sizes. If not, it is raised again.
    return None


def _own(found: Architecture, checkpoint: Checkpoint, task: Task) -> Network:
    if task == "embedding":
        return Network(_embedding(found, checkpoint), checkpoint, task)
    config = checkpoint.config
    # timm has no module for a ResNet of just any depth and width.
    has_upstream = library_of(config) and config.get("architecture") != found.name
    return Network(found, checkpoint, task, checkpoint if has_upstream else None)


def _from_gguf(checkpoint: Checkpoint, task: Task, named: str | None) -> Network:
    if task == "embedding":
        raise ConfigError(
            f"{checkpoint.origin} is a GGUF file, which has no sentence-transformers modules. "
            "`task` features gives the last hidden state."
        )
    if not (found := recognise(checkpoint)):
        raise _unrecognised(checkpoint)
    return Network(found, _as_asked(checkpoint, found, task, named), task)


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


def _unrecognised(checkpoint: Checkpoint) -> SourceError:
    layers = "encoder.layer.0.", "layers.0.self_attn"
    if not checkpoint.config and any(each in name for name in checkpoint.names for each in layers):
        return SourceError(
            f"{checkpoint.origin} looks like a transformer, which needs its config.json. "
            "Put that file beside the weights."
        )
    known = ", ".join(architecture.name for architecture in ARCHITECTURES)
    if kind := checkpoint.config.get("model_type") or checkpoint.config.get("architecture"):
        return UnknownArchitectureError(
            f"{checkpoint.origin} holds a {kind!r} model. Our own architectures are {known}."
        )
    return UnknownArchitectureError(
        f"{checkpoint.origin} holds tensors such as {sorted(checkpoint.names)[:3]}, and no "
        f"config.json says what they are. Our own architectures are {known}. Name one of timm's "
        "with `architecture`, or build the module and pass it to tunebench.tune."
    )
