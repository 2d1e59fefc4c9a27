"""A pack, opened as the network that it was made of."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tunebench.devices.compiler import Precompiled
from tunebench.errors import ConfigError
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.generation_config import GenerationConfig
from tunebench.frontends.network import Architecture, Network, Workload
from tunebench.ir.encoding import decode
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.precision import WIDE_TYPES, Array, numpy_type
from tunebench.ir.quantised import QuantisedArray, StoredRows
from tunebench.ir.weights import AnyArray, LazyArray
from tunebench.packs.file import PackFile, Span
from tunebench.packs.index import Index, StoredArray, StoredBlocks
from tunebench.packs.resizing import kind_of, resized
from tunebench.plan.file import Plan


def _read(file: PackFile, stored: StoredArray) -> Array:
    return file.read(stored.span).view(numpy_type(stored.element)).reshape(stored.shape)


def _rows(file: PackFile, width: int, kind: str, count: int, span: Span) -> StoredRows:
    def read(offset: int, nbytes: int) -> Array:
        return file.read(Span(span.offset + offset, nbytes))

    return StoredRows(kind, width, np.arange(count), read)


def _array(file: PackFile, stored: StoredArray | StoredBlocks) -> AnyArray:
    if isinstance(stored, StoredBlocks):
        bands = [_rows(file, stored.width, *band) for band in stored.bands]
        return QuantisedArray.of(bands, stored.scale and _array(file, stored.scale))
    read = partial(_read, file, stored)
    return read() if stored.element in WIDE_TYPES else LazyArray(stored.shape, read)


def _fetch(file: PackFile, place: Any) -> AnyArray:
    return _array(file, msgspec.convert(place, StoredArray | StoredBlocks))


class PackNetwork(Network):
    """It has graphs at the sizes that were packed, and at others where those can be resized."""

    def __init__(self, path: Path) -> None:
        self._file = PackFile(path)
        try:
            self.index = index = msgspec.json.decode(self._file.index, type=Index)
        except msgspec.MsgspecError as error:
            raise self._unknown(error) from error
        weights = Checkpoint(str(path), {}, {})
        weights.identity = index.weights
        super().__init__(Architecture(index.architecture), weights, index.task)
        self.plans = [Plan.parse(each, path) for each in index.plans]
        self.stored = {Workload.from_label(each.workload): each for each in index.graphs}
        self._usual = Workload.from_label(index.usual_workload)
        self._decoded: dict[Workload, Graph] = {}

    @property
    def precompiled(self) -> Precompiled:
        code = {key: partial(self._file.read, span) for key, span in self.index.kernels.items()}
        return Precompiled(self.checkpoint.origin, self.index.nvrtc or "", code)

    def generation_config(self) -> GenerationConfig:
        return self.index.generation or GenerationConfig()

    def takes_shorter(self, graph: Graph) -> bool:
        return any(self.stored[w].takes_shorter for w, x in self._decoded.items() if x is graph)

    def complete(self, asked: Workload) -> Workload:
        return self._usual if asked == Workload() and asked not in self.stored else asked

    def workload_of(self, shapes: Sequence[Shape]) -> Workload:
        if self._usual.image_size and len(shapes[0]) == 4:
            return Workload(image_size=(shapes[0][2], shapes[0][3]))
        if self._usual.sequence_length and len(shapes[0]) == 2:
            return Workload(shapes[0][1])
        if all(shape[:1] == (0,) for shape in shapes):  # A call on no items.
            shapes = [(1, *shape[1:]) for shape in shapes]
        sizes: dict[str, int] = {}
        for axes, shape in zip(self.index.axes, shapes, strict=False):
            sizes = {name: size for name, size in zip(axes, shape, strict=False) if name} | sizes
        for workload in self.stored:
            if all(sizes.get(name, size) == size for name, size in workload.dimensions):
                return workload
        raise self._not_held()

    def _build(self, workload: Workload) -> Graph:
        if workload in self.stored:
            return self._graph_of(workload)
        for base, each in self.stored.items():
            if each.resizes and kind_of(base) == kind_of(workload):
                tokens = (workload.tokens or workload.extent) + workload.depth
                if each.longest and tokens > each.longest:
                    raise ConfigError(
                        f"{self.checkpoint.origin} takes up to {each.longest} tokens, and "
                        f"{tokens} were asked for. Choose fewer."
                    )
                return resized(self._graph_of(base), workload)
        raise self._not_held()

    def _graph_of(self, workload: Workload) -> Graph:
        if workload not in self._decoded:
            try:
                tree = msgspec.json.decode(self.stored[workload].graph)
                self._decoded[workload] = decode(tree, partial(_fetch, self._file))
            except (msgspec.MsgspecError, KeyError, TypeError) as error:
                raise self._unknown(error) from error
        return self._decoded[workload]

    def _not_held(self) -> ConfigError:
        held = "; ".join(each.label or "one size" for each in self.stored)
        return ConfigError(
            f"{self.checkpoint.origin} holds the model only at {held}. Pack it again, and add "
            "this size with --sequence-length, --image-size or --dimension."
        )

    def _unknown(self, error: Exception) -> Exception:
        """Its checksums hold, so a later release wrote it."""
        return self._file.unusable(
            f"holds what this tunebench does not know ({error}), and may be from a newer one"
        )
