"""Chooses the scale of each tensor that can be stored in 8 bits, from the user's samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from random import Random

import msgspec
import numpy as np

from tunebench.code_hash import code_hash
from tunebench.errors import NonFiniteError
from tunebench.files import cached, digest
from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.precision import BYTE_RANGES, EIGHT_BIT, Array, Math
from tunebench.ir.reference import exact_boundary, exact_model
from tunebench.ir.scales import Scale
from tunebench.lowering import eight_bit
from tunebench.lowering.eight_bit import Readers, Scales
from tunebench.lowering.file_scales import file_scales
from tunebench.measure.oracle import Oracle

ITEMS_AT_ONCE = 4
FP8_HEADROOM = 2
"""Over the largest value that was seen. It costs a float no precision."""
PEAK_POWERS, WEIGHT_POWERS, HEADROOMS = (0, 0.25, 0.5, 0.75, 1), (0, 0.25, 0.5), (1, 1.25, 1.6, 2)
"""In int8, a channel's range grows with its peak and shrinks with its weights, by such powers."""
FAINTEST = 1e-3
"""A channel counts as having at least this share of the largest one's peak, or weights."""
NEIGHBOURS = 4
"""A guess at how many values of an item saturate where its peak does."""


def split_samples(count: int) -> tuple[list[int], list[int]]:
    """Those that calibration and the mixed search see, and those that judge the result.

    A file may be sorted by class.
    """
    order = Random(0).sample(range(count), count)
    return order[: count // 2], order[count // 2 :]


@dataclass
class _Seen:
    """Of one tensor, for each item and channel."""

    peaks: list[Array] = field(default_factory=list)
    squares: list[Array] = field(default_factory=list)
    """Their means."""
    rows: int = 1

    def add(self, values: Array) -> None:
        """[items, rows, channels]"""
        self.peaks += list(np.abs(values).max(1))
        self.squares += list(np.square(values).mean(1))
        self.rows = values.shape[1]


def _floored(x: Array) -> Array:
    return np.maximum(x, FAINTEST * x.max()) if x.any() else np.ones_like(x)


class _IntegerRanges:
    """Finds the range of each channel under which a tensor's readers are expected to err least.

    A narrow range rounds its channel finely. But new inputs may pass it, and as it is folded into
    the weights it leaves those of the channel few codes.
    """

    def __init__(self, seen: _Seen, top: int, weights: Sequence[Array], is_added: bool) -> None:
        self._peaks, self._rows, self._top = np.stack(seen.peaks), seen.rows, top
        self._squares = _floored(np.sqrt(np.mean(seen.squares, 0))) ** 2
        filters = [each.reshape(len(each), -1, each.shape[-1]) for each in weights]
        gains = [np.square(each).sum((0, 1), np.float64) for each in filters]
        self._sizes = _floored(np.sqrt(sum(gains, np.zeros_like(self._squares))))
        signals = [max(float(each @ self._squares), np.finfo(float).tiny) for each in gains]
        self._harm = sum(each / signal for each, signal in zip(gains, signals, strict=True))
        """Of a squared error in each channel, relative to what its readers compute."""
        self._harm += is_added / self._squares.sum()
        self._filters = [
            (np.abs(each).max(1), each.shape[1] / signal)
            for each, signal in zip(filters, signals, strict=True)
        ]

    def _covering(self, peaks: Array, powers: tuple[float, float]) -> Array:
        """The narrowest ranges of this form that hold these items."""
        highest = _floored(peaks.max(0))
        form = highest ** powers[0] / self._sizes ** powers[1]
        return np.asarray(form * (highest / form).max())

    def _rounding_of_weights(self, ranges: Array) -> float:
        steps = [np.square((x * ranges).max(1) / 127).sum() * share for x, share in self._filters]
        return float(sum(steps) / 12 * (self._squares / ranges**2).sum())

    def _rounding(self, ranges: Array) -> float:
        return float((self._harm * np.minimum((ranges / self._top) ** 2 / 12, self._squares)).sum())

    def _saturation(self, powers: tuple[float, float], headroom: float) -> float:
        """Of each half of the items, under the ranges that the other half gives."""
        halves = (self._peaks[::2], self._peaks[1::2]) if len(self._peaks) > 1 else ()
        excess = sum(
            np.square((tried - headroom * self._covering(known, powers)).clip(0)).sum(0)
            for known, tried in zip(halves, halves[::-1], strict=True)
        )
        share = min(NEIGHBOURS / self._rows, 1) / len(self._peaks)
        return float(np.sum(self._harm * excess) * share)

    def best(self) -> Array:
        options = []
        for powers in product(PEAK_POWERS, WEIGHT_POWERS):
            ranges = self._covering(self._peaks, powers)
            of_weights = self._rounding_of_weights(ranges)
            options += [
                (of_weights + self._rounding(n * ranges) + self._saturation(powers, n), n * ranges)
                for n in HEADROOMS
            ]
        return min(options, key=lambda option: option[0])[1]


def _observed(readers: Readers, samples: Sequence[Array]) -> dict[str, _Seen]:
    seen = {name: _Seen() for name in readers.roundable}

    def compute(boundary: Boundary, inputs: Sequence[Array]) -> Array:
        result = exact_boundary(boundary, inputs)
        if boundary.name in seen:
            if not np.isfinite(result).all():
                raise NonFiniteError(
                    f"On the samples, {boundary.name} holds NaN or infinity, so no scale fits it. "
                    "Give samples on which the model's values are finite."
                )
            seen[boundary.name].add(
                result.reshape(len(result), -1, readers.channels(boundary.name))
            )
        return result

    for first in range(0, len(samples[0]), ITEMS_AT_ONCE):
        exact_model(readers.graph, [x[first : first + ITEMS_AT_ONCE] for x in samples], compute)
    return seen


def _scale(readers: Readers, name: str, seen: _Seen, math: Math) -> Scale:
    element = readers.element(name, math)
    _, top = BYTE_RANGES[element]
    if math == "fp8":
        return Scale(element, FP8_HEADROOM * float(np.max(seen.peaks) or 1) / top)
    weights = [each.weights["weight"] for each in readers.products_of(name)]
    fitting = [each for each in weights if each.shape[-1] == readers.channels(name)]
    ranges = _IntegerRanges(seen, top, fitting, readers.is_added(name)).best()
    return Scale.at_least(element, ranges / top)


def _calibrated(graph: Graph, samples: Sequence[Array]) -> dict[Math, Scales]:
    """For each 8-bit math. The items pass through the float64 model once, and that is cached."""

    def solve() -> bytes:
        readers = Readers(graph)
        seen = _observed(readers, samples).items()
        return msgspec.json.encode(
            {math: {x: _scale(readers, x, each, math) for x, each in seen} for math in EIGHT_BIT}
        )

    code = code_hash([Path(__file__), Path(eight_bit.__file__)])
    key = digest([f"{Oracle.of_model(graph, samples).key} {code}".encode()])
    found = msgspec.json.decode(cached(f"scales/{key}", solve), type=dict[Math, dict[str, Scale]])
    return dict(found)


def scales_for(graph: Graph, samples: Sequence[Array], maths: Iterable[Math]) -> dict[Math, Scales]:
    """For each 8-bit one of `maths` that can have any: a file's own, or from half the samples."""
    seen, _ = split_samples(len(samples[0]) if samples else 0)
    found: dict[Math, Scales] = {}
    for math in (each for each in maths if each in EIGHT_BIT):
        if math == "int8" and (own := file_scales(graph)):
            found[math] = own
        elif seen:
            found[math] = _calibrated(graph, [x[seen] for x in samples])[math]
    return found
