"""The macros and arguments of kernels that read or write tensors in 8 bits."""

import numpy as np

from tunebench.backends.base import Site
from tunebench.devices.base import Buffer
from tunebench.devices.compiler import C_TYPES
from tunebench.devices.launches import Argument, divisor
from tunebench.ir.precision import Array
from tunebench.ir.problem import Problem

ALL_TABLES = 4
SCALE_FREE = "none", "relu", "leaky_relu", "abs"
"""The activations that a positive factor may go before."""


def fewest_tables(problem: Problem, activation: str) -> int:
    """That a product needs whose residual is as wide as its output."""
    if not problem.output.has_codes:
        return 1 + problem.is_scaled
    return ALL_TABLES - (activation in SCALE_FREE)


def table_macros(problem: Problem, tables: int = ALL_TABLES) -> dict[str, int | str]:
    """For kernels/scaled.cuh."""
    added = problem.inputs[1] if problem.inputs[1:] else problem.output
    return {"TABLES": tables, "ADDED": C_TYPES[added.element]} if problem.is_scaled else {}


def tables_of(site: Site, count: int = ALL_TABLES) -> Array:
    """Those of kernels/scaled.cuh. With fewer than all, the output's gain is in the others."""
    bias, scales = site.weights["bias"], ("weight_scale", "residual_scale", "output_scale")
    *before, last = (site.weights.get(name, np.ones_like(bias)) for name in scales)
    tables = [bias, *before, 1 / last] if count == ALL_TABLES else np.stack([bias, *before]) / last
    return np.asarray(tables[:count], np.float32)


def output_argument(site: Site) -> Argument:
    """The `Output` of kernels/output.cuh."""
    layout, weights = site.problem.output, site.weights
    if not layout.has_codes:
        return site.output
    start, codes = layout.parts[-1]
    gains = site.constant("output gains", lambda: 1 / weights["output_scale"])
    whole: Buffer | None = site.output if layout.twin else None
    zero = float(weights["output_zero"][0]) if "output_zero" in weights else 0.0
    return whole, site.output.part(start, codes.nbytes), gains, divisor(gains.nbytes // 4), zero, 0
