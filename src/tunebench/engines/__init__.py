"""Whatever runs a whole model: our own plans, and the peers that are measured beside them."""

import pkgutil
from collections.abc import Sequence

from tunebench.engines.base import Engine, Plans, SelfTimedEngine
from tunebench.engines.plugins import plugged_peers
from tunebench.errors import PluginError
from tunebench.store.rows import is_peer

PEERS = {
    "llama-cpp": "tunebench.engines.llama_cpp:LlamaCpp",
    "onnxruntime": "tunebench.engines.ort:OnnxRuntime",
    "torch": "tunebench.engines.pytorch:Eager",
    "torch-compile": "tunebench.engines.pytorch:Compiled",
}
"""The built-in ones. Each is imported only when it is chosen."""


def engine_of(backend: str, plugins: Sequence[str] = ()) -> type[Engine]:
    """The engine that a job's backend belongs to. Every kernel backend works for our plans."""
    if not is_peer(backend):
        return Plans
    if backend in PEERS:
        found: type[Engine] = pkgutil.resolve_name(PEERS[backend])
        return found
    if peer := plugged_peers(plugins).get(backend):
        return peer
    raise PluginError(f"No plugin gives the backend {backend}. Was one edited during the run?")


def is_self_timed(backend: str) -> bool:
    """A plugin never is, so its results can be read where it is not installed."""
    return backend in PEERS and issubclass(engine_of(backend), SelfTimedEngine)


def is_loadable(backend: str, variant: str = "") -> bool:
    """Whether it is a peer that `load` can run. A plugin never is."""
    return backend in PEERS and engine_of(backend).is_loadable(variant)


def readers_of(suffix: str) -> list[str]:
    """The built-in peers that take files with this suffix."""
    return [name for name in PEERS if suffix in engine_of(name).reads]
