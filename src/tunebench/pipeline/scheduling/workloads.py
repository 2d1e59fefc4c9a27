"""Splits each decoder of a run into one model for each of its workloads."""

from dataclasses import replace
from pathlib import Path

from tunebench.config.settings import ModelSettings, Settings
from tunebench.errors import ConfigError, SourceMissingError
from tunebench.frontends.architectures.llama import generates
from tunebench.frontends.network import Workload
from tunebench.frontends.sources.companions import CONFIG, read_json_object
from tunebench.frontends.sources.formats import suffix_of
from tunebench.frontends.sources.hub import HUB, HubSource
from tunebench.output import say
from tunebench.pipeline.run import Run
from tunebench.pipeline.scheduling.configured import network_of
from tunebench.pipeline.scheduling.gguf_jobs import with_gguf_files

HUB_PATIENCE_S = 3
FLAGS = {"prompt_tokens": "-p", "generated_tokens": "-n", "repetitions": "-r"}


def _hub_says_decoder(source: str) -> bool:
    """Jobs are listed before any weights are fetched, so this asks for the config alone."""
    from huggingface_hub import hf_hub_download

    place = HubSource.parse(source)
    name = Path(place.file or CONFIG).with_name(CONFIG).as_posix()
    try:
        file = hf_hub_download(
            place.repository, name, revision=place.revision, etag_timeout=HUB_PATIENCE_S
        )
        return generates(read_json_object(Path(file)))
    except Exception:  # Whatever it is, the fetch meets it again, and explains it.
        return False


def _is_decoder(model: ModelSettings, download: bool) -> bool:
    if model.prompt_tokens or model.generated_tokens or model.gguf:
        return True  # Its survey refuses a model that is not.
    if suffix_of(model.source) == ".onnx":
        return False
    try:
        network = network_of(model, download)
    except SourceMissingError:
        unfetched = not download and model.source.startswith(HUB)
        return unfetched and model.task == "auto" and _hub_says_decoder(model.source)
    return network.architecture.usual_workload(network.checkpoint).tokens is not None


def _workloads(model: ModelSettings, settings: Settings) -> list[Workload]:
    prompts = model.prompt_tokens or settings.prompt_tokens
    generations = model.generated_tokens or settings.generated_tokens
    workloads = [
        *(Workload(prompt_tokens=count) for count in prompts if count),
        *(Workload(generated_tokens=count) for count in generations if count),
    ]
    if not workloads:
        raise ConfigError(
            f"Model {model.id} has no workload: prompt_tokens (-p) and generated_tokens (-n) are "
            "both 0. Raise one."
        )
    return workloads


def _split(model: ModelSettings, run: Run, download: bool) -> list[ModelSettings]:
    if (found := with_gguf_files(model, run)) is None:
        return []
    model = found
    if (model.sequence_length and not model.gguf) or not _is_decoder(model, download):
        return [model]
    return [replace(model, workload=each.label) for each in _workloads(model, run.settings)]


def _point_out_unused(settings: Settings) -> None:
    given = [f"{key} ({flag})" for key, flag in FLAGS.items() if key in settings.given_keys]
    if given and not any(model.workload for model in settings.models):
        say(f"Ignoring {', '.join(given)}: no model here is tuned as a decoder.")
    given = [key for key in ("batches", "math") if key in settings.given_keys]
    if given and {model.gguf_only for model in settings.models} == {True}:
        say(f"Ignoring {', '.join(given)}: a GGUF file runs at batch 1, in the math that it holds.")


def by_workload(run: Run, download: bool) -> Run:
    models = (each for model in run.settings.models for each in _split(model, run, download))
    settings = replace(run.settings, models=tuple(models))
    _point_out_unused(settings)
    return replace(run, settings=settings)
