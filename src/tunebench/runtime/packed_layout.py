"""Where the real tokens of padded rows lie once they are packed, and the way back."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tunebench.devices.launches import round_up
from tunebench.ir.precision import Array
from tunebench.lowering.packing import PLACES, POSITIONS, SEQUENCES, SPANS, PackedEncoder

FEWEST_TOKENS = 16
STEPS_AN_OCTAVE = 8
"""Tokens are rounded up to one of these, so that few executables serve every count."""


def rounded_tokens(tokens: int, steps_an_octave: int) -> int:
    octave = 1 << tokens.bit_length() - 1
    return round_up(tokens, max(FEWEST_TOKENS, octave // steps_an_octave))


def _filled_up(values: Array, length: int) -> Array:
    longer = np.zeros((length, *values.shape[1:]), np.int64)
    longer[: len(values)] = values
    return longer


class PackedLayout:
    """All that follows from the mask of one batch. It does not change once it is made."""

    def __init__(self, encoder: PackedEncoder, kept: Array, run: Array) -> None:
        """`run` has the kept tokens, and a padded first one whose output is needed all the same."""
        self._encoder, self._kept, (rows, length) = encoder, kept, run.shape
        self._taken = taken = run.ravel().nonzero()[0]
        self.tokens = rounded_tokens(len(taken), STEPS_AN_OCTAVE)
        self._leaves_gaps = len(taken) < run.size and any(x.per_token for x in encoder.columns)
        self.sequences = 1 << (rows - 1).bit_length() if encoder.pooling else 0

        edges = taken.searchsorted(np.arange(0, run.size + 1, length))
        self._starts = edges[:-1]
        bounds = np.empty((rows, 2), np.int64)
        bounds[:, 0], bounds[:, 1] = self._starts, edges[1:]
        self._runs_padding = len(taken) > np.count_nonzero(kept)
        if self._runs_padding:
            bounds[:, 0] += run[:, 0] > kept[:, 0]
        # A token that only fills the bucket sees itself.
        spans = np.arange(1, 2 * self.tokens + 1).reshape(-1, 2) >> 1
        spans[: len(taken)] = bounds.repeat(edges[1:] - self._starts, 0)
        places = _filled_up(taken % length, self.tokens)
        self._made = {SPANS.name: spans, PLACES.name: places, POSITIONS.name: places}
        if encoder.pooling:
            self._made[SEQUENCES.name] = _filled_up(bounds, self.sequences)

    def pack(self, given: Mapping[str, Array]) -> Sequence[Array]:
        """The packed encoder's inputs, from the padded one's. The ids come first among those."""
        if (padding_id := self._encoder.padding_id) is not None:
            real = next(iter(given.values())) != padding_id
            given = {**given, POSITIONS.name: real.cumsum(1) * real + padding_id}
        return [
            _filled_up(given[x.name].take(self._taken), self.tokens)
            if x.name in given
            else self._made[x.name]
            for x in self._encoder.inputs
        ]

    def clear(self, result: Array) -> None:
        """Zeros what `unpack` leaves. One fill of it all is as quick as picking out the padding."""
        if self._leaves_gaps:
            result.view(np.uint8).fill(0)

    def sources(self) -> Iterator[tuple[slice, Array]]:
        """For each output: its columns, and the token that goes to each place of each item, or -1.

        A GPU unpacks by these, unless the encoder pools.
        """
        tokens = np.full(self._kept.shape, -1, np.int32)
        tokens.put(self._taken, np.arange(len(self._taken)))
        if self._runs_padding:
            tokens[~self._kept] = -1
        for each in self._encoder.columns:
            yield each.span, tokens if each.per_token else self._starts[:, None].astype(np.int32)

    def unpack(self, result: Array, output: Array) -> None:
        """Each row of `result` has one item's outputs, one after another."""
        items, length = self._kept.shape
        if self.sequences:
            result[...] = output.reshape(self.sequences, -1)[:items]
            return
        rows, left = output.reshape(self.tokens, -1)[: len(self._taken)], 0
        for each in self._encoder.columns:
            found = rows[:, each.span]
            width = found.shape[1] * (length if each.per_token else 1)
            target, left = result[:, left : left + width], left + width
            if not each.per_token:
                target[...] = found[self._starts]
            elif len(found) == self._kept.size:
                target[...] = found.reshape(items, -1)
            else:
                target.reshape(items, length, -1)[np.divmod(self._taken, length)] = found
            if each.per_token and self._runs_padding:
                target[~self._kept[:, 0], : found.shape[1]] = 0
