"""Runs the workflow for one model from Python, and loads the plan."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

from tunebench.config.flags import config_from_flags
from tunebench.config.reader import Config, settings_from
from tunebench.config.settings import Settings
from tunebench.devices.cards import cards_in_use
from tunebench.errors import ConfigError
from tunebench.frontends.network import Network
from tunebench.ir.ops import Shape
from tunebench.ir.precision import EIGHT_BIT, MATHS, Math
from tunebench.pipeline.launch.launcher import run_workflow
from tunebench.runtime.loading import load
from tunebench.runtime.model import Model

NOT_FOR_ONE_MODEL = "models", "models_dir", "source", "dry_run"
SIZES = {"sequence_length", "image_size", "dimensions", "prompt_tokens"}


def as_arguments(example_inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return example_inputs if type(example_inputs) in (tuple, list) else (example_inputs,), {}


def sized_for(network: Network, shapes: Sequence[Shape], settings: Config) -> Config:
    """`settings`, with the example's sizes and batch wherever they set none."""
    workload = network.workload_of(shapes)
    sizes = {
        "sequence_length": workload.sequence_length,
        # A config has only square images, and others borrow the picks of the nearest.
        "image_size": workload.image_size and round(sqrt(workload.extent)),
        "dimensions": dict(workload.dimensions),
        "prompt_tokens": workload.prompt_tokens,
    }
    own = {} if SIZES & settings.keys() else {key: size for key, size in sizes.items() if size}
    rows = network.graph(workload).inputs[0].rows
    return {"batches": max(1, (*shapes[0], 1)[0] // rows)} | own | settings


def config_for(source: str, settings: Config) -> Config:
    if refused := [key for key in NOT_FOR_ONE_MODEL if key in settings]:
        raise ConfigError(
            f"tunebench.tune tunes one model and loads its plan, so it takes no {refused[0]}. For "
            "that, use the command `tunebench tune`."
        )
    return config_from_flags(None, [source], settings)


def _math_to_load(settings: Settings) -> Math | None:
    """None leaves it to the plan, which may also hold other precisions from earlier tunes."""
    if settings.math == "auto":
        return None
    math, budget = min(settings.math, key=MATHS.index), settings.budget
    # Only a limit on accuracy can choose 8 bits.
    budget_chooses = budget.accuracy_limits if math in EIGHT_BIT else any(vars(budget).values())
    return None if budget_chooses else math


def tune_and_load(config: Config, profile: str | None) -> Model:
    settings = settings_from(config)
    (model,) = settings.models
    run_workflow(config, profile, caller_cards=cards_in_use())
    on_cpu = settings.backends != "auto" and not {"cuda", "library"} & set(settings.backends)
    return load(
        model.source,
        settings.results,
        backend="cpu" if on_cpu and "cpu" in settings.backends else None,
        math=_math_to_load(settings),
        id=model.id,
        driver_only=settings.driver_only,
        device=None if settings.device == "auto" else settings.device,
        plugins=settings.plugins,
        task=model.task,
        architecture=model.architecture,
    )
