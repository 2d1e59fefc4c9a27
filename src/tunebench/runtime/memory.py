"""Places all of a graph's intermediate tensors in one block of memory."""

from dataclasses import dataclass

from tunebench.devices.base import ALIGNMENT
from tunebench.devices.launches import round_up
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math


@dataclass(frozen=True)
class Placement:
    offset: int
    nbytes: int
    born: int
    last_read: int

    @property
    def end(self) -> int:
        return round_up(self.offset + self.nbytes, ALIGNMENT)


def place_tensors(graph: Graph, batch: int, math: Math) -> dict[str, Placement]:
    """The largest first, each at the lowest offset that is free for all of its life.

    State goes before them all, so graphs with the same caches have them at the same offsets.
    """
    last_read = {x.name: step for step, each in enumerate(graph.boundaries) for x in each.inputs}
    lives = [
        (boundary.output.layout(batch, math).nbytes, born, boundary.name)
        for born, boundary in enumerate(graph.boundaries[:-1])
    ]
    placed: dict[str, Placement] = {}
    for x in graph.state:
        nbytes = x.layout(batch, math).nbytes
        placed[x.name] = Placement(block_bytes(placed), nbytes, 0, len(graph.boundaries))
    for nbytes, born, name in sorted(lives, key=lambda life: -life[0]):
        dies, offset = last_read.get(name, born), 0
        living = [
            other for other in placed.values() if other.born <= dies and born <= other.last_read
        ]
        for other in sorted(living, key=lambda other: other.offset):
            if offset + nbytes > other.offset:
                offset = max(offset, other.end)
        placed[name] = Placement(offset, nbytes, born, dies)
    return placed


def block_bytes(placements: dict[str, Placement]) -> int:
    return max((placement.end for placement in placements.values()), default=0)
