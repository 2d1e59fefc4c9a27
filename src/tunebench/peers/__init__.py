"""Other engines that run a whole model, measured beside our plans. Each is imported if chosen."""

import importlib
from typing import TYPE_CHECKING

from tunebench.backends import BACKENDS
from tunebench.ledger.rows import MIXED_BACKEND, PLAN_BACKEND

if TYPE_CHECKING:
    from tunebench.peers.base import Peer

PEERS = {
    "torch": "tunebench.peers.pytorch:Eager",
    "torch-compile": "tunebench.peers.pytorch:Compiled",
}


def is_peer(backend: str) -> bool:
    """Going by the name alone, so that results can be read where the peer is not installed."""
    return backend not in (*BACKENDS, PLAN_BACKEND, MIXED_BACKEND)


def peer_class(name: str) -> "type[Peer]":
    module, _, attribute = PEERS[name].partition(":")
    found: type[Peer] = getattr(importlib.import_module(module), attribute)
    return found
