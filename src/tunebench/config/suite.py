"""Reads a `suite.json`, the list of GGUF models that the frink engine benchmarks, as a config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebench.config.settings import OPTIONS
from tunebench.errors import ConfigError
from tunebench.files import expand_user

REQUIRED = "id", "name", "gguf", "backends"
DEVICES = "cpu", "cuda", "metal"
SETTINGS = {
    "n_prompt": "prompt_tokens",
    "n_gen": "generated_tokens",
    "n_depth": "depth",
    "reps": "repetitions",
}


def is_suite(config: Mapping[str, Any]) -> bool:
    """None of its models has a `source`, and it or they have a field that only a suite has."""
    models = config.get("models")
    if not isinstance(models, list) or any(isinstance(entry, str) for entry in models):
        return False
    keys = {key for entry in models if isinstance(entry, Mapping) for key in entry}
    own = keys & {"name", "gguf", "backends"} or config.keys() & SETTINGS.keys()
    return "source" not in keys and bool(own)


def _model(entry: Any, place: int, root: Path) -> dict[str, Any]:
    fields = entry if isinstance(entry, Mapping) else {}
    if lacking := [key for key in REQUIRED if fields.get(key) in (None, "", [])]:
        name = fields.get("id") or fields.get("name")
        raise ConfigError(
            f"The suite's entry models[{place}]{f' ({name})' if name else ''} lacks "
            f"{' and '.join(map(repr, lacking))}. Each needs {', '.join(REQUIRED)}; in tunebench's "
            "own config, a `source` is enough."
        )
    devices = fields["backends"] if isinstance(fields["backends"], list) else [fields["backends"]]
    if unknown := [device for device in devices if str(device).lower() not in DEVICES]:
        raise ConfigError(
            f"The suite's entry {fields['id']} has {unknown[0]!r} in `backends`, which there "
            f"means devices. Choose from {', '.join(DEVICES)}."
        )
    return {
        "id": fields["id"],
        "name": fields["name"],
        "source": str(root / expand_user(str(fields["gguf"]))),
        "devices": devices,
        "estimated_ram_gb": fields.get("estimated_ram_gb"),
    }


def config_of_suite(suite: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """`folder` holds the file. Our own keys may stand in it, and other keys are remarks."""
    root = folder.resolve().parent if folder else Path.cwd()
    config = {key: value for key, value in suite.items() if key in OPTIONS}
    given = {ours: suite[theirs] for theirs, ours in SETTINGS.items() if theirs in suite}
    models = [_model(entry, place, root) for place, entry in enumerate(suite["models"])]
    return given | config | {"models": models}
