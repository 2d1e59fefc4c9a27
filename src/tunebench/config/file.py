"""Reads a config file, and says what the relative paths in it mean."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tunebench.errors import ConfigError
from tunebench.files import expand_user
from tunebench.limits import CONFIG_BYTES, CONFIG_VALUES

Config = dict[str, Any]


def read_config_file(path: Path) -> Config:
    """YAML or JSON, in UTF-8 or UTF-16."""
    try:
        with path.open("rb") as file:
            raw = file.read(CONFIG_BYTES.most + 1)
        CONFIG_BYTES.check_so_far(len(raw), f"The config {path}")
        content = _parse(raw)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. Check the path."
        ) from error
    except ConfigError as error:
        raise ConfigError(f"{path} {error}") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text, at position {error.position}. Save it as UTF-8."
        ) from error
    except RecursionError as error:
        raise ConfigError(f"{path} is nested too deeply to be a config.") from error
    # PyYAML lets other errors out for a date that does not exist, or a value unlike its tag.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise ConfigError(f"{path} is not valid YAML or JSON: {problem}") from error
    if content is None:
        raise ConfigError(f"The config {path} is empty. config/README.md shows what it may hold.")
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold `key: value` pairs. config/README.md shows them.")
    return content


def _parse(raw: bytes) -> Any:
    try:  # JSON first, since YAML forbids the tabs that it may have.
        content = json.loads(raw, object_pairs_hook=_json_object)
    except ValueError:
        return yaml.load(raw, _Loader)
    CONFIG_VALUES.check_so_far(raw.count(b","), "The config")
    return content


def _refuse_repeats(keys: Iterable[str]) -> None:
    """Both formats would silently keep the last."""
    seen = set()
    for key in keys:
        if key in seen:
            raise ConfigError(f"sets {key!r} twice in one place. Keep one.")
        seen.add(key)


def _json_object(pairs: list[tuple[str, Any]]) -> Config:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    """Counts values as it goes, and an alias as all that it repeats."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias, before = self.check_event(yaml.AliasEvent), self._count
        node = super().compose_node(parent, index)
        if is_alias:  # One to a node that is not finished holds itself, without end.
            self._count += self._sizes.get(node, CONFIG_VALUES.most + 1)
        else:
            self._count += 1
            self._sizes[node] = self._count - before
            if isinstance(node, yaml.MappingNode):
                _refuse_repeats(k.value for k, _ in node.value if isinstance(k, yaml.ScalarNode))
        CONFIG_VALUES.check_so_far(self._count, "The config")
        return node


def absolute_path(text: str, base: Path | None) -> str:
    """`base` is the folder of the config file that holds `text`, or None for the working folder.

    What exists only in the working folder is taken from there, with a note.
    """
    if not _can_be_a_path(text):
        raise ConfigError(f"{text!r} cannot be a path. Check the config.")
    path = expand_user(text)
    if base is None or path.is_absolute():
        return str(path.absolute())
    # Path's own methods raise on a name that is too long.
    if os.path.lexists(path) and not os.path.lexists(base / path):
        print(
            f"Note: {text} is not beside its config file, so {path.absolute()} is used. Write it "
            "relative to that file to run from any folder.",
            file=sys.stderr,
        )
        return str(path.absolute())
    return str((base / path).absolute())


def _can_be_a_path(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False
