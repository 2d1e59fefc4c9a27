"""Fourier transforms, as products with the transform's matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tunebench.frontends.onnx.operators.products import linear
from tunebench.frontends.onnx.operators.windows import Slide, windows
from tunebench.ir.precision import Array
from tunebench.ir.values import Constant, Declined, Value, known, rearranged, reshaped, sliced

LONGEST = 4096
"""The matrix of a real signal this long takes 64 MiB."""


def _matrix(length: int, given: int, parts: int, inverse: int, onesided: int) -> Array:
    """[outputs, their parts, the first `given` inputs, their parts]: real, then imaginary."""
    if length > LONGEST:
        raise Declined(f"of more than {LONGEST:,} points")
    outputs = length // 2 + 1 if onesided and not inverse else length
    turns = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length)
    turns = (turns / length if inverse else turns).astype(np.complex64)
    matrix = turns[np.outer(np.arange(outputs), np.arange(given)) % length]
    matrix = matrix[..., None] * np.array([1, 1j][:parts], np.complex64)
    if inverse and onesided:  # A frequency also stands for its mirror image, unless it is that.
        mirrored = 2 * np.arange(given)[:, None] % length > 0
        return np.where(mirrored, 2 * matrix.real, matrix.real)[:, None]
    return np.stack([matrix.real, matrix.imag], 1)


def _transformed(x: Value, matrix: Array) -> Value:
    """Along the last axis but one."""
    flat = reshaped(x, (*x.shape[:-2], -1))
    y = linear(flat, matrix.reshape(-1, flat.shape[-1]))
    return reshaped(y, (*x.shape[:-2], *matrix.shape[:2]))


def _dft(
    x: Value,
    points: Value | None = None,
    along: Value | None = None,
    *,
    opset: int,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """The axis was an attribute until opset 20."""
    axis = axis if opset < 20 else known(along, "an axis").item() if along else -2
    x, is_half = rearranged(x, lambda a: np.moveaxis(a, axis, -2)), inverse and onesided
    usual = 2 * (x.shape[-2] - 1) if is_half else x.shape[-2]
    length = known(points, "a length").item() if points else usual
    x = sliced(x, {-2: slice(length // 2 + 1 if is_half else length)})
    y = _transformed(x, _matrix(length, x.shape[-2], x.shape[-1], inverse, onesided))
    return rearranged(y, lambda a: np.moveaxis(a, -2, axis))


def _stft(
    signal: Value,
    step: Value,
    window: Value | None = None,
    points: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = reshaped(signal, (*signal.shape[:2], -1))  # PyTorch leaves the last axis off.
    _, samples, parts = signal.shape
    length = window.size if window else known(points, "a length").item() if points else samples
    frames = windows(signal, {1: Slide(samples, length, known(step, "a step").item())})
    frames = rearranged(frames, lambda a: a.swapaxes(2, 3))
    matrix = _matrix(length, length, parts, inverse=0, onesided=onesided)
    if isinstance(window, Constant):
        matrix = matrix * window.array[:, None]
    elif window:
        frames = frames * reshaped(window, (-1, 1))
    return _transformed(frames, matrix)


OPERATORS: dict[str, Callable[..., Any]] = {"DFT": _dft, "STFT": _stft}
