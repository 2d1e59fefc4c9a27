"""The largest relative L2 error that a whole model may show.

In a quantised model, one value that rounds the other way moves many after it. How many depends on
the model, so that is measured.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.near_ties import quantises
from tunebench.ir.precision import PRECISIONS, Array, Math
from tunebench.ir.random_inputs import sample_item
from tunebench.ir.reference import exact_boundary, exact_model

TIGHTEST_QUANTISED, LOOSEST_QUANTISED = 0.03, 0.2
"""One step of a byte is about a hundredth of a usual value. Two right runs of an int8 MiniLM, with
and without ONNX Runtime's fusions, differ by 0.11."""
NUDGE, MARGIN = 2**-8, 3
"""The nudge is several of fp16's roundings."""


def model_limit(graph: Graph, math: Math, for_peer: bool = False) -> float:
    """A peer's kernels may round to bytes in more places than the file does."""
    usual = PRECISIONS[math].model_error
    if graph.quantised and for_peer:
        return LOOSEST_QUANTISED
    if not (graph.quantised and any(map(quantises, graph.boundaries))):
        return usual
    measured = round(usual + MARGIN * _sensitivity(graph), 2)
    return min(max(measured, TIGHTEST_QUANTISED), LOOSEST_QUANTISED)


@lru_cache(maxsize=1)
def _sensitivity(graph: Graph) -> float:
    """The most that any tensor of floats moves, when each is nudged as it is made."""
    rng, moves = np.random.default_rng(0), [0.0]

    def compute(boundary: Boundary, inputs: Sequence[Array]) -> Array:
        output = np.array(exact_boundary(boundary, inputs))
        if output.dtype.kind == "f" and boundary.output.content != "integers":
            exact, nudged = output[:1], output[1:]
            nudged *= 1 + NUDGE * rng.uniform(-1, 1, nudged.shape)
            kept = np.isfinite(exact) & np.isfinite(nudged)
            size = np.linalg.norm(exact[kept])
            moves.append(float(np.linalg.norm(nudged[kept] - exact[kept]) / size) if size else 0)
        return output

    twice = [np.stack([sample_item(port.tensor, rng)] * 2) for port in graph.inputs]
    with np.errstate(all="ignore"):
        exact_model(graph, twice, compute)
    return max(moves)
