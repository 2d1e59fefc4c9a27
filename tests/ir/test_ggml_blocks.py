"""The values of GGML's blocks, against the `gguf` package's."""

import gguf
import numpy as np
import pytest

from tunebench.ir.ggml_blocks import BLOCK_TYPES


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_bytes_have_the_values_that_gguf_gives_them(name):
    kind = BLOCK_TYPES[name]
    blocks = np.random.default_rng(0).integers(256, size=(300, kind.nbytes), dtype=np.uint8)
    with np.errstate(invalid="ignore"):  # Some of the factors are infinite.
        found, wanted = (
            kind.values(blocks),
            gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]),
        )
    np.testing.assert_array_equal(found.reshape(300, kind.size), wanted, strict=True)
