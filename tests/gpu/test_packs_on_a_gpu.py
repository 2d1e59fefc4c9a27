"""A pack of a real tune, in a process that can compile nothing."""

import sys

import numpy as np
import pytest
from support.packs import pack
from support.tiny import images, run, tune

import tunebench

pytestmark = pytest.mark.gpu

SCRIPT = """
import pathlib, sys
sys.modules["cuda.bindings.nvrtc"] = None
import numpy as np, tunebench
model = tunebench.load(sys.argv[1], strict=True)
np.savez(sys.argv[2], **{name: model(x) for name, x in np.load(sys.argv[2]).items()})
print(model.device, model.math, "libcudnn" in pathlib.Path("/proc/self/maps").read_text())
"""


def test_a_pack_gives_what_its_source_gives_with_no_nvrtc(tmp_path):
    tune(tmp_path, backends=["cuda"], batches=[1, 4], math=["fp16"])
    source, results = tmp_path / "tiny.safetensors", tmp_path / "results"
    original = tunebench.load(source, results, driver_only=True)
    inputs = {"one": images(1), "four": images(4), "three": images(3), "larger": images(2, 45)}
    np.savez(arrays := tmp_path / "arrays.npz", **inputs)
    path, cache = pack(source, results, driver_only=True), tmp_path / "empty"
    done = run(sys.executable, "-c", SCRIPT, path, arrays, TUNEBENCH_CACHE=str(cache))
    assert done.stdout.split() == ["cuda", "fp16", "False"], done.stderr
    assert not cache.exists()

    found = np.load(arrays)
    for name in ("one", "four"):
        np.testing.assert_array_equal(found[name], original(inputs[name]))
    for name in ("three", "larger"):  # Another of the pack's kernels may stand in.
        np.testing.assert_allclose(found[name], original(inputs[name]), rtol=2e-2, atol=2e-2)
