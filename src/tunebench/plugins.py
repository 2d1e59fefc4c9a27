"""What a plugin imports: a kernel of your own, or an engine that runs whole models.

docs/plugins.md shows both.
"""

from tunebench.backends.base import Site
from tunebench.backends.plugins import KernelPlugin
from tunebench.devices.launches import Geometry, ceil_div
from tunebench.engines.arrays import ArrayPeer
from tunebench.engines.base import Commission, Peer, Runner, Subject
from tunebench.ir import ops
from tunebench.ir.problem import Problem

__all__ = [
    "ArrayPeer",
    "Commission",
    "Geometry",
    "KernelPlugin",
    "Peer",
    "Problem",
    "Runner",
    "Site",
    "Subject",
    "ceil_div",
    "ops",
]
