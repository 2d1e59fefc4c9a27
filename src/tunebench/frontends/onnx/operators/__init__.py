"""How each ONNX operator that we implement turns values into values.

A function takes the node's inputs by position, with None for one left out, and its attributes by
keyword. An attribute that it does not name is declined. It may also ask for `opset`, the `types`
of its inputs and the number of `outputs`. With `**window` it takes the attributes of
`windows.slides`.
"""

from collections.abc import Callable
from typing import Any

from tunebench.frontends.onnx.operators import (
    arithmetic,
    attention,
    convolution,
    fourier,
    grid_sample,
    movement,
    pooling,
    products,
    quantised,
    ranking,
    recurrent,
    reductions,
    resampling,
    scattering,
)

FAMILIES = (
    arithmetic,
    attention,
    convolution,
    fourier,
    grid_sample,
    movement,
    pooling,
    products,
    quantised,
    ranking,
    recurrent,
    reductions,
    resampling,
    scattering,
)
OPERATORS: dict[str, Callable[..., Any]] = {
    name: function for family in FAMILIES for name, function in family.OPERATORS.items()
}
