"""Keeps what the import of a file at one size found, so that no later process does it again."""

import io
import pickle
from functools import cache
from pathlib import Path
from typing import Any

from tunebench.files import digest, read_cached, write_cached
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.ir.graph import Graph

LARGEST_BYTES = 16 << 20
"""Of a stored graph. It holds only the constants that depend on its size, such as a mask."""


@cache
def _importer_version() -> str:
    folders = (Path(__file__).parents[2] / name for name in ("frontends", "ir", "lowering"))
    return digest(path.read_bytes() for each in folders for path in sorted(each.rglob("*.py")))


def entry_name(file: OnnxFile, *about: object) -> str:
    return "imports/" + digest([f"{file.identity} {about} {_importer_version()}".encode()])


def _weights_of(graph: Graph) -> list[Any]:
    return [values for each in graph.boundaries for values in each.weights.data.values()]


def store_graph(name: str, graph: Graph, first: Graph) -> None:
    """Each weight that it shares with the first size's graph is stored as its place there."""
    places = {id(values): place for place, values in enumerate(_weights_of(first))}
    own_bytes = sum(each.nbytes for each in _weights_of(graph) if id(each) not in places)
    if graph.unsupported or graph.tail or own_bytes > LARGEST_BYTES:
        return

    class Writer(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return places.get(id(value))

    Writer(content := io.BytesIO()).dump(graph)
    write_cached(name, content.getvalue())


def stored_graph(name: str, first: Graph) -> Graph | None:
    """The cache gives only this user's or root's entries, which choose the kernels' code too."""
    if not (content := read_cached(name)):
        return None
    weights = _weights_of(first)

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Any:
            return weights[place]

    graph: Graph = Reader(io.BytesIO(content)).load()
    return graph
