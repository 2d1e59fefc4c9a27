"""Imports plugins from files, modules and entry points, and checks what they declare."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from tunebench.backends import BACKENDS
from tunebench.engines import PEERS
from tunebench.engines.base import Peer
from tunebench.errors import PluginError
from tunebench.files import digest
from tunebench.plugins.blame import blaming
from tunebench.plugins.engines import vetted
from tunebench.plugins.kernels import KernelPlugin, PluggedBackend, backend_for, own_modules
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND

T = TypeVar("T")
TAKEN_NAMES = {*BACKENDS, *PEERS, PLAN_BACKEND, MIXED_BACKEND, "auto"}
NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
MODULE = re.compile(r"[\w.]+(:\w+)?")


@dataclass(frozen=True)
class Plugins:
    """Each by the name of its backend."""

    kernels: dict[str, type[PluggedBackend]] = field(default_factory=dict)
    peers: dict[str, type[Peer]] = field(default_factory=dict)

    def kernel(self, name: str) -> type[PluggedBackend]:
        return _known(self.kernels, name)

    def peer(self, name: str) -> type[Peer]:
        return _known(self.peers, name)


def _known(found: dict[str, T], name: str) -> T:
    if name not in found:
        raise PluginError(f"No plugin gives the backend {name}. Was one edited during the run?")
    return found[name]


def _from_file(path: Path) -> ModuleType:
    """Compiled afresh, since cached bytecode can miss an edit that is made within a second."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise PluginError(
            f"Cannot read the plugin {path}: {error.strerror}. Check the path."
        ) from error
    name = f"tunebench_plugin_{digest([bytes(path), text])}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            with blaming(path.name, "as it was imported"):
                exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _from_module(spec: str) -> object:
    if not MODULE.fullmatch(spec):
        raise PluginError(f"The plugin {spec} is neither a .py file nor a module's name.")
    module, _, attribute = spec.partition(":")
    with blaming(spec, "as it was imported"):
        found = importlib.import_module(module)
        return getattr(found, attribute) if attribute else found


def _classes(spec: str) -> list[type]:
    """A class with no `name` of its own is a base for others, unless no other comes from it."""
    found = _from_file(Path(spec)) if spec.endswith(".py") else _from_module(spec)
    members = vars(found).values() if isinstance(found, ModuleType) else [found]
    classes = [
        each
        for each in members
        if isinstance(each, type) and issubclass(each, KernelPlugin | Peer) and own_modules(each)
    ]
    if not classes:
        raise PluginError(
            f"{spec} defines no plugin. Derive a class from KernelPlugin, ArrayPeer or Peer of "
            "tunebench.plugins."
        )
    bases = {base for each in classes for base in each.__mro__[1:]}
    return [each for each in classes if "name" in vars(each) or each not in bases]


def _checked_name(plugin: type) -> str:
    name = getattr(plugin, "name", None)
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise PluginError(
            f"Plugin {plugin.__name__} needs a `name` of up to 40 small letters, digits, '_' and "
            f"'-' that starts with a letter, and has {name!r}."
        )
    if name in TAKEN_NAMES:
        raise PluginError(f"Plugin {plugin.__name__} cannot be named {name}, which is taken.")
    if inspect.isabstract(plugin):
        lacking = " and ".join(sorted(vars(plugin)["__abstractmethods__"]))
        raise PluginError(f"Plugin {name} lacks {lacking}. docs/plugins.md describes its methods.")
    return name


def find_plugins(specs: Iterable[str]) -> Plugins:
    """Each spec is the path of a .py file, a module's name, or `module:Class`."""
    found, named = Plugins(), dict[str, tuple[Path, str]]()
    for plugin in (each for spec in specs for each in _classes(spec)):
        name, home = _checked_name(plugin), (own_modules(plugin)[0].resolve(), plugin.__name__)
        if (other := named.setdefault(name, home)) != home:
            raise PluginError(
                f"Two plugins are named {name}: {other[1]} in {other[0]}, and {home[1]} in "
                f"{home[0]}. Rename one."
            )
        if issubclass(plugin, KernelPlugin):
            backend = backend_for(plugin)
            found.kernels[backend.name] = backend
        elif issubclass(plugin, Peer):
            found.peers[name] = vetted(plugin)
    return found
