"""A boundary of an 8-bit plan with NumPy: it rounds what a GPU rounds, and sums in fp32."""

from collections.abc import Callable

import numpy as np

from tunebench.backends.base import Site
from tunebench.devices.base import Launch
from tunebench.devices.cpu import view
from tunebench.ir import ops, scales
from tunebench.ir.precision import BYTE_RANGES, WIDE_TYPES, Array


def _weights(site: Site) -> ops.Weights:
    weights = dict(site.weights)
    if site.problem.x.element == "float16" and isinstance(site.problem.op, ops.Conv | ops.Linear):
        weights["weight"] = weights["weight"].astype(np.float16).astype(np.float32)
    return scales.unscaled_weights(weights, np.float32)


def bind_simulated(compute: Callable[..., Array], site: Site) -> Launch:
    problem, kept = site.problem, site.storage.arrays
    inputs = [view(*pair) for pair in zip(site.inputs, problem.inputs, strict=True)]
    outputs = {x.element: view(site.output.part(at, x.nbytes), x) for at, x in problem.output.parts}
    key = " ".join([site.name, problem.math, *site.variants.values()])
    weights = kept[key] = kept.get(key) or _weights(site)

    def launch() -> None:
        given = [x if x.dtype.name in WIDE_TYPES else x.astype(np.float32) for x in inputs]
        result = compute(problem.op, weights, *scales.unscaled_inputs(weights, given))
        for element, output in outputs.items():
            if element in BYTE_RANGES:
                np.copyto(output, scales.rounded(scales.output_codes(weights, result), element))
            else:
                np.copyto(output, result)

    return launch
