"""Other engines that run a whole model, measured beside our plans. Each is imported if chosen."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunebench.peers.base import Peer

PEERS = {
    "torch": "tunebench.peers.pytorch:Eager",
    "torch-compile": "tunebench.peers.pytorch:Compiled",
}


def peer_class(name: str) -> "type[Peer]":
    module, _, attribute = PEERS[name].partition(":")
    found: type[Peer] = getattr(importlib.import_module(module), attribute)
    return found
