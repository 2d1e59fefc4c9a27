"""Models that end in sizes which depend on the data, with and without ONNX Runtime."""

import sys

import numpy as np
import onnxruntime
import pytest
from support.onnx_models import DETECTOR, save, save_detector

import tunebench
from tunebench.errors import InputError, UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.frontends.onnx.operators import OPERATORS

CONSTANTS = {"w": (6, 6), "zero": np.float32(0), "one": np.int64([1]), "start": np.int64([0])}
COUNT = (
    "p = Greater(h, zero) q = Cast<to = 1>(p) s = ReduceSum<keepdims = 0>(q) c = Cast<to = 7>(s)"
)
TAILS = {
    "NonZero": "r = Relu(h) i = NonZero(r) t = Transpose(i) y = GatherND(h, t)",
    "Compress": "g = ReduceMax<keepdims = 0>(h, start) p = Less(g, zero) y = Compress(g, p)",
    "Unique": "r = Round(h) y = Unique(r)",
    "TopK": f"{COUNT} k = Unsqueeze(c, start) f = Flatten<axis = 0>(h) y, i = TopK(f, k)",
    "Slice": f"{COUNT} k = Unsqueeze(c, start) z = Slice(h, start, k, one) y = Tanh(z)",
    "Range": "r = Relu(h) s = ReduceSum<keepdims = 0>(r) u = Exp(zero) y = Range(zero, s, u)",
    "If": """r = Relu(h) i = NonZero(r) n = Size(i) e = Cast<to = 9>(n)
        y = If(e) <then_branch = a () => (float[?, ?] f) { f = Cast<to = 1>(i) },
                   else_branch = b () => (float[?, ?] g) { g = Neg(h) }>""",
}


@pytest.fixture(params=["with", "without"])
def _either_way(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def wanted(path, **inputs):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)


def ending_in(folder, tail, rows="N"):
    text = f"(float[{rows}, 6] x) => (float[] y, float[{rows}, 6] h) {{ h = MatMul(x, w) {tail} }}"
    return save(folder / "model.onnx", text, **CONSTANTS)


@pytest.mark.parametrize("cause", TAILS)
@pytest.mark.usefixtures("_either_way")
def test_a_tail_gives_what_onnx_runtime_gives(tmp_path, cause):
    path = ending_in(tmp_path, TAILS[cause])
    model = tunebench.load(path, backend="cpu")
    assert f"a tail on the CPU from {cause.replace('If', 'NonZero')} on" in repr(model)
    for x in (random(1, 6), random(3, 6), np.zeros((1, 6), np.float32)):
        found = model(x)
        assert list(found) == ["y", "h"]
        for ours, theirs in zip(found.values(), wanted(path, x=x), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(("most", "least"), [(5, 0.5), (1000, 0.1), (0, 0.1), (5, 2)])
@pytest.mark.usefixtures("_either_way")
def test_a_detector_keeps_the_boxes_that_onnx_runtime_keeps(tmp_path, centred, most, least):
    text = DETECTOR.replace("center_point_box = 1", f"center_point_box = {centred}")
    path, x = save_detector(tmp_path, text, most, least), random(2, 300, 8)
    model = tunebench.load(path, backend="cpu")
    (boxes, chosen), found = wanted(path, x=x), model(x)
    np.testing.assert_array_equal(found["chosen"], chosen, strict=True)
    np.testing.assert_allclose(found["kept"], boxes, atol=1e-5)
    assert model.last_call.items == 2


def test_a_tail_that_reads_the_batch_size_sees_the_real_one(tmp_path):
    tail = "n = Shape<end = 1>(h) f = Cast<to = 1>(n) u = Unique(h) y = Mul(u, f)"
    path, x = ending_in(tmp_path, tail), random(3, 6)
    found = tunebench.load(path, backend="cpu")(x)
    np.testing.assert_allclose(found["y"], wanted(path, x=x)[0], atol=1e-5)


def test_several_runs_of_a_fixed_batch_give_a_list(tmp_path):
    path, x = ending_in(tmp_path, TAILS["NonZero"], rows=2), random(6, 6)
    model = tunebench.load(path, backend="cpu")
    found = model(x)
    assert found["h"].shape == (6, 6)
    for ours, rows in zip(found["y"], np.split(x, 3), strict=True):
        np.testing.assert_allclose(ours, wanted(path, x=rows)[0], atol=1e-5)
    with pytest.raises(InputError, match="depends on the data"):
        model(x, out=np.empty(9, np.float32))


def test_a_tail_that_no_output_needs_is_dropped(tmp_path):
    model = tunebench.load(ending_in(tmp_path, "r = Relu(h) i = NonZero(r) y = Neg(h)"))
    assert list(model(random(1, 6))) == ["y", "h"]


@pytest.mark.usefixtures("_either_way")
def test_inputs_that_the_tail_cannot_take_are_named(tmp_path):
    path = ending_in(tmp_path, f"{COUNT} k = Unsqueeze(c, start) y, i = TopK<axis = 0>(h, k)")
    with pytest.raises(InputError, match="tail, from TopK on, cannot run on these inputs"):
        tunebench.load(path, backend="cpu")(np.concatenate([random(1, 6), -random(1, 6)]))


@pytest.mark.usefixtures("_either_way")
def test_a_misread_body_is_found_in_spite_of_its_tail(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Abs"])
    with pytest.raises(UnknownArchitectureError, match="our r is off by"):
        open_network(str(ending_in(tmp_path, TAILS["NonZero"]))).graph().require_own("it")


def test_much_of_a_model_is_no_tail(tmp_path):
    text = """(float[N, 1024] x) => (float[?, 1100] y) {
        m = ReduceMax<keepdims = 0>(x, one) i = NonZero(m) j = Squeeze(i, start)
        r = Gather(x, j) y = MatMul(r, w) }"""
    path = save(tmp_path / "model.onnx", text, **CONSTANTS | {"w": (1024, 1100)})
    (reason,) = open_network(str(path)).graph().unsupported.reasons
    assert "from NonZero through much of the model" in reason
