"""The state of a decoder on its device: the caches, and the position of the next step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tunebench.devices.base import Buffer, Device, Launch
from tunebench.ir.graph import Graph


@dataclass(frozen=True)
class State:
    device: Device
    caches: Sequence[Buffer] = ()
    position: Buffer | None = None
    places: Sequence[Buffer] = ()
    """For each step, what `position` is to hold."""

    @classmethod
    def of(cls, graph: Graph, batch: int, device: Device, buffers: Mapping[str, Buffer]) -> "State":
        caches = [buffers[x.name] for x in graph.state if x.content == "cache"]
        position = next((buffers[x.name] for x in graph.state if x.content == "position"), None)
        if position is None:
            return cls(device, caches)
        table, size = (
            device.upload((graph.depth + np.arange(graph.steps)).repeat(batch)),
            position.nbytes,
        )
        return cls(
            device, caches, position, [table.part(i * size, size) for i in range(graph.steps)]
        )

    def over(self, steps: slice, one_pass: Launch) -> Launch:
        """`one_pass` for each of these steps. A graph with no position has only the one."""
        position, places = self.position, self.places[steps]
        if position is None:
            return one_pass

        # The copy also ends all earlier kernels, so a step may read the cache without waiting.
        def launch() -> None:
            for place in places:
                self.device.copy(position, place)
                one_pass()

        return launch


EVERY_STEP, LAST_STEP = slice(None), slice(-1, None)
