"""Math modes, and the element types that they store."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from tunebench.errors import ConfigError

Array = NDArray[Any]
Math = Literal["fp32", "tf32", "fp16", "bf16"]
ElementType = Literal["float32", "float16", "bfloat16", "int64"]

MATHS: tuple[Math, ...] = get_args(Math)
"""From the most precise to the least."""

ACTIVATION_TYPE: dict[Math, ElementType] = {
    "fp32": "float32",
    "tf32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}
ELEMENT_BYTES: dict[ElementType, int] = {"float32": 4, "float16": 2, "bfloat16": 2, "int64": 8}
LARGEST_HALF = float(np.finfo(np.float16).max)
EXACT_INTEGERS = 1 << 24
"""Imported models compute on integers in float32, which is exact up to here."""
MATH_ALIASES = {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class ErrorLimit:
    """The largest relative L2 error against float64 that a math mode may show."""

    boundary: float
    model: float


ERROR_LIMITS: dict[Math, ErrorLimit] = {
    "fp32": ErrorLimit(2e-5, 1e-4),
    "tf32": ErrorLimit(2e-3, 1e-2),
    "fp16": ErrorLimit(3e-3, 2e-2),
    "bf16": ErrorLimit(2e-2, 1e-1),
}


def parse_math(text: str) -> Math:
    name = str(text).lower()
    for math in MATHS:
        if math == MATH_ALIASES.get(name, name):
            return math
    raise ConfigError(f"Unknown math {text!r}. Choose from {', '.join(MATHS)}.")


def numpy_type(element: ElementType) -> np.dtype[Any]:
    if element != "bfloat16":
        return np.dtype(element)
    import ml_dtypes  # Takes over a second, so only those who need it pay.

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def as_operand(values: Array, math: Math) -> Array:
    """Weights as a matrix product in `math` reads them."""
    stored = np.ascontiguousarray(values, numpy_type(ACTIVATION_TYPE[math]))
    if math != "tf32":
        return stored
    # Tensor cores cut the low 13 bits off, which would shrink every weight. Round instead.
    rounded: Array = (stored.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return rounded.view(np.float32)
