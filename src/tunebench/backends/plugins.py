"""A user's kernel, and the backend that offers its candidates."""

import inspect
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import ClassVar

import numpy as np

from tunebench.backends.base import Backend, Candidate, Site
from tunebench.backends.cuda.launching import gpu_of
from tunebench.code_hash import code_hash
from tunebench.devices.base import Buffer, Launch
from tunebench.devices.compiler import C_TYPES, INCLUDE, Kernel, nvrtc_version, source_files
from tunebench.devices.launches import Argument, Geometry, check_indexable
from tunebench.devices.tiers import Target, missing_math
from tunebench.errors import PluginError, UnimplementedError
from tunebench.files import digest
from tunebench.ir.ops import Op, TokenEmbedding
from tunebench.ir.problem import Problem
from tunebench.plugin_loader import Plugin, blaming, load_plugins, own_modules, plugin_backend

Point = Mapping[str, int]
MOST_POINTS = 1024
RESERVED_MACROS = "IN", "OUT", "TIER", "SOURCE_HASH"


class KernelPlugin(Plugin):
    """One CUDA kernel for one kind of operation. Each point of its space is a candidate."""

    source: ClassVar[str]
    """The .cu file, relative to the Python file. Its `extern "C"` function has the file's name."""
    op: ClassVar[type[Op]]
    options: ClassVar[Sequence[str]] = ()
    """The operation's keyword-only attributes that it implements, such as a `Conv`'s `groups`."""
    space: ClassVar[Mapping[str, Sequence[int]]] = {}
    """The values of each macro. IN and OUT, the element types, and TIER are set as well."""
    overlaps: ClassVar[bool] = False
    """Whether it may start while its predecessor ends. It must then call `await_predecessor`."""

    def takes(self, problem: Problem, point: Point) -> bool:
        return True

    @abstractmethod
    def geometry(self, problem: Problem, point: Point) -> Geometry: ...

    @abstractmethod
    def arguments(self, site: Site, point: Point) -> Sequence[Argument]:
        """In the order of the function's parameters."""


def _as_argument(value: object) -> Argument:
    match value:
        case None | Buffer() | int() | bytes():
            return value
        case np.integer():
            return int(value)
        case float() | np.floating():
            return float(value)
        case tuple():
            return tuple(map(_as_argument, value))
    raise TypeError(
        "a kernel takes buffers, ints, floats, bytes, tuples and None, not "
        f"{type(value).__name__}; `site.constant` uploads an array"
    )


class PluggedBackend(Backend):
    """Each plugin has a subclass, and so jobs and a fingerprint of its own."""

    plugin: ClassVar[KernelPlugin]
    files: ClassVar[tuple[Path, ...]]
    """The .cu file, and then its headers."""
    source_hash: ClassVar[str]
    arity: ClassVar[int | None]
    """How many parameters the function has, unless macros or templates hide that."""

    @classmethod
    def offers(cls, problem: Problem, target: Target) -> Iterator[Candidate]:
        plugin = cls.plugin
        known = isinstance(problem.op, plugin.op) and problem.op.options <= set(plugin.options)
        if not known or problem.is_scaled or problem.math in missing_math(target):
            return
        given: dict[str, int | str] = {
            "IN": C_TYPES[problem.x.element],
            "OUT": C_TYPES[problem.output.element],
            "SOURCE_HASH": cls.source_hash,  # A process may see it before and after an edit.
        }
        for values in product(*plugin.space.values()):
            point = dict(zip(plugin.space, map(int, values), strict=True))
            with blaming(plugin.name, "in takes"):
                taken = plugin.takes(problem, point)
            if taken:
                kernel = Kernel.of(cls.files[0], **given, **point)
                name = "_".join([plugin.name, *(f"{k.lower()}{v}" for k, v in point.items())])
                # Nothing ranks the points, so none counts against the width of the search.
                yield Candidate(name, partial(cls._bind, kernel, point), (kernel,), effort=0)

    @classmethod
    def _bind(cls, kernel: Kernel, point: Point, site: Site) -> Launch:
        plugin, gpu = cls.plugin, gpu_of(site.device)
        # The rest of a step reads its position without waiting, so the last step must be over.
        overlap = plugin.overlaps and not isinstance(site.problem.op, TokenEmbedding)
        with blaming(plugin.name, "in geometry"):
            geometry = replace(plugin.geometry(site.problem, point), overlap=overlap)
        if geometry.shared_bytes > gpu.target.shared_bytes:
            raise UnimplementedError("it needs more shared memory than a block gets")
        with blaming(plugin.name, "in arguments"):
            arguments = [_as_argument(each) for each in plugin.arguments(site, point)]
        if cls.arity not in (None, len(arguments)):
            raise PluginError(
                f"Plugin {plugin.name} gives {len(arguments)} arguments, and its kernel has "
                f"{cls.arity} parameters."
            )
        return gpu.launcher(kernel, geometry, *arguments)

    def candidates(self, problem: Problem) -> Iterator[Candidate]:
        for layout in (*problem.inputs, problem.output):
            check_indexable("A tensor", layout.shape)
        return self.offers(problem, gpu_of(self.device).target)

    @classmethod
    def versions(cls) -> dict[str, str]:
        """Our headers are apart from its sources, so that our upgrade is no edit to the plugin."""
        headers = code_hash(file for file in cls.files if file.parent == INCLUDE)
        return {"nvrtc": nvrtc_version(), f"headers_of_{cls.name}_kernels": headers}

    @classmethod
    def sources(cls, problem: Problem, target: Target | None) -> list[Path]:
        return cls.own_files()

    @classmethod
    def own_files(cls) -> list[Path]:
        return own_modules(type(cls.plugin)) + [f for f in cls.files if f.parent != INCLUDE]

    @classmethod
    def kernels(cls, problem: Problem, target: Target, width: int) -> Iterator[Kernel]:
        return (candidate.kernels[0] for candidate in cls.offers(problem, target))


def _space_fault(space: object) -> str | None:
    if not isinstance(space, Mapping):
        return "`space` must map each macro's name to its values"
    for macro, values in space.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(macro), re.ASCII) or macro in RESERVED_MACROS:
            return f"{macro!r} cannot name a macro of `space`"
        whole = isinstance(values, tuple | list | range) and all(isinstance(v, int) for v in values)
        if not whole or not values or len(set(values)) < len(values):
            return f"`space` needs a list of distinct integers for {macro}, not {values!r}"
    if (points := prod(map(len, space.values()))) > MOST_POINTS:
        return f"`space` has {points} points, over the limit of {MOST_POINTS}"
    return None


def _files(plugin: type[KernelPlugin]) -> tuple[Path, ...]:
    declarer = next((base for base in plugin.__mro__ if "source" in vars(base)), None)
    if declarer is None:
        raise PluginError(f"Plugin {plugin.name} names no .cu file. Set `source`.")
    source = Path(inspect.getfile(declarer)).parent / plugin.source
    try:
        files = source_files(source)
    except OSError as error:
        raise PluginError(
            f"Plugin {plugin.name} cannot read {Path(error.filename).name}: {error.strerror}. "
            f"It is sought in {source.parent}."
        ) from error
    code = "".join(file.read_text() for file in files)
    if not re.search(rf'extern\s*"C"[\s\S]*\b{re.escape(source.stem)}\s*\(', code):
        raise PluginError(
            f"Plugin {plugin.name}: {source.name} has no function of the file's name. Declare "
            f'`extern "C" __global__ void {source.stem}(...)`.'
        )
    return files


def _arity(source: Path) -> int | None:
    """The driver reads as many arguments as the function has, whether or not they are there."""
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", source.read_text())
    lists = re.findall(rf"\b{re.escape(source.stem)}\s*\(([^()#<]*)\)\s*\{{", code)
    if len(lists) != 1 or not all(re.search(r"\w[\s*&]+\w", x) for x in lists[0].split(",")):
        return None
    return len(lists[0].split(","))


def _backend_for(plugin: type[KernelPlugin]) -> type[PluggedBackend]:
    """Checks all that can be checked with no model and no compiler."""
    op = getattr(plugin, "op", None)
    if not (isinstance(op, type) and issubclass(op, Op)):
        raise PluginError(f"Plugin {plugin.name} needs `op`, a class such as ops.Linear.")
    if fault := _space_fault(plugin.space):
        raise PluginError(f"Plugin {plugin.name}: {fault}.")
    with blaming(plugin.name, "as it was set up"):
        files = _files(plugin)
        members = {
            "name": plugin_backend(plugin.name),
            "plugin": plugin(),
            "files": files,
            "arity": _arity(files[0]),
            "source_hash": digest(file.read_bytes() for file in files),
        }
    return type(plugin.__name__, (PluggedBackend,), members)


def plugged_backends(specs: Sequence[str]) -> dict[str, type[PluggedBackend]]:
    """By the name of the backend."""
    plugins = load_plugins(specs).values()
    backends = (_backend_for(each) for each in plugins if issubclass(each, KernelPlugin))
    return {backend.name: backend for backend in backends}
