"""GGML's blocks of 4 to 8 bits: their sizes, and their values.

The `gguf` package gives the same values, but a few rows at a time and so on one core.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tunebench.ir.precision import Array


def _half(blocks: Array, at: int) -> Array:
    """[blocks, 1]"""
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds its lowest fields first, then its next ones, and so on."""
    runs, shifts = packed.reshape(len(packed), -1, 1, run), np.arange(0, 8, bits, dtype=np.uint8)
    fields: Array = runs >> shifts[:, None] & (1 << bits) - 1
    return fields.reshape(len(packed), -1)


def _five_bits(blocks: Array, at: int) -> Array:
    tops = np.unpackbits(blocks[:, at : at + 4], axis=1, bitorder="little")
    codes: Array = _fields(blocks[:, at + 4 :], 4, 16) | tops << 4
    return codes


def _scaled(codes: Array, scales: Array, offsets: Array | None = None) -> Array:
    """`scales` and `offsets` have a column for each equal part of a block."""
    values = codes.reshape(*scales.shape, -1).astype(np.float32)
    values *= scales[..., None]
    if offsets is not None:
        values += offsets[..., None]
    return values


def _centred(codes: Array, middle: int) -> Array:
    return codes.view(np.int8) - middle


def _with_minima(blocks: Array, codes: Array) -> Array:
    """Each of eight parts has a scale and a minimum of 6 bits, in 12 bytes."""
    first, second, rest = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    minima = np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return _scaled(codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minima)


def _q4_0(blocks: Array) -> Array:
    return _scaled(_centred(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0))


def _q4_1(blocks: Array) -> Array:
    return _scaled(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Array) -> Array:
    return _scaled(_centred(_five_bits(blocks, 2), 16), _half(blocks, 0))


def _q5_1(blocks: Array) -> Array:
    return _scaled(_five_bits(blocks, 4), _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: Array) -> Array:
    return _scaled(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _q4_k(blocks: Array) -> Array:
    return _with_minima(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _with_minima(blocks, codes)


def _q6_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _scaled(_centred(codes, 32), _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


class BlockType(NamedTuple):
    size: int
    """The neighbouring weights of a row that a block holds."""
    nbytes: int
    scales: slice
    """The bytes of its one or two float16 factors."""
    values: Callable[[Array], Array]
    """In float32 and in order, of blocks that are the rows of a matrix of bytes."""


BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, slice(0, 2), _q4_0),
    "Q4_1": BlockType(32, 20, slice(0, 4), _q4_1),
    "Q5_0": BlockType(32, 22, slice(0, 2), _q5_0),
    "Q5_1": BlockType(32, 24, slice(0, 4), _q5_1),
    "Q8_0": BlockType(32, 34, slice(0, 2), _q8_0),
    "Q4_K": BlockType(256, 144, slice(0, 4), _q4_k),
    "Q5_K": BlockType(256, 176, slice(0, 4), _q5_k),
    "Q6_K": BlockType(256, 210, slice(208, 210), _q6_k),
}
"""Q4_1, Q5_0 and Q5_1 are what llama.cpp's quantiser puts where the others do not fit."""
