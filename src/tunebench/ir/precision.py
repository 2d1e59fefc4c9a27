"""Precisions, which users choose with `math`, and the element types that they store."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from tunebench.cores import usable_cores
from tunebench.errors import ConfigError

Array = NDArray[Any]
Math = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
WideType = Literal["int64", "uint64", "float64"]
"""For what float32 cannot hold. A tensor of such a type has it in every math mode."""
WIDE_TYPES: tuple[WideType, ...] = get_args(WideType)
ByteType = Literal["qint8", "quint8", "float8_e4m3fn"]
"""Their values are codes, which mean something only with a scale."""
BYTE_RANGES: dict[str, tuple[int, int]] = {
    "qint8": (-128, 127),
    "quint8": (0, 255),
    "float8_e4m3fn": (-448, 448),
}
ElementType = Literal["float32", "float16", "bfloat16", WideType, ByteType]
ELEMENT_BYTES: dict[ElementType, int] = {"float32": 4, "float16": 2, "bfloat16": 2}
ELEMENT_BYTES |= dict.fromkeys(WIDE_TYPES, 8) | dict.fromkeys(get_args(ByteType), 1)
LARGEST_HALF = float(np.finfo(np.float16).max)
EXACT_INTEGERS = 1 << 24
"""Integers that cannot pass this are held and computed in float32."""
BLOCK_ELEMENTS, THREADS = 1 << 21, min(16, usable_cores())
"""A large weight is handled in blocks of rows side by side, which also keeps temporaries small."""


@dataclass(frozen=True)
class Precision:
    """All that the rest of the code knows of a precision. Sums are float32, or exact."""

    activations: ElementType
    weights: ElementType
    """If they are bytes, so are the tensors that products multiply them with."""
    boundary_error: float
    """The largest relative L2 error against float64 that one boundary may show."""
    model_error: float
    aliases: tuple[str, ...] = ()
    tensor_cores: bool = True
    """Whether products may use them. The cpu backend has those that do not, and 8 bits."""
    least_tier: int = 75
    automatic: bool = True
    """Whether it is tuned on a GPU without being named."""
    least_capability: int = 75
    """Of the card, where that takes more than its tier."""


PRECISIONS: dict[Math, Precision] = {
    "fp32": Precision("float32", "float32", 2e-5, 1e-4, ("float32",), tensor_cores=False),
    "tf32": Precision("float32", "float32", 2e-3, 1e-2, least_tier=80),
    "fp16": Precision("float16", "float16", 3e-3, 2e-2, ("float16", "half")),
    "bf16": Precision(
        "bfloat16", "bfloat16", 2e-2, 1e-1, ("bfloat16",), least_tier=80, automatic=False
    ),
    "int8": Precision("float16", "qint8", 3e-3, 2e-1, automatic=False),
    "fp8": Precision(
        "float16", "float8_e4m3fn", 3e-3, 2e-1, least_tier=80, automatic=False, least_capability=89
    ),
}
MATHS = tuple(PRECISIONS)
"""From the most precise to the least."""
EIGHT_BIT = tuple(math for math, each in PRECISIONS.items() if each.weights in BYTE_RANGES)
"""These need scales. What they cannot run in 8 bits, they run as fp16 does."""
MATH_ALIASES = {alias: math for math, each in PRECISIONS.items() for alias in each.aliases}


def parse_math(text: str) -> Math:
    name = str(text).lower()
    for math in MATHS:
        if math == MATH_ALIASES.get(name, name):
            return math
    raise ConfigError(f"Unknown math {text!r}. Choose from {', '.join(MATHS)}.")


@cache
def numpy_type(element: ElementType) -> np.dtype[Any]:
    if element not in ("bfloat16", "float8_e4m3fn"):
        return np.dtype(element.removeprefix("q"))
    import ml_dtypes  # Takes over a second, so only those who need it pay.

    kind: np.dtype[Any] = np.dtype(getattr(ml_dtypes, element))
    return kind


def converted(values: Array, element: ElementType) -> Array:
    """Contiguous, and copied only if need be. One core takes half a minute over 8B weights."""
    kind = numpy_type(element)
    if values.dtype == kind or values.size <= 2 * BLOCK_ELEMENTS:
        return np.ascontiguousarray(values, kind)
    result = np.empty(values.shape, kind)
    targets, sources = (np.array_split(x, THREADS) for x in (result, values))
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(partial(np.copyto, casting="unsafe"), targets, sources))
    return result


def zero_padded(values: Array, margins: Sequence[tuple[int, int]]) -> Array:
    """With no margin, it is not copied."""
    return np.pad(values, margins) if any(map(any, margins)) else values


def as_operand(values: Array, math: Math) -> Array:
    """Weights as a matrix product in `math` reads them."""
    precision = PRECISIONS[math]
    stored = converted(values, precision.weights)
    if not (precision.tensor_cores and precision.activations == "float32"):
        return stored
    # Tensor cores cut the low 13 bits off, which would shrink every weight. Round instead.
    rounded: Array = (stored.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return rounded.view(np.float32)
