"""Snakemake merges config files. This finds the file of each key, which its paths start from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunebench.config.file import Config, read_config_file
from tunebench.config.reader import schema, with_absolute_paths
from tunebench.config.suite import config_of_suite, is_suite
from tunebench.errors import TunebenchError

INPUT_KEYS, OUTPUT_KEYS = ("models", "models_dir", "plugins", "llama_bench"), ("results", "output")


def anchored(config: Mapping[str, Any], files: Sequence[Path], imported: bool) -> Config:
    """The config with absolute paths. Those that no file holds are left to the working folder.

    So are the outputs of a workflow that is `imported`, since its importer's rules name them.
    """
    contents = {}
    for path in reversed(files):
        try:
            contents[path] = read_config_file(path)
        except TunebenchError:
            if not imported:  # An importer's files are not ours to judge.
                raise
    if is_suite(config):
        suite = next((path for path, each in contents.items() if is_suite(each)), None)
        config = config_of_suite(config, suite and suite.parent, schema()["properties"])
    result = dict(config)
    for key in filter(config.get, INPUT_KEYS if imported else INPUT_KEYS + OUTPUT_KEYS):
        origins = [path for path, each in contents.items() if _holds(each, key, config[key])]
        if not origins and key in INPUT_KEYS:  # A template or the importer may have computed it.
            origins = list(files[-1:])
        if origins:
            result |= with_absolute_paths({key: config[key]}, origins[0].absolute().parent)
    return result


def _holds(content: Any, key: str, value: Any) -> bool:
    """At any depth, since an importer keeps our config in a section of its own."""
    return isinstance(content, dict) and (
        content.get(key) == value or any(_holds(each, key, value) for each in content.values())
    )
