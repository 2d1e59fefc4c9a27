"""Reads a config as people write it, checks it against the schema, and resolves its paths."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import jsonschema
import msgspec

from tunebench.config.file import Config, absolute_path, read_config_file
from tunebench.config.settings import Budget, Settings
from tunebench.config.spelling import tidy
from tunebench.config.suite import config_of_suite, is_suite
from tunebench.devices.identity import usable_cores
from tunebench.devices.tiers import parse_tier
from tunebench.errors import ConfigError, LibraryForbiddenError
from tunebench.files import workflow_folder
from tunebench.frontends.sources import is_path, short_name
from tunebench.frontends.sources.speaker_folder import SPEAKER_MODELS, speaker_sources
from tunebench.names import id_from
from tunebench.plugin_loader import installed_plugins

__all__ = ["Config", "read_config_file", "schema", "settings_from", "with_absolute_paths"]

OTHER_TOOLS_KEYS = {"precision": "math", "dtype": "math", "path": "source", "gpu": "device"}
POLICY_KEYS = {"driver_only", "include_library"}
NAME_RULE = "may hold only letters, digits, '.', '_' and '-', and must start with a letter or digit"


@cache
def schema() -> Config:
    return read_config_file(workflow_folder() / "workflow/schemas/config.schema.yaml")


def _hint(unknown: str, known: Iterable[str], place: str) -> str:
    word = unknown.lower().replace("-", "_")
    of_a_model = schema()["properties"]["models"]["items"]["properties"]
    if word not in known and word in (schema()["properties"] if place else of_a_model):
        return f"It belongs {'at the top level' if place else 'in an entry of `models`'}."
    close = difflib.get_close_matches(OTHER_TOOLS_KEYS.get(word, word), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else "config/README.md lists the keys."


def _problem(error: jsonschema.ValidationError) -> str:
    rule: Any = error.validator_value
    if error.validator == "pattern":
        return f"{error.instance!r} {NAME_RULE}"
    if error.validator == "type" and "string" in rule and isinstance(error.instance, int | float):
        key = next(part for part in reversed(error.absolute_path) if isinstance(part, str))
        return (
            f"it was read as {error.instance!r}, and a name or a path is wanted. Put it in quotes: "
            f"""`{key}: "007"` in a file, or `--config '{key}=!!str 007'` for Snakemake"""
        )
    if error.validator == "enum":
        return f"{error.instance!r} is not one of {', '.join(filter(None, rule))}"
    return error.message.replace(", 'null'", "")  # Nobody means to write that.


def _validate(config: Config) -> None:
    error = next(jsonschema.Draft202012Validator(schema()).iter_errors(config), None)
    if error is None:
        return
    while error.context:  # Of the alternatives, the first is the usual one.
        error = error.context[0]
    place = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.absolute_path
    )[1:]
    if error.validator == "additionalProperties":
        rule: Any = error.schema
        unknown = next(key for key in error.instance if key not in rule["properties"])
        hint = _hint(unknown, rule["properties"], place)
        raise ConfigError(f"Unknown config key {unknown!r}{place and f' in {place}'}. {hint}")
    raise ConfigError(f"Config key {place}: {_problem(error)}.")


def with_absolute_paths(raw: Mapping[str, Any], base: Path | None) -> Config:
    """The config, tidied and checked. `base` is the folder of its file."""
    defaults = {key: rule.get("default") for key, rule in schema()["properties"].items()}
    raw = config_of_suite(raw, base, defaults) if is_suite(raw) else raw
    # A key with nothing after it is as good as absent, unless null is what it usually is.
    config = tidy({k: v for k, v in raw.items() if v is not None or defaults.get(k) is None})
    _validate(config)
    for model in config.get("models", ()):
        if is_path(model["source"]):
            model["source"] = absolute_path(model["source"], base)
        if "samples" in model:
            model["samples"] = absolute_path(model["samples"], base)
        if "gguf" in model:
            model["gguf"] = [absolute_path(x, base) if is_path(x) else x for x in model["gguf"]]
    if "/" in (config.get("llama_bench") or ""):  # A bare name is sought on the PATH.
        config["llama_bench"] = absolute_path(config["llama_bench"], base)
    if "plugins" in config:
        config["plugins"] = [
            absolute_path(spec, base) if spec.endswith(".py") else spec
            for spec in config["plugins"]
        ]
    for key in ("models_dir", "results", "output"):
        if config.get(key):
            # A trailing slash says that the output is a folder.
            config[key] = absolute_path(config[key], base) + "/" * config[key].endswith("/")
    return config


def _repeated(names: list[str]) -> list[str]:
    counts = Counter(name.lower() for name in names)  # Some file systems ignore case.
    return [name for name in names if counts[name.lower()] > 1]


def _models(config: Config) -> list[Config]:
    models: list[Config] = config.get("models", [])
    if config["models_dir"]:
        folder = Path(config["models_dir"])
        if not (folder.is_dir() or config["skip_missing"]):
            raise ConfigError(f"There is no folder {folder}. Name that of the speaker models.")
        found = speaker_sources(folder)
        models += [
            {"id": n, "source": str(found[n]), "usual_math": SPEAKER_MODELS[n].math} for n in found
        ]
    for model in models:
        model["id_given"] = "id" in model
        model.setdefault("id", id_from(short_name(model["source"])))
        model["dimensions"] = sorted(model.get("dimensions", {}).items())
        if model["id"] in SPEAKER_MODELS and config[f"{model['id']}_math"] != "auto":
            model["math"] = config[f"{model['id']}_math"]

    ids = [model["id"] for model in models]
    if twice := _repeated(ids):
        raise ConfigError(
            f"Two models have the id {twice[0]!r}, letter case aside. Give each its own `id` in a "
            "config file."
        )
    if unknown := [name for name in config["id"] if name not in ids]:
        raise ConfigError(f"No model has the id {unknown[0]!r}. Choose from {', '.join(ids)}.")
    return [model for model in models if model["id"] in (config["id"] or ids)]


def _check_targets(targets: list[Config]) -> None:
    if twice := _repeated([target["name"] for target in targets]):
        raise ConfigError(f"Two targets have the name {twice[0]!r}. Give each its own.")


def _driver_only(given: Config) -> bool:
    driver_only: bool = given.get("driver_only", not given.get("include_library", True))
    if driver_only == given.get("include_library"):
        raise ConfigError("driver_only and include_library contradict each other. Set only one.")
    lists = (each.get("backends", ()) for each in (given, *given.get("targets", ())))
    if driver_only and any("library" in backends for backends in lists):
        raise LibraryForbiddenError(
            "The library backend was asked for under driver-only, which forbids cuDNN and cuBLAS. "
            "Drop that backend, or pass --include-library."
        )
    return driver_only


def settings_from(raw: Mapping[str, Any], base: Path | None = None) -> Settings:
    """What `raw` leaves out comes from config/config.yaml, and then from the schema."""
    usual = workflow_folder() / "config/config.yaml"
    given, defaults = (
        with_absolute_paths(raw, base),
        with_absolute_paths(read_config_file(usual), usual.parent),
    )
    if given.get("models_dir"):
        defaults.pop("models", None)
    if given.keys() & POLICY_KEYS:
        defaults = {key: value for key, value in defaults.items() if key not in POLICY_KEYS}
    given_keys = sorted(key for key, value in given.items() if value not in (None, "auto"))
    given = defaults | given
    config = {
        key: rule.get("default") for key, rule in schema()["properties"].items() if key != "models"
    } | given
    _check_targets(config["targets"])
    if config["tier"] != "auto":
        parse_tier(config["tier"])
    plugins = list(dict.fromkeys([*config["plugins"], *installed_plugins()]))
    config |= {
        "plugins": plugins,
        "given_keys": given_keys,
        "models": _models(config),
        "driver_only": _driver_only(given),
        "budget": {field.name: config[field.name] for field in fields(Budget)},
        "threads": usable_cores() if config["threads"] == "auto" else config["threads"],
        "results": absolute_path(config["results"], None),
    }
    try:
        return msgspec.convert(config, Settings, strict=False)
    except msgspec.ValidationError as error:  # The schema takes 1e300 for an integer.
        raise ConfigError(f"A number in the config is out of range: {error}.") from error
