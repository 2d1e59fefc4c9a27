"""Descriptors for Hopper's tensor copy engine (TMA). Reads outside the tensor give zero."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

from tunebench.devices.base import Buffer
from tunebench.devices.driver import api, call
from tunebench.devices.launches import Descriptor
from tunebench.ir.ops import Conv
from tunebench.ir.precision import ELEMENT_BYTES, PRECISIONS, Math

DESCRIPTOR_BYTES = 128
# With TFLOAT32 the engine rounds as it copies; the tensor cores alone would cut the low bits off.
DATA_TYPES = {"fp32": "FLOAT32", "tf32": "TFLOAT32", "fp16": "FLOAT16", "bf16": "BFLOAT16"}
DATA_TYPES |= {"int8": "UINT8", "fp8": "UINT8"}


def _tensor(buffer: Buffer, shape: Sequence[int], math: Math) -> list[Any]:
    size, inner_first = ELEMENT_BYTES[PRECISIONS[math].weights], list(reversed(shape))
    return [
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{DATA_TYPES[math]}"),
        len(shape),
        buffer.address,
        [api.cuuint64_t(extent) for extent in inner_first],
        [api.cuuint64_t(size * prod(inner_first[:axis])) for axis in range(1, len(shape))],
    ]


def _encode(
    kind: str, buffer: Buffer, arguments: list[Any], steps: Sequence[int], swizzle: str
) -> bytes:
    encoded = call(
        f"cuTensorMapEncode{kind}",
        *arguments,
        [api.cuuint32_t(step) for step in steps],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    descriptor = Descriptor(ctypes.string_at(encoded.getPtr(), DESCRIPTOR_BYTES))
    descriptor.buffer = buffer
    return descriptor


def tiled(
    buffer: Buffer, shape: Sequence[int], box: Sequence[int], math: Math, swizzled: bool = True
) -> bytes:
    """Copies one `box` of the tensor at a time."""
    extents = [api.cuuint32_t(extent) for extent in reversed(box)]
    swizzle = f"{box[-1] * ELEMENT_BYTES[PRECISIONS[math].weights]}B" if swizzled else "NONE"
    return _encode(
        "Tiled", buffer, [*_tensor(buffer, shape, math), extents], [1] * len(shape), swizzle
    )


def im2col(buffer: Buffer, shape: Sequence[int], op: Conv, pixels: int, math: Math) -> bytes:
    """Copies what one filter tap sees at `pixels` consecutive outputs, 128 bytes of each."""
    (top, left), (height, width), (down, across) = op.padding, op.window, op.stride
    corners = [-left, -top], [left - width + 1, top - height + 1]
    channels = 128 // ELEMENT_BYTES[PRECISIONS[math].weights]
    arguments = [*_tensor(buffer, shape, math), *corners, channels, pixels]
    return _encode("Im2col", buffer, arguments, [1, across, down, 1], swizzle="128B")
