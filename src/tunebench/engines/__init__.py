"""Other engines that run a whole model, measured beside our plans. Each is imported if chosen."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunebench.backends import BACKENDS, family_of
from tunebench.errors import PluginError
from tunebench.store.rows import LLAMA_CPP, MIXED_BACKEND, PLAN_BACKEND

if TYPE_CHECKING:
    from tunebench.engines.base import Peer

PEERS = {
    LLAMA_CPP: "tunebench.engines.llama_cpp:LlamaCpp",
    "onnxruntime": "tunebench.engines.ort:OnnxRuntime",
    "torch": "tunebench.engines.pytorch:Eager",
    "torch-compile": "tunebench.engines.pytorch:Compiled",
}


def is_peer(backend: str) -> bool:
    """Going by the name alone, so that results can be read where the peer is not installed."""
    return family_of(backend) not in (*BACKENDS, PLAN_BACKEND, MIXED_BACKEND)


def peer_class(name: str, plugins: Sequence[str] = ()) -> "type[Peer]":
    if name not in PEERS:
        from tunebench.engines.plugins import plugged_peers

        if peer := plugged_peers(plugins).get(name):
            return peer
        raise PluginError(f"No plugin gives the backend {name}. Was one edited during the run?")
    module, _, attribute = PEERS[name].partition(":")
    found: type[Peer] = getattr(importlib.import_module(module), attribute)
    return found
