"""Imports plugins from files, modules and entry points, and names the one that fails."""

import importlib
import inspect
import re
import sys
import traceback
from abc import ABC
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from tunebench.errors import InvalidGeometryError, PluginError, TunebenchError
from tunebench.files import digest

PACKAGE = Path(__file__).parent
NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
MODULE = re.compile(r"[\w.]+(:\w+)?")


class Plugin(ABC):
    """The base of the classes that a user's file may derive from."""

    name: ClassVar[str]


def plugin_backend(plugin: str) -> str:
    """Each kernel plugin is a backend of its own, in the cuda backend's family."""
    return f"cuda.{plugin}"


def installed_plugins() -> list[str]:
    from importlib import metadata  # Slow to import, and every job imports this file.

    return sorted({point.value for point in metadata.entry_points(group="tunebench.plugins")})


def own_modules(plugin: type) -> list[Path]:
    """The files of a plugin's class, and of its bases that are not ours."""
    bases = (base for base in plugin.__mro__ if base.__module__ not in ("builtins", "abc"))
    files = dict.fromkeys(Path(inspect.getfile(base)) for base in bases)
    return [file for file in files if PACKAGE not in file.parents]


def _place(error: BaseException) -> str:
    """The line of the plugin at which the trouble began."""
    if isinstance(error, SyntaxError):
        return ""  # Its own message says.
    frames = traceback.extract_tb(error.__traceback__)
    theirs = (
        f" at {path.name}:{frame.lineno}"
        for frame in frames
        if (path := Path(frame.filename)).is_file()
        and PACKAGE not in path.parents
        and path.name != "contextlib.py"
        and path.parent.name != "importlib"
    )
    return next(theirs, "")


@contextmanager
def blaming(plugin: str, doing: str) -> Iterator[None]:
    try:
        yield
    except InvalidGeometryError as error:  # From our own kernels, this would end the job.
        raise PluginError(
            f"Plugin {plugin} asked for a launch that no GPU takes{_place(error)}. A grid needs a "
            "block along each axis, and a block has 1 to 1024 threads."
        ) from error
    except TunebenchError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"Plugin {plugin} failed {doing}{_place(error)}: {type(error).__name__}: {error}. "
            "Mend it, or take it out."
        ) from error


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


def _classes(spec: str) -> list[type[Plugin]]:
    """A class with no `name` of its own is a base for others, unless no other comes from it."""
    found = _from_file(Path(spec)) if spec.endswith(".py") else _from_module(spec)
    members = vars(found).values() if isinstance(found, ModuleType) else [found]
    classes = [
        each
        for each in members
        if isinstance(each, type) and issubclass(each, Plugin) and own_modules(each)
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
    if inspect.isabstract(plugin):
        lacking = " and ".join(sorted(vars(plugin)["__abstractmethods__"]))
        raise PluginError(f"Plugin {name} lacks {lacking}. docs/plugins.md describes its methods.")
    return name


def load_plugins(specs: Iterable[str]) -> dict[str, type[Plugin]]:
    """By name. Each spec is the path of a .py file, a module's name, or `module:Class`."""
    found, homes = {}, dict[str, tuple[Path, str]]()
    for plugin in (each for spec in specs for each in _classes(spec)):
        name, home = _checked_name(plugin), (own_modules(plugin)[0].resolve(), plugin.__name__)
        if (other := homes.setdefault(name, home)) != home:
            raise PluginError(
                f"Two plugins are named {name}: {other[1]} in {other[0]}, and {home[1]} in "
                f"{home[0]}. Rename one."
            )
        found[name] = plugin
    return found
