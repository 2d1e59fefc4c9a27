"""CUDA graphs, whose kernels can be pointed at a caller's own inputs and output."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunebench.devices.base import Buffer, Launch, Recording
from tunebench.devices.driver import api, call, failure, release_with
from tunebench.devices.launches import Argument, Geometry, Parameters
from tunebench.errors import CaptureError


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


class Replay(Recording):
    """A captured CUDA graph. Calling it launches the graph on the stream that it came from."""

    def __init__(
        self, context: Any, stream: Any, graph: Any, own_kernels: int, captured: Launch
    ) -> None:
        super().__init__(captured)  # The graph points into the launch's buffers.
        release_with(self, context, "cuGraphDestroy", graph)
        self._stream = stream
        self.nodes: int = call("cuGraphGetNodes", graph, 0)[1]
        self.foreign_nodes = self.nodes - own_kernels
        if not self.nodes:
            raise CaptureError("It launched nothing on the stream that was being captured.")
        self._executable = call("cuGraphInstantiate", graph, 0)
        release_with(self, context, "cuGraphExecDestroy", self._executable)
        self._pointers: dict[int, list[tuple[KernelNode, Any, int]]] = {}
        """For each movable port: a kernel, its argument, and that one's offset in the port."""
        self._stale: set[KernelNode] = set()
        """Those whose arguments the graph has yet to be told of. It outlasts an interrupt."""

    def __call__(self) -> None:
        self.launch_on(self._stream)

    def launch_on(self, stream: Any) -> None:
        (status,) = api.cuGraphLaunch(self._executable, stream)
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

    def move(self, addresses: Mapping[int, int]) -> None:
        for port, address in addresses.items():
            for node, cell, offset in self._pointers[port]:
                if cell.value != address + offset:
                    self._stale.add(node)
                    cell.value = address + offset
        for node in self._stale:
            given = self._executable, node.handle, node.settings
            if status := api.cuGraphExecKernelNodeSetParams(*given)[0]:
                raise failure("cuGraphExecKernelNodeSetParams", status)
        self._stale.clear()
