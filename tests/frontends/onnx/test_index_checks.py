"""An index that a model computes, and that is out of range, is an error as in ONNX Runtime."""

import numpy as np
import pytest
from support.doubles.emulator import needs_the_emulator
from support.onnx_models import check_boundaries, error_against_onnx_runtime, on_the_emulator, save

import tunebench
from tunebench.errors import InputError
from tunebench.frontends import open_network

INPUTS = "(float[N, 5] x, int64[N, 2] i)"
BODIES = {
    "ScatterElements": """(float[N, 5] y) { u = Slice(x, zero, two, one) v = Neg(u)
        y = ScatterElements<axis = 1>(x, j, v) }""",
    "Gather": "(int64[N, 2] y) { y = Gather(large, j) }",
    "GatherElements": "(bool[N, 2] y) { u = GatherElements<axis = 1>(x, j) y = Less(u, half) }",
    "GatherND": "(int64[N, 1] y) { u = GatherND(cube, j) y = ArgMax<axis = 1>(u) }",
}


def saved(tmp_path, body):
    text = f"{INPUTS} => {body.replace('{', '{ j = Add(i, one)', 1)}"
    numbers = {name: np.int64([n]) for n, name in enumerate(("zero", "one", "two"))}
    tables = {"large": np.arange(5) << 40, "cube": (5, 5, 3), "half": np.float32(0.5)}
    return save(tmp_path / "m.onnx", text, **numbers, **tables)


def inputs_with(index):
    x = np.random.default_rng(0).standard_normal((11, 5), np.float32)
    return {"x": x, "i": np.array([[0, 2]] * 10 + [[1, index - 1]])}


@pytest.mark.parametrize("operator", BODIES)
def test_it_is_named_in_an_error(tmp_path, operator):
    model = tunebench.load(path := saved(tmp_path, BODIES[operator]), backend="cpu")
    for index in (4, -5):
        wanted, inputs = tunebench.load(path, backend="onnxruntime"), inputs_with(index)
        np.testing.assert_array_equal(model(**inputs), wanted(**inputs), strict=True)
        out = np.zeros_like(wanted(**inputs))
        np.testing.assert_array_equal(model(**inputs, out=out), wanted(**inputs))
    for index in (5, -6, 1 << 40):
        with pytest.raises(InputError, match=f"{operator} node .* out of range"):
            model(**inputs_with(index))
    check_boundaries(path)


@pytest.mark.slow
@needs_the_emulator
def test_the_kernels_find_it_in_fp16(tmp_path):
    model = on_the_emulator(path := saved(tmp_path, BODIES["ScatterElements"]), "fp16")
    assert error_against_onnx_runtime(model, path, inputs_with(4)) < 1e-3
    with pytest.raises(InputError, match="out of range"):
        model(**inputs_with(5))


@pytest.mark.parametrize(
    "body",
    [
        "(float[N, 2] y) { y = GatherElements<axis = 1>(x, j) }",
        "(int64[N, 2] y) { v, k = TopK(x, two) y = Gather(large, k) }",
        "(int64[N, 2] y) { k = Mod(j, two) y = Gather(large, k) }",
        "(int64[N, 2] y) { y = Gather(large, i) }",
    ],
)
def test_it_costs_nothing_where_it_cannot_happen_or_shows_anyway(tmp_path, body):
    assert not open_network(str(saved(tmp_path, body))).graph().index_checks
