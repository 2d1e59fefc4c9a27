"""A faultless kernel must pass its check, whatever a map's domain is and whatever follows it."""

import numpy as np
import pytest
from support.onnx_models import EMULATED, check_boundaries, save

from tunebench.frontends import open_network
from tunebench.ir.precision import LARGEST_HALF
from tunebench.measure.oracle import Oracle

WEIGHTS = {
    "last": [-1],
    "places": np.arange(1024, dtype=np.float32) * 16,
    "gains": (1024,),
    **{name: np.float32(x) for name, x in {"twenty": 20, "far": 1000, "slight": 1e-3}.items()},
}
CASES = {  # What follows `x` and its softmax `p`, and the boundaries of that.
    "a logarithm of a negation": ("a = LogSoftmax(x) b = Neg(a) y = Log(b)", "Softmax Map"),
    "roots of both signs": (
        "l = LogSoftmax(x) a = Neg(l) b = Sqrt(a) c = Sqrt(p) y = Add(b, c)",
        "Softmax Softmax Map",
    ),
    "a narrow domain": ("a = Mul(p, twenty) y = Asin(a)", "Softmax Map"),
    "a distant domain": ("a = Sub(x, twenty) y = Log(a)", "Map"),
    "results that would be subnormal": (
        "a = Mul(x, slight) b = Mul(a, a) y = Softmax(b)",
        "Map Softmax",
    ),
    "an expected place": ("a = Mul(p, places) y = ReduceSum(a, last)", "Softmax Map Reduce"),
    "a sum of large squares": (
        "a = Mul(p, twenty) y = ReduceSumSquare(a, last)",
        "Softmax AfterMap",
    ),
    "a norm of a large offset": (
        "a = Tanh(x) b = Add(a, far) y = LayerNormalization(b, gains)",
        "Map LayerNorm",
    ),
    "a norm of a flat curve": (
        "a = Mul(x, slight) b = Sigmoid(a) y = LayerNormalization <epsilon = 1e-12> (b, gains)",
        "AfterMap",
    ),
}


def saved(name, folder):
    text = f"(float[batch, 4, 1024] x) => (float[] y) {{ p = Softmax(x) {CASES[name][0]} }}"
    return save(folder / "m.onnx", text, **WEIGHTS)


@pytest.mark.parametrize("name", CASES)
def test_the_answers_of_a_check_fit_fp16_and_float32_meets_them(name, tmp_path):
    boundaries = open_network(str(path := saved(name, tmp_path))).graph().boundaries
    assert " ".join(type(each.op).__name__ for each in boundaries) == CASES[name][1]
    for each in boundaries:
        assert np.abs(Oracle.of_boundary(each).answer(0)).max() <= LARGEST_HALF
    check_boundaries(path)


@pytest.mark.parametrize("name", [pytest.param(name, marks=EMULATED) for name in CASES])
def test_the_kernels_pass_that_check_in_fp16(name, tmp_path):
    check_boundaries(saved(name, tmp_path), "fp16")
