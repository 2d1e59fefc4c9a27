"""CUDA graphs, whose kernels can be pointed at a caller's own inputs and output."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from tunebench.devices.base import Addresses, Buffer, Launch, Recording
from tunebench.devices.driver import api, call, failure, release_with
from tunebench.devices.launches import Argument, Geometry, Parameters
from tunebench.errors import CaptureError

MOST_INSTANCES, KEPT_MISSES = 4, 8
"""A graph that was just changed is slow to launch, and allocators cycle through a few addresses."""


class KernelNode:
    """One of our kernels as it was just captured, with its own copy of the arguments."""

    def __init__(
        self, stream: Any, function: Any, geometry: Geometry, arguments: tuple[Argument, ...]
    ) -> None:
        (self.handle,) = call("cuStreamGetCaptureInfo", stream)[3]
        self.arguments = Parameters(arguments)
        self.settings = settings = api.CUDA_KERNEL_NODE_PARAMS()
        settings.func, settings.kernelParams = function, self.arguments.address
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = geometry.blocks
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = geometry.threads, 1, 1
        settings.sharedMemBytes = geometry.shared_bytes


class _Instance:
    """Owns one executable form of a graph."""

    def __init__(self, context: Any, graph: Any) -> None:
        self.handle = call("cuGraphInstantiate", graph, 0)
        release_with(self, context, "cuGraphExecDestroy", self.handle)


class Replay(Recording):
    """A captured CUDA graph. Calling it launches the graph on the stream that it came from."""

    def __init__(
        self, context: Any, stream: Any, graph: Any, own_kernels: int, captured: Launch
    ) -> None:
        super().__init__(captured)  # The graph points into the launch's buffers.
        release_with(self, context, "cuGraphDestroy", graph)
        self._context, self._stream, self._graph = context, stream, graph
        self.nodes: int = call("cuGraphGetNodes", graph, 0)[1]
        self.foreign_nodes = self.nodes - own_kernels
        if not self.nodes:
            raise CaptureError("It launched nothing on the stream that was being captured.")
        self._instance = _Instance(context, graph)
        self._by_addresses: dict[Addresses, _Instance] = {(): self._instance}
        self._missed = deque[Addresses](maxlen=KEPT_MISSES)
        self._pointers: dict[int, list[tuple[KernelNode, Any, int]]] = {}
        """For each movable port: a kernel, its argument, and that one's offset in the port."""

    def __call__(self) -> None:
        self.launch_on(self._stream)

    def launch_on(self, stream: Any) -> None:
        (status,) = api.cuGraphLaunch(self._instance.handle, stream)
        if status:
            raise failure("cuGraphLaunch", status)

    def allow_moves(self, ports: Mapping[int, Buffer], nodes: Sequence[KernelNode]) -> None:
        """A port stays where it is if a TMA descriptor has its address."""
        for number, port in ports.items():
            uses = [
                (node, cell, buffer.address - port.address)
                for node in nodes
                for buffer, cell in node.arguments.buffers()
                if port.holds(buffer)
            ]
            if all(cell is not None for _, cell, _ in uses):
                self._pointers[number] = uses
        self.movable = self._pointers.keys()

    def move(self, addresses: Addresses) -> None:
        if self._pointers:
            self._instance = self._by_addresses.get(addresses) or self._pointed_at(addresses)

    def _pointed_at(self, addresses: Addresses) -> _Instance:
        """A new one for addresses that recur, or else the oldest. An interrupt drops it."""
        known, recurs = self._by_addresses, addresses in self._missed
        self._missed.append(addresses)
        if not known or (recurs and len(known) < MOST_INSTANCES):
            instance, before = _Instance(self._context, self._graph), Addresses()
        else:
            instance = known.pop(before := next(iter(known)))
        stale = set()
        for port, uses in self._pointers.items():
            for node, cell, offset in uses:
                cell.value = addresses[port] + offset
                if not before or before[port] != addresses[port]:
                    stale.add(node)
        for node in stale:
            call("cuGraphExecKernelNodeSetParams", instance.handle, node.handle, node.settings)
        known[addresses] = instance
        return instance
