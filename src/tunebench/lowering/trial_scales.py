"""The boundaries that are checked and timed in an 8-bit math, with scales that suit random inputs.

No kernel's time depends on its scales, so measuring needs no calibration, and outlives it.
"""

from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.precision import BYTE_RANGES, EIGHT_BIT, Array, Math
from tunebench.ir.random_inputs import TYPICAL_CODE, sample_item
from tunebench.ir.reference import exact_boundary
from tunebench.ir.scales import NOTCHES, Scale
from tunebench.ir.weights import LazyArray, LazyWeights
from tunebench.lowering.eight_bit import Readers, Scales, in_eight_bits
from tunebench.lowering.file_scales import file_scales

REACH = 3
"""Of an output's codes, in standard deviations. A few results then saturate."""


def _unlike(channels: int) -> Array:
    """Notches that differ, so that a kernel which takes another channel's scale is wrong."""
    return np.random.default_rng(0).integers(0, NOTCHES, channels, np.uint8)


def trial_scales(graph: Graph, math: Math) -> Scales:
    readers = Readers(graph)
    return {
        x: Scale(readers.element(x, math), 1 / TYPICAL_CODE, _unlike(readers.channels(x)).tobytes())
        for x in readers.roundable
    }


def fitted(boundary: Boundary) -> Boundary:
    """With an output scale under which its results on random inputs fill the range of codes."""
    weights, output = boundary.weights.data, boundary.output
    if "output_scale" not in weights:
        return boundary
    (channels,) = weights["output_scale"].shape

    @cache
    def scale() -> Array:
        rng = np.random.default_rng(0)
        result = exact_boundary(boundary, [sample_item(x, rng)[None] for x in boundary.inputs])
        squares = np.square(result).reshape(-1, channels).mean(0)
        spread = np.sqrt((squares + squares.mean()) / 2) if squares.any() else 1
        _, top = BYTE_RANGES[output.twin or output.element or ""]
        return np.asarray(REACH * spread / top * 2 ** (_unlike(channels) / NOTCHES))

    refitted = weights | {"output_scale": LazyArray((channels,), scale)}
    return replace(boundary, weights=LazyWeights(refitted))


def as_measured(graph: Graph, math: Math) -> Graph:
    return _with_trial_scales(graph, math) if math in EIGHT_BIT else graph


@lru_cache(maxsize=len(EIGHT_BIT))
def _with_trial_scales(graph: Graph, math: Math) -> Graph:
    maths = {each.name: math for each in graph.boundaries}
    if math == "int8" and (own := file_scales(graph)):
        return in_eight_bits(graph, maths, own)
    scaled = in_eight_bits(graph, maths, trial_scales(graph, math))
    return replace(scaled, boundaries=tuple(map(fitted, scaled.boundaries)))
