"""Runs an encoder's call on its real tokens alone. Padded positions of the result hold zeros."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np

from tunebench.code_hash import code_hash
from tunebench.devices.launches import ceil_div, round_up
from tunebench.errors import ConfigError, DoesNotFitError, InvalidGeometryError, SourceError
from tunebench.files import cached, digest
from tunebench.frontends.network import Workload
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.lowering import packing
from tunebench.lowering.packing import POSITIONS, SPANS, PackedEncoder, packed
from tunebench.runtime.sizes import Sizes
from tunebench.runtime.transfers import Batch

FEWEST_TOKENS = 16
STEPS_AN_OCTAVE = 8
"""Tokens are rounded up to one of these, so that few executables serve every count."""
SHORT_LENGTH = 3
OTHER_SIZE = ConfigError, InvalidGeometryError, SourceError
"""What a model raises for a length that it cannot take."""


def _bucket(tokens: int) -> int:
    octave = 1 << tokens.bit_length() - 1
    return round_up(tokens, max(FEWEST_TOKENS, octave // STEPS_AN_OCTAVE))


class Packer:
    """Turns padded rows into batches for one packed encoder."""

    def __init__(self, encoder: PackedEncoder, sizes: Sizes) -> None:
        self.encoder, self._sizes = encoder, sizes
        self._graph: Callable[[int], Graph] = lru_cache(encoder.graph)
        self._names = [port.tensor.name for port in encoder.padded.inputs]
        self.mask = [port.tensor.content for port in encoder.padded.inputs].index("padding_mask")
        """Its place among the inputs."""
        self._reads_first = not all(each.per_token for each in encoder.columns)

    @cached_property
    def takes_shorter(self) -> bool:
        """An export's constants may depend on its length, so two shorter imports must agree."""
        padded, network, longest = self.encoder.padded, self._sizes.network, self.encoder.length

        def agrees_at(length: int) -> bool:
            with suppress(*OTHER_SIZE):
                workload = network.workload_of([(1, length)] * len(padded.inputs))
                short = packed(network.graph(workload))
                return bool(short and short.length == length and self.encoder.extends(short))
            return False

        def agrees() -> bytes:
            lengths = {min(SHORT_LENGTH, longest - 1), longest - 1}
            return b"1" * all(map(agrees_at, lengths))

        if not padded.imported:
            return True
        code = code_hash([Path(__file__), Path(packing.__file__)])
        key = digest(map(str.encode, (network.checkpoint.identity, padded.identity, code)))
        return bool(cached(f"imports/packed-{key}", agrees))

    def batches(
        self, sizes: Sizes, inputs: Sequence[Array], result: Array, items: slice
    ) -> Iterator[Batch]:
        """Each input is [items, length], and each item of the result has its outputs in a row."""
        kept = inputs[self.mask][items] != 0
        run = kept | (np.arange(kept.shape[1]) == 0) if self._reads_first else kept
        ends = run.sum(1).cumsum()
        token_bytes = ceil_div(sizes.budget.item_bytes(self.encoder.padded), self.encoder.length)
        room, first = sizes.budget.nbytes // token_bytes, 0
        most = min(room, max(kept.shape[1], sizes.largest_batch * sizes.graph.inputs[0].shape[0]))
        while first < len(ends):
            before = ends[first - 1] if first else 0
            end = int(ends.searchsorted(before + most, "right"))
            if end == first:
                raise DoesNotFitError(
                    f"One item has {ends[first] - before} tokens, and a batch has room for {room}. "
                    "Raise batch_bytes or fill_ratio, free some memory, or pass a shorter input."
                )
            rows, own = slice(first, end), slice(items.start + first, items.start + end)
            given = dict(zip(self._names, (x[own] for x in inputs), strict=True))
            yield self._batch(sizes, given, kept[rows], run[rows], result[own], own)
            first = end

    def _batch(
        self,
        sizes: Sizes,
        given: dict[str, Array],
        kept: Array,
        run: Array,
        result: Array,
        items: slice,
    ) -> Batch:
        """`run` has the kept tokens, and a padded first one whose output is needed all the same."""
        owners, places = run.nonzero()
        count, tokens = len(places), _bucket(len(places))
        ends = np.bincount(owners).cumsum()
        starts = np.concatenate([[0], ends[:-1]])

        spans = np.arange(tokens)[:, None] + (0, 1)  # A token that fills the bucket sees itself.
        first_keys = starts + (run[:, 0] > kept[:, 0])
        spans[:count, 0], spans[:count, 1] = first_keys[owners], ends[owners]
        inputs = []
        for tensor in self.encoder.inputs:
            values = spans if tensor is SPANS else np.zeros(tokens, np.int64)
            if tensor is POSITIONS:
                values[:count] = self._positions(given, run, places)
            elif tensor is not SPANS:
                values[:count] = given[tensor.name][run]
            inputs.append(values)

        def unpack(output: Array) -> None:
            rows, left = output.reshape(tokens, -1), 0
            for each in self.encoder.columns:
                found = rows[:count, each.span]
                width = found.shape[1] * (run.shape[1] if each.per_token else 1)
                target, left = result[:, left : left + width], left + width
                if not each.per_token:
                    target[...] = found[starts]
                elif count == run.size:
                    target[...] = found.reshape(len(run), -1)
                else:
                    target.reshape(*run.shape, -1)[owners, places] = found
                if each.per_token and run is not kept:
                    target[~kept[:, 0], : found.shape[1]] = 0

        workload = Workload(sequence_length=tokens)
        executable = partial(sizes.executable, self._graph(tokens), workload, 1)
        clear = partial(result.view(np.uint8).fill, 0) if count < run.size else None
        return Batch(items, executable, inputs, result, unpack, clear)

    def _positions(self, given: dict[str, Array], run: Array, places: Array) -> Array:
        if (padding_id := self.encoder.padding_id) is None:
            return places
        real = given[self._names[0]] != padding_id
        positions: Array = (real.cumsum(1) * real + padding_id)[run]
        return positions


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
