"""Runs an encoder's call on its real tokens alone. Padded positions of the result hold zeros."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np

from tunebench.code_hash import code_hash
from tunebench.devices.launches import ceil_div
from tunebench.errors import ConfigError, DoesNotFitError, InvalidGeometryError, SourceError
from tunebench.files import cached, digest
from tunebench.frontends.network import Network, Workload
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.lowering import packing
from tunebench.lowering.packing import PackedEncoder, packed
from tunebench.lowering.token_types import with_token_types
from tunebench.packs.network import PackNetwork
from tunebench.runtime.packed_layout import PackedLayout
from tunebench.runtime.sizes import Sizes
from tunebench.runtime.transfers import Batch

KEPT_LENGTHS = 256
"""The layout of one unpadded sentence depends only on its length."""
SHORT_LENGTH = 3
OTHER_SIZE = ConfigError, InvalidGeometryError, SourceError
"""What a model raises for a length that it cannot take."""


def _graph_and_workload(
    encoder: PackedEncoder, tokens: int, sequences: int
) -> tuple[Graph, Workload]:
    return encoder.graph(tokens, sequences), Workload(sequence_length=tokens)


def _token_limits(encoder: PackedEncoder, sizes: Sizes) -> tuple[int, int]:
    """How many fit in the budget, and how many the largest batch has."""
    token_bytes = ceil_div(sizes.budget.item_bytes(encoder.padded), encoder.length)
    usual = sizes.largest_batch * sizes.graph.inputs[0].shape[0]
    return sizes.budget.nbytes // token_bytes, usual


def _layout_of_one(encoder: PackedEncoder, length: int) -> PackedLayout:
    kept = np.ones((1, length), bool)
    return PackedLayout(encoder, kept, kept)


def takes_shorter(network: Network, encoder: PackedEncoder) -> bool:
    """An export's constants may depend on its length, so two shorter imports must agree."""
    padded, longest = encoder.padded, encoder.length

    def agrees_at(length: int) -> bool:
        with suppress(*OTHER_SIZE):
            workload = network.workload_of([(1, length)] * len(padded.inputs))
            short = packed(network.graph(workload))
            return bool(short and short.length == length and encoder.extends(short))
        return False

    def agrees() -> bytes:
        lengths = {min(SHORT_LENGTH, longest - 1), longest - 1}
        return b"1" * all(map(agrees_at, lengths))

    if not padded.imported:
        return True
    if isinstance(network, PackNetwork):
        return network.takes_shorter(padded)
    code = code_hash([Path(__file__), Path(packing.__file__)])
    key = digest(map(str.encode, (network.checkpoint.identity, padded.identity, code)))
    return bool(cached(f"imports/packed-{key}", agrees))


class Packer:
    """Turns padded rows into batches for one packed encoder."""

    def __init__(self, encoder: PackedEncoder, sizes: Sizes) -> None:
        self.encoder, self._sizes = encoder, sizes
        self._sized = lru_cache(partial(_graph_and_workload, encoder))
        self._limits = lru_cache(partial(_token_limits, encoder))
        self._unpadded = lru_cache(KEPT_LENGTHS)(partial(_layout_of_one, encoder))
        self._names = [port.tensor.name for port in encoder.padded.inputs]
        self.mask = [port.tensor.content for port in encoder.padded.inputs].index("padding_mask")
        """Its place among the inputs."""
        self._reads_first = not (encoder.pooling or all(x.per_token for x in encoder.columns))

    @cached_property
    def with_types(self) -> "Packer":
        """The same, for calls that give token types."""
        encoder = packed(with_token_types(self.encoder.padded))
        assert encoder
        return Packer(encoder, self._sizes)

    @cached_property
    def takes_shorter(self) -> bool:
        return takes_shorter(self._sizes.network, self.encoder)

    def batches(
        self, sizes: Sizes, inputs: Sequence[Array], result: Array, items: slice
    ) -> Iterator[Batch]:
        """Each input is [items, length], and each item of the result has its outputs in a row."""
        for own, layout in self._layouts(sizes, inputs[self.mask], items):
            graph, workload = self._sized(layout.tokens, layout.sequences)
            given = {name: x[own] for name, x in zip(self._names, inputs, strict=True)}
            executable = partial(sizes.executable, graph, workload, 1)
            yield Batch(own, executable, layout.pack(given), result[own], layout)

    def _layouts(
        self, sizes: Sizes, mask: Array, items: slice
    ) -> Iterator[tuple[slice, PackedLayout]]:
        """Of each batch, with its items. It has as many as the budget allows."""
        kept, length = mask[items] != 0, mask.shape[1]
        run = kept | (np.arange(length) == 0) if self._reads_first else kept
        room, usual = self._limits(sizes)
        most, first = min(room, max(length, usual)), 0
        if 0 < np.count_nonzero(run) <= most:
            alone = kept.size == length == np.count_nonzero(kept)
            yield items, self._unpadded(length) if alone else PackedLayout(self.encoder, kept, run)
            return
        ends = run.sum(1).cumsum()
        while first < len(ends):
            before = ends[first - 1] if first else 0
            end = int(ends.searchsorted(before + most, "right"))
            if end == first:
                raise DoesNotFitError(
                    f"One item has {ends[first] - before} tokens, and a batch has room for {room}. "
                    "Raise batch_bytes or fill_ratio, free some memory, or pass a shorter input."
                )
            layout = PackedLayout(self.encoder, kept[first:end], run[first:end])
            yield slice(items.start + first, items.start + end), layout
            first = end


class Packers:
    """Finds the packed form of a loaded model, where it has one, for each length that arrives."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes

    @cached_property
    def _known(self) -> list[Packer]:
        encoders = filter(None, map(packed, self._sizes.graphs.values()))
        return [Packer(each, self._sizes) for each in encoders]

    def for_shapes(self, shapes: Sequence[Shape]) -> Packer | None:
        if len(set(shapes)) > 1 or len(shapes[0]) != 2 or not shapes[0][1] or not self._known:
            return None
        length, longest = shapes[0][1], max(self._known, key=lambda each: each.encoder.length)
        if length > longest.encoder.length and longest.takes_shorter:
            longest = self._longer(length, len(shapes)) or longest
        if length < longest.encoder.length and longest.takes_shorter:
            return longest
        return next((each for each in self._known if each.encoder.length == length), None)

    def _longer(self, length: int, inputs: int) -> Packer | None:
        """For the next power of two if the model can take that, so that this is seldom done."""
        for wanted in (1 << (length - 1).bit_length(), length):
            with suppress(*OTHER_SIZE):
                workload = self._sizes.network.workload_of([(1, wanted)] * inputs)
                if encoder := packed(self._sizes.graph_at(workload)):
                    planned = self._sizes.graphs.values()
                    self._known[:] = [x for x in self._known if x.encoder.padded in planned]
                    self._known.append(Packer(encoder, self._sizes))
                    return self._known[-1]
        return None
