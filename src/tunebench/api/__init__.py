"""`tunebench.tune`."""

import os
import sys
from typing import Any

from tunebench.api.one_model import as_arguments, config_for, sized_for, tune_and_load
from tunebench.config.reader import Config, settings_from
from tunebench.errors import ConfigError, LibraryMissingError
from tunebench.frontends import open_network
from tunebench.frontends.pytorch.libraries import FOR_EXPORTS, INSTALL, absent
from tunebench.runtime.arguments import input_shapes
from tunebench.runtime.model import Model


def tune(
    source: Any, example_inputs: Any = None, *, profile: str | None = None, **settings: Any
) -> Any:
    """Tune a source or a `torch.nn.Module`, and return it loaded. What is current is not measured.

    `example_inputs` is what the model is called with: a tensor, a tuple of arguments, or a dict of
    them by name. It sets the sizes and the batch to tune. A module needs it.
    `settings` are config keys, such as `math="fp16"`. `profile` is Snakemake's, such as `slurm`.

    A source gives a `Model`. A module gives one that takes the module's arguments, and returns the
    same tuple, dict or model output.
    """
    if isinstance(source, str | os.PathLike):
        return _tune_source(os.fspath(source), example_inputs, profile, settings)
    if not ((torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module)):
        raise ConfigError(
            "tunebench.tune takes a source's name or a torch.nn.Module, not a "
            f"{type(source).__name__}."
        )
    if lacking := absent(*FOR_EXPORTS):
        raise LibraryMissingError(f"A module needs the `torch` extra, for {lacking}. {INSTALL}")
    if example_inputs is None:
        raise ConfigError("A module needs example_inputs, as in tunebench.tune(module, images).")
    from tunebench.api.modules import tune_module

    return tune_module(source, example_inputs, profile, settings)


def _tune_source(source: str, example_inputs: Any, profile: str | None, settings: Config) -> Model:
    config = config_for(source, settings)
    if example_inputs is not None:
        (model,) = settings_from(config).models
        network = open_network(model.source, task=model.task, architecture=model.architecture)
        shapes = input_shapes(network.input_names, *as_arguments(example_inputs))
        config = config_for(source, sized_for(network, shapes, settings))
    return tune_and_load(config, profile)
