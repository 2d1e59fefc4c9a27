"""Reads a config as people write it, checks it against the schema, and resolves its paths."""

import difflib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import jsonschema
import msgspec
import yaml

from tunebench.devices.tiers import parse_tier
from tunebench.errors import ConfigError, LibraryForbiddenError
from tunebench.files import workflow_folder
from tunebench.graph.precision import MATH_ALIASES
from tunebench.host.identity import usable_cores
from tunebench.models.sources import is_path, short_name
from tunebench.models.speaker_folder import SPEAKER_MODELS, speaker_sources
from tunebench.registry import check_backends, installed_plugins
from tunebench.settings import Budget, Settings

Config = dict[str, Any]

MATH_KEYS = {"math", "segmentation_math", "embedding_math"}
TOKEN_KEYS = {"prompt_tokens", "generated_tokens"}
LIST_KEYS = {"models", "targets", "plugins", "id", "backends", "batches", *MATH_KEYS, *TOKEN_KEYS}
WORD_KEYS = {"backends", "tier", "cache", "batches", "threads", "device", "objective", *MATH_KEYS}
NUMBER_KEYS = {
    *TOKEN_KEYS,
    "repetitions",
    "batches",
    "sequence_length",
    "image_size",
    "device",
    "threads",
    "candidates",
    "time_budget",
    "cpus",
    "max_memory_mb",
    "max_minutes",
    "jobs_per_submission",
    "energy_seconds",
    "max_latency_ms",
    "max_memory_mib",
    "max_error",
    "timeout",
    "max_load",
    "max_wait",
}
FLAG_KEYS = {
    "driver_only",
    "include_library",
    "fit_host",
    "skip_missing",
    "remeasure",
    "dry_run",
    "max_autotune",
    "ceilings",
}
POLICY_KEYS = {"driver_only", "include_library"}
NAME_RULE = "may hold only letters, digits, '.', '_' and '-', and must start with a letter or digit"


def read_config_file(path: Path) -> Config:
    """YAML or JSON, in UTF-8 or UTF-16."""
    try:
        raw = path.read_bytes()
        try:
            content = json.loads(raw)  # First, since YAML forbids the tabs that JSON may have.
        except ValueError:
            content = yaml.safe_load(raw)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. Check the path."
        ) from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise ConfigError(f"{path} must hold `key: value` pairs. config/README.md shows them.")
    return content or {}


@cache
def schema() -> Config:
    return read_config_file(workflow_folder() / "workflow/schemas/config.schema.yaml")


def _tidy_value(key: str, value: Any) -> Any:
    if key == "models":
        entry = {"source": value} if isinstance(value, str) else value
        return _tidy(entry, LIST_KEYS - {"id"}) if isinstance(entry, Mapping) else entry
    if key == "dimensions" and isinstance(value, Mapping):
        return {str(name): _tidy_value("batches", size) for name, size in value.items()}
    if key == "targets":
        return _tidy(value) if isinstance(value, Mapping) else value
    if (
        key in ("id", "label", "name", "partition", "account", "constraint", "gpu_type")
        and type(value) is int
    ):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # Which the schema then refuses.
    if not isinstance(value, str):
        return value
    value = value.strip().lower() if key in WORD_KEYS else value
    if key in NUMBER_KEYS and re.fullmatch(r"\s*\d+(\.\d*)?([eE][-+]?\d\d?)?\s*", value):
        return int(value) if value.strip().isdecimal() else float(value)
    if key in FLAG_KEYS:
        return {"true": True, "false": False}.get(value.lower(), value)
    return MATH_ALIASES.get(value, value) if key in MATH_KEYS else value


def _tidy(config: Mapping[Any, Any], list_keys: set[str] = LIST_KEYS) -> Config:
    """Take `FP16`, `float16`, `"8"` and a lone value for a list as they were meant."""
    tidy: Config = {}
    for key, value in config.items():
        if key in list_keys and isinstance(value, list):
            items = [_tidy_value(key, item) for item in value]
            tidy[key] = (
                items
                if key in ("models", "targets")
                else [x for i, x in enumerate(items) if x not in items[:i]]
            )
        else:
            tidy[key] = _tidy_value(key, value)
            if key in list_keys and tidy[key] is not None and (key == "id" or tidy[key] != "auto"):
                tidy[key] = [tidy[key]]
    return {
        str(key): "auto" if value == ["auto"] and key != "id" else value
        for key, value in tidy.items()
    }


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
        close = difflib.get_close_matches(unknown, rule["properties"], n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "config/README.md lists the keys."
        raise ConfigError(f"Unknown config key {unknown!r}{place and f' in {place}'}. {hint}")
    problem = f"{error.instance!r} {NAME_RULE}" if error.validator == "pattern" else error.message
    raise ConfigError(f"Config key {place}: {problem}.")


def _locate(text: str, base: Path | None) -> str:
    """Relative to the config file where it exists there, and else to the working folder."""
    path = Path(text).expanduser()
    return str((base / path if base and (base / path).exists() else path).absolute())


def with_absolute_paths(raw: Mapping[str, Any], base: Path | None) -> Config:
    """The config, tidied and checked. `base` is the folder of its file."""
    config = _tidy(raw)
    _validate(config)
    for model in config.get("models", ()):
        if is_path(model["source"]):
            model["source"] = _locate(model["source"], base)
        if "samples" in model:
            model["samples"] = _locate(model["samples"], base)
    if "plugins" in config:
        config["plugins"] = [
            _locate(spec, base) if spec.endswith(".py") else spec for spec in config["plugins"]
        ]
    for key, folder in (("models_dir", base), ("results", None), ("output", None)):
        if config.get(key):
            # A trailing slash says that the output is a folder.
            config[key] = _locate(config[key], folder) + "/" * config[key].endswith("/")
    return config


def _id_from(source: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", short_name(source)).strip("._-")[:100] or "model"


def _models(config: Config) -> list[Config]:
    models: list[Config] = config.get("models", [])
    if config["models_dir"]:
        found = speaker_sources(Path(config["models_dir"]))
        models += [
            {"id": n, "source": str(found[n]), "usual_math": SPEAKER_MODELS[n].math} for n in found
        ]
    for model in models:
        model.setdefault("id", _id_from(model["source"]))
        model["dimensions"] = sorted(model.get("dimensions", {}).items())
        if model["id"] in SPEAKER_MODELS and config[f"{model['id']}_math"] != "auto":
            model["math"] = config[f"{model['id']}_math"]

    ids = [model["id"] for model in models]
    folded = [name.lower() for name in ids]  # Some file systems ignore case.
    if twice := [name for name in ids if folded.count(name.lower()) > 1]:
        raise ConfigError(
            f"Two models have the id {twice[0]!r}. Give each its own `id` in a config file."
        )
    if unknown := [name for name in config["id"] if name not in ids]:
        raise ConfigError(f"No model has the id {unknown[0]!r}. Choose from {', '.join(ids)}.")
    return [model for model in models if model["id"] in (config["id"] or ids)]


def _check_targets(targets: list[Config]) -> None:
    names = [target["name"].lower() for target in targets]
    if twice := [name for name in names if names.count(name) > 1]:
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
    given = defaults | given
    config = {
        key: rule.get("default") for key, rule in schema()["properties"].items() if key != "models"
    } | given
    _check_targets(config["targets"])
    if config["tier"] != "auto":
        parse_tier(config["tier"])
    plugins = list(dict.fromkeys([*config["plugins"], *installed_plugins()]))
    lists = (each.get("backends", ()) for each in (config, *config["targets"]))
    check_backends((name for names in lists if names != "auto" for name in names), plugins)
    config |= {
        "plugins": plugins,
        "models": _models(config),
        "driver_only": _driver_only(given),
        "budget": {field.name: config[field.name] for field in fields(Budget)},
        "threads": usable_cores() if config["threads"] == "auto" else config["threads"],
        "results": _locate(config["results"], None),
    }
    return msgspec.convert(config, Settings, strict=False)
