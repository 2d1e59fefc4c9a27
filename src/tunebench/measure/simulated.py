"""How far from float64 an 8-bit plan may be: as far as its rounding takes a float64 model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tunebench.code_hash import code_hash
from tunebench.files import digest
from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.precision import BYTE_RANGES, Array, Math
from tunebench.ir.reference import exact_boundary, exact_model
from tunebench.ir.scales import rounded
from tunebench.lowering import eight_bit
from tunebench.lowering.eight_bit import Scales, in_eight_bits
from tunebench.measure.calibration import split_samples
from tunebench.measure.case import WORST_ELEMENT
from tunebench.measure.inspection import Reference, errors_of
from tunebench.measure.oracle import DISTINCT_ITEMS, Oracle

MARGIN = 2
"""One value that rounds the other way moves many after it, so two right runs differ this much."""


def simulated_model(graph: Graph, math: Math, scales: Scales, inputs: Sequence[Array]) -> Array:
    """In float64, but for the tensors and weights that are in 8 bits."""

    def compute(boundary: Boundary, given: Sequence[Array]) -> Array:
        read = list(given)
        for place, x in enumerate(boundary.inputs):
            if x.element and x.element in BYTE_RANGES:
                scale, values = scales[x.name], given[place].reshape(len(given[0]), -1, x.shape[-1])
                read[place] = rounded(
                    values / scale.by_channel(x.shape[-1]) + scale.zero, x.element
                )
        return exact_boundary(boundary, read)

    maths = {each.name: math for each in graph.boundaries}
    return exact_model(in_eight_bits(graph, maths, scales), inputs, compute)


def held_out(graph: Graph, samples: Sequence[Array], batch: int) -> Oracle:
    """Of the samples that a whole 8-bit plan is checked on. Random items may lie out of range."""
    _, unseen = split_samples(len(samples[0]))
    items = np.resize(unseen, min(batch, DISTINCT_ITEMS))
    return Oracle.of_model(graph, [x[items] for x in samples[: len(graph.inputs)]])


def simulation(graph: Graph, math: Math, scales: Scales, exact: Oracle) -> Oracle:
    """Of the same items as `exact`."""
    code = code_hash([Path(__file__), Path(eight_bit.__file__)])
    identity = digest([f"{code} {math} {scales}".encode()])
    return replace(exact, solve=partial(simulated_model, graph, math, scales), identity=identity)


def rounding_allowance(graph: Graph, math: Math, scales: Scales, exact: Oracle) -> float:
    """What to add to fp16's limit on the whole model, for the items of `exact`."""
    simulated, errors = simulation(graph, math, scales, exact), []
    for item in exact.items(DISTINCT_ITEMS):
        wanted = exact.answer(item)
        error = errors_of(simulated.answer(item), wanted)
        reference = Reference(wanted[None], np.zeros(1, int))
        found = reference.deviation(np.square(error), error / (np.abs(wanted) + reference.typical))
        errors += [found.relative, found.worst / WORST_ELEMENT]
    return round(MARGIN * max(errors), 3)
