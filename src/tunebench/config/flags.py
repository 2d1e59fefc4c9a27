"""Turns the flags of `tunebench tune`, or the settings of `tunebench.tune`, into a config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunebench.config.reader import Config, checked, merged, read_config
from tunebench.config.settings import MODEL_OPTIONS, OPTIONS
from tunebench.errors import ConfigError


def config_from_flags(
    file: Path | None, sources: Sequence[str], flags: Mapping[str, Any]
) -> Config:
    """`flags` are those that were given, each named as its config key is."""
    given = {key: value for key, value in flags.items() if key in OPTIONS}
    of_sources = {key: value for key, value in flags.items() if key not in OPTIONS}
    ids = checked(given).get("id", ())
    if len(sources) == len(ids) == 1 and "models_dir" not in given:
        of_sources["id"] = ids[0]
    if sources:
        given["models"] = [{"source": source, **of_sources} for source in sources]
    elif of_sources:
        flag = MODEL_OPTIONS[next(iter(of_sources))].flags
        raise ConfigError(f"{flag} goes with a SOURCE. In a config file, set it on the model.")
    # Snakemake works in another folder, so the default must be made absolute here.
    results = checked({"results": OPTIONS["results"].default})
    return merged(results, read_config(file) if file else {}, checked(given))
