"""Opens the results folder that a command names."""

from pathlib import Path

from tunebench.errors import ConfigError
from tunebench.files import expand_user
from tunebench.store.folder import Store


def open_results(folder: Path) -> Store:
    store = Store(expand_user(folder))
    if not store.hosts():
        raise ConfigError(f"{folder} holds no results. Run `tunebench tune`, or pass --results.")
    return store
