"""Turns the flags of `tunebench tune` into the config that the workflow reads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunebench.config.file import Config, absolute_path, read_config_file
from tunebench.config.reader import with_absolute_paths
from tunebench.config.spelling import MATH_KEYS, TOKEN_KEYS
from tunebench.errors import ConfigError

COMMA_KEYS = {"batches", "backends", "id", *MATH_KEYS, *TOKEN_KEYS}
"""Their flags may be repeated, or take several values with commas between."""


def _values(flag: str) -> list[str]:
    """`1,024` is left whole, for the schema to refuse: it is hardly 1 and 24."""
    return [flag] if re.search(r",0\d", flag) else flag.split(",")


def config_from_flags(
    file: Path | None,
    sources: Sequence[str],
    of_sources: Mapping[str, Any],
    flags: Mapping[str, Any],
) -> Config:
    given = {
        key: list(v) if isinstance(v, tuple) else v
        for key, v in flags.items()
        if v is not None and v not in ((), [])
    }
    for key in COMMA_KEYS & given.keys():
        given[key] = [value for flag in given[key] for value in _values(str(flag))]
    each = {key: value for key, value in of_sources.items() if value is not None}
    if len(sources) == len(given.get("id", ())) == 1 and "models_dir" not in given:
        each["id"] = given["id"][0]
    if sources:
        given["models"] = [{"source": source, **each} for source in sources]
    elif each:
        flag = "--" + next(iter(each)).replace("_", "-").replace("dimensions", "dimension")
        raise ConfigError(f"{flag} goes with a SOURCE. In a config file, set it on the model.")

    path = Path(absolute_path(str(file), None)) if file else None
    stored = with_absolute_paths(read_config_file(path), path.parent) if path else {}
    if "driver_only" in given:
        stored.pop("include_library", None)
    if sources or "models_dir" in given:  # Models on the command line replace the file's.
        stored = {
            key: value for key, value in stored.items() if key not in ("models", "models_dir")
        }
    return with_absolute_paths({"results": "results"} | stored | given, None)
