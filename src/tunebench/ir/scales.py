"""Tensors that are stored in 8 bits: their scales, and how values are rounded to them.

A boundary that reads or writes one has some more weights, each with a number for each channel:

- `weight_scale`: its input is in 8 bits, and so is `weight`. This times their sums is the product.
- `residual_scale`: this times its residual is what it adds.
- `output_scale`: what it stores is its result over this, plus any `output_zero`, and rounded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebench.ir.precision import BYTE_RANGES, Array, ByteType, ElementType, Math, numpy_type

NOTCHES, LAST_NOTCH = 16, 255
"""A channel's scale is a whole number of notches under the largest, and so many halve it."""
FP8_DIGITS, FP8_LEAST_NORMAL = 3, 2.0**-6


@dataclass(frozen=True)
class Scale:
    """What the codes of one tensor stand for: (code - zero) times their channel's scale."""

    element: ByteType
    largest: float
    notches: bytes = b""
    """One for each channel, unless all have the same scale."""
    zero: int = 0
    """Only a file's own scales have one."""

    @classmethod
    def at_least(cls, element: ByteType, by_channel: Array) -> "Scale":
        largest = float(by_channel.max())
        notches = np.floor(NOTCHES * np.log2(largest / by_channel)).clip(0, LAST_NOTCH)
        return cls(element, largest, notches.astype(np.uint8).tobytes() if notches.any() else b"")

    @property
    def math(self) -> Math:
        return "fp8" if self.element == "float8_e4m3fn" else "int8"

    def by_channel(self, channels: int) -> Array:
        notches = np.frombuffer(self.notches or bytes(channels), np.uint8)
        return (self.largest * 2 ** (notches / -NOTCHES)).astype(np.float32)


def saturated(codes: Array, element: ElementType) -> Array:
    return np.clip(codes, *BYTE_RANGES[element])


def rounded(codes: Array, element: ElementType) -> Array:
    """As a GPU converts: to the nearest, with ties to even. An integer takes NaN as 0."""
    within = saturated(codes, element)
    whole = within if element == "float8_e4m3fn" else np.rint(np.where(np.isnan(within), 0, within))
    return np.asarray(whole, numpy_type(element))


def half_spacing(codes: Array, element: ElementType) -> Any:
    """The most that rounding moves each of these."""
    if element != "float8_e4m3fn":
        return 0.5
    _, exponents = np.frexp(np.maximum(np.abs(codes), FP8_LEAST_NORMAL))
    return np.ldexp(np.ones((), codes.dtype), exponents - FP8_DIGITS - 2)


def output_codes(weights: Mapping[str, Any], result: Array) -> Array:
    """What a boundary is to store for its result, before that is rounded."""
    scale = np.asarray(weights["output_scale"])
    codes = result.reshape(-1, len(scale)) / scale + np.asarray(weights.get("output_zero", 0))
    return np.asarray(codes, result.dtype).reshape(result.shape)


def output_values(weights: Mapping[str, Any], codes: Array) -> Array:
    """The result that a boundary's stored codes stand for."""
    scale = np.asarray(weights["output_scale"])
    steps = codes.astype(np.float32).reshape(-1, len(scale)) - weights.get("output_zero", 0)
    return np.asarray(steps * scale).reshape(codes.shape)


def unscaled_weights(weights: Mapping[str, Any], kind: type[np.floating[Any]]) -> Mapping[str, Any]:
    """Those with which an operation's formula gives the product of codes."""
    if "weight_scale" not in weights:
        return weights
    codes, scale = (np.asarray(weights[name], kind) for name in ("weight", "weight_scale"))
    return {**weights, "weight": codes * scale.reshape(-1, *[1] * (codes.ndim - 1))}


def unscaled_inputs(weights: Mapping[str, Any], inputs: Sequence[Array]) -> Sequence[Array]:
    """The scale of a product's first input is folded into its weights."""
    if "residual_scale" not in weights:
        return inputs
    return inputs[0], inputs[1] * np.asarray(weights["residual_scale"])
