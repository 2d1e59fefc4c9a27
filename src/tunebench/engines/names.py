"""Checks the names of backends that a run asks for, and those that its plugins give."""

import difflib

from tunebench.backends import BACKENDS
from tunebench.backends.plugins import plugged_backends
from tunebench.config.settings import Settings
from tunebench.engines import PEERS
from tunebench.engines.plugins import plugged_peers
from tunebench.errors import ConfigError, PluginError
from tunebench.plugin_loader import load_plugins, plugin_backend
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND


def check_backends(settings: Settings) -> None:
    """Imports the plugins too, so that a broken one is named before any job."""
    specs, lists = settings.plugins, [settings.backends, *(x.backends for x in settings.targets)]
    asked = [name for names in lists if isinstance(names, tuple) for name in names]
    for name, plugin in load_plugins(specs).items():
        if name in (*BACKENDS, *PEERS, PLAN_BACKEND, MIXED_BACKEND, "auto"):
            raise PluginError(f"Plugin {plugin.__name__} cannot be named {name}, which is taken.")
    known, kernels = [*BACKENDS, *PEERS, *plugged_peers(specs)], plugged_backends(specs)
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
