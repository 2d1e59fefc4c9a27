"""Gets a run's models ready to schedule: downloads what must come first, and splits by workload."""

from dataclasses import replace

from tunebench.engines import is_self_timed
from tunebench.errors import ConfigError, SourceMissingError
from tunebench.frontends import fetch
from tunebench.frontends.architectures.decoder import generates
from tunebench.frontends.sources import Source
from tunebench.frontends.sources.hub import config_on_the_hub
from tunebench.output import say
from tunebench.pipeline.run import Run, RunModel
from tunebench.pipeline.scheduling.sizes import by_size

FLAGS = {"prompt_tokens": "-p", "generated_tokens": "-n", "depth": "-d", "repetitions": "-r"}


def _is_decoder(model: RunModel) -> bool:
    asked = model.settings
    if asked.prompt_tokens or asked.generated_tokens or asked.depth or model.gguf_files:
        return True  # Opening it refuses a model that is not.
    if model.source.format == "onnx":
        return False
    try:
        network = model.network()
    except SourceMissingError:
        may_be = model.source.awaits_download and asked.task == "auto"
        # Jobs are listed before any weights are fetched.
        return may_be and generates(config_on_the_hub(model.source.name))
    return network.architecture.usual_workload(network.checkpoint).tokens is not None


def _by_workload(model: RunModel, run: Run) -> list[RunModel]:
    if (model.settings.sequence_length and not model.gguf_files) or not _is_decoder(model):
        return by_size(model, run)
    if model.sizes[1:]:
        raise ConfigError(
            f"Model {model.id} is tuned as a decoder, whose sizes are prompt_tokens (-p) and "
            "generated_tokens (-n). List those instead."
        )
    prompts = model.settings.prompt_tokens or run.settings.prompt_tokens
    generations = model.settings.generated_tokens or run.settings.generated_tokens
    labels = [f"pp{n}" for n in prompts if n] + [f"tg{n}" for n in generations if n]
    if not labels:
        raise ConfigError(
            f"Model {model.id} has no workload: prompt_tokens (-p) and generated_tokens (-n) are "
            "both 0. Raise one."
        )
    depths = [f"-d{n}" if n else "" for n in model.settings.depth or run.settings.depth]
    return [replace(model, workload=label + depth) for depth in depths for label in labels]


def downloaded(source: Source, announce: bool = True) -> Source:
    if source.awaits_download and announce:
        say(f"Fetching {source.name}")
    return fetch(source.name) if source.awaits_download else source


def skip_absent(model: RunModel, run: Run, cause: object, part: str = "") -> None:
    """Says that the model is skipped, or refuses to go on without `skip_missing`."""
    if not run.settings.skip_missing:
        advice = " To tune the others, pass --skip-missing." * (len(run.settings.ids) > 1)
        raise SourceMissingError(f"Model {model.id}: {cause}{advice}")
    say(f"Skipping {part}{model.full_name}: {cause}")


def _with_files(model: RunModel, run: Run) -> RunModel:
    """A GGUF file's jobs are named for what it holds, and a cluster's nodes may have no network.

    Several sizes are checked before any work. Any other download is left to the `fetch` rule.
    """
    used = any(is_self_timed(name) for local in run.local_hosts for name in local.environments)
    twins = [downloaded(twin) for twin in model.twins if used]
    for twin in twins:
        if twin.missing:
            skip_absent(model, run, twin.missing, "a GGUF twin of ")
    needed_now = model.is_gguf or run.on_a_cluster or model.sizes[1:]
    source = downloaded(model.source) if needed_now else model.source
    return replace(model, source=source, twins=tuple(twin for twin in twins if twin.file))


def _point_out_unused(models: list[RunModel], run: Run) -> None:
    keys = run.settings.given_keys
    given = [f"{key} ({flag})" for key, flag in FLAGS.items() if key in keys]
    if given and not any(model.tokens for model in models):
        say(f"Ignoring {', '.join(given)}: no model here is tuned as a decoder.")
    given = [key for key in ("batches", "math") if key in keys]
    planned = any(local.makes_plans for local in run.local_hosts)
    if given and all(x.why_only_peers if planned else x.is_gguf for x in models):
        say(f"Ignoring {', '.join(given)}: a peer runs a GGUF file at batch 1, in its own math.")


def models_to_schedule(run: Run) -> tuple[RunModel, ...]:
    models = [each for model in run.models for each in _by_workload(_with_files(model, run), run)]
    _point_out_unused(models, run)
    return tuple(models)
