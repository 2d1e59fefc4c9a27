"""Which plugins are installed, and which names of backends there are with them."""

import difflib
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING

from tunebench.backends import BACKENDS, plugin_backend
from tunebench.engines import PEERS
from tunebench.errors import ConfigError

if TYPE_CHECKING:
    from tunebench.plugins.finding import Plugins

ENTRY_POINTS = "tunebench.plugins"


def installed_plugins() -> list[str]:
    return sorted({point.value for point in metadata.entry_points(group=ENTRY_POINTS)})


def plugins_in(specs: Sequence[str]) -> "Plugins":
    from tunebench.plugins.finding import find_plugins  # It imports every kernel family.

    return find_plugins(specs)


def plugged_kernels(specs: Sequence[str]) -> list[str]:
    """The names of their backends."""
    return list(plugins_in(specs).kernels) if specs else []


def plugged_peers(specs: Sequence[str]) -> list[str]:
    return list(plugins_in(specs).peers) if specs else []


def check_backends(asked: Iterable[str], specs: Sequence[str]) -> None:
    """Imports the plugins too, so that a broken one is named before any job."""
    known, kernels = [*BACKENDS, *PEERS, *plugged_peers(specs)], plugged_kernels(specs)
    for name in (name for name in asked if name not in known):
        if {name, plugin_backend(name)}.intersection(kernels):
            raise ConfigError(
                f"Config key backends: {name} is a kernel plugin, which runs wherever cuda or "
                "library does. Name one of those."
            )
        close = "".join(f" Did you mean {x!r}?" for x in difflib.get_close_matches(name, known, 1))
        raise ConfigError(
            f"Config key backends: {name!r} is not one of {', '.join(known)}."
            f"{close or ' A backend of your own goes in `plugins` as well.'}"
        )
