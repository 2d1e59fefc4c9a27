"""A descriptor for the tensor copy engine, of equal matrices that lie anywhere in one buffer."""

from tunebench.devices.base import Buffer
from tunebench.devices.driver import api
from tunebench.devices.launches import INDEX_LIMIT
from tunebench.devices.tensor_maps import _encode, _tensor
from tunebench.ir.ops.base import Pair
from tunebench.ir.precision import ELEMENT_BYTES, PRECISIONS, Math


def row_map(buffer: Buffer, shape: Pair, pitch: int, box: Pair, math: Math) -> bytes:
    """Copies a swizzled `box` of a matrix whose rows are `pitch` elements apart.

    A third coordinate says where the matrix starts, in units of 16 bytes. So one descriptor serves
    any number of outer axes, with any strides.
    """
    size = ELEMENT_BYTES[PRECISIONS[math].activations]
    *tensor, _ = _tensor(buffer, (INDEX_LIMIT * size // 16, *shape), math)
    strides = [api.cuuint64_t(n) for n in (pitch * size, 16)]
    extents = [api.cuuint32_t(n) for n in (*reversed(box), 1)]
    return _encode("Tiled", buffer, [*tensor, strides, extents], [1, 1, 1], f"{box[1] * size}B")
