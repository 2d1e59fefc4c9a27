"""What a second size of an ONNX file takes from the first, and what it works out anew."""

import gc
import tracemalloc

import numpy as np
import onnxruntime
import pytest
from support.onnx_models import error_against_onnx_runtime, save

import tunebench
from tunebench.errors import NonFiniteError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.ir.weights import LazyArray

LENGTH = "shape = Shape<start=1, end=2>(x) length = Cast<to=1>(shape)"


def at_length(network, length):
    return network.graph(Workload(dimensions=(("T", length),)))


def worst_error(path, lengths):
    model, rng = tunebench.load(path, backend="cpu", dimensions={"T": 4}), np.random.default_rng(0)
    inputs = [{"x": rng.standard_normal((2, n, 8), np.float32)} for n in lengths]
    return max(error_against_onnx_runtime(model, path, each) for each in inputs)


@pytest.mark.parametrize("stored", [np.float32, np.float16])
def test_a_new_size_reads_and_folds_no_weight(tmp_path, monkeypatch, stored):
    text = """(float[N, T, 8] x) => (float[] y) {
        wide = Cast<to=1>(w) turned = Transpose(wide) product = MatMul(x, turned)
        y = Mul(product, scales)
    }"""
    path = save(tmp_path / "m.onnx", text, w=np.eye(16, 8, dtype=stored), scales=(16,))
    first = at_length(network := open_network(str(path)), 4)
    monkeypatch.setattr(OnnxFile, "array", None)
    monkeypatch.setattr(LazyArray, "_whole", None)
    monkeypatch.setattr("tunebench.frontends.onnx.translation.evaluated", None)
    monkeypatch.setattr("tunebench.frontends.onnx.is_quick", lambda *_: False)
    theirs, own = first.boundaries[-1], at_length(network, 7).boundaries[-1]
    assert own.output.shape == (7, 16)
    assert own.weights.data["weight"] is theirs.weights.data["weight"]


@pytest.mark.parametrize(
    "nodes",
    [
        "product = MatMul(x, w) y = Div(product, length)",
        "scaled = Div(w, length) y = MatMul(x, scaled)",
    ],
)
def test_a_weight_that_follows_the_size_is_each_sizes_own(tmp_path, nodes):
    text = f"(float[N, T, 8] x) => (float[] y) {{ {LENGTH} {nodes} }}"
    assert worst_error(save(tmp_path / "m.onnx", text, w=(8, 8)), (4, 7, 2, 4)) < 1e-6


def test_a_weight_that_overflows_at_one_size_is_refused_there(tmp_path):
    text = f"""(float[N, T, 8] x) => (float[] y) {{
        {LENGTH} product = MatMul(x, w) y = Mul(product, length)
    }}"""
    path = save(tmp_path / "m.onnx", text, w=np.eye(8, dtype=np.float32) * 1e36)
    at_length(network := open_network(str(path)), 4)
    with pytest.raises(NonFiniteError, match="holds inf"):
        at_length(network, 999)


def test_two_branches_may_give_one_name_to_unlike_constants(tmp_path):
    text = f"""(float[N, T, 8] x) => (float[] y) {{
        {LENGTH} is_long = Greater(length, five)
        chosen = If(is_long) <
            then_branch = long () => (float[8, 8] inner) {{ inner = Neg(w) }},
            else_branch = short () => (float[8, 8] inner) {{ inner = Abs(w) }}
        >
        turned = Transpose(chosen) y = MatMul(x, turned)
    }}"""
    path = save(tmp_path / "m.onnx", text, w=(8, 8), five=np.float32(5))
    assert worst_error(path, (4, 7, 3, 9)) < 1e-6


@pytest.mark.parametrize("lengths", [(4, 7, 3), (7, 4)])
def test_a_branchs_own_constant_hides_an_outer_one_only_there(tmp_path, monkeypatch, lengths):
    text = f"""(float[N, T, 8] x) => (float[] y) {{
        {LENGTH} is_long = Greater(length, five)
        chosen = If(is_long) <
            then_branch = long () => (float[] a) <float[1] scale = {{100}}> {{ a = Mul(x, scale) }},
            else_branch = short () => (float[] b) {{ b = Relu(x) }}
        >
        scaled = Mul(w, scale) product = MatMul(chosen, scaled) y = Add(product, scale)
    }}"""
    given = {"w": (8, 8), "five": np.float32(5), "scale": np.float32([2])}
    monkeypatch.setattr("tunebench.frontends.onnx.disagreement", lambda *_: None)
    assert worst_error(save(tmp_path / "m.onnx", text, **given), lengths) < 1e-6


def test_two_ifs_may_use_one_name_in_their_tails(tmp_path):
    def choice(result, source):
        return f"""{result} = If(is_long) <
            then_branch = long () => (int64[] at) {{ kept = Relu({source}) at = NonZero(kept) }},
            else_branch = short () => (int64[] at) {{ at = NonZero({source}) }}
        >"""

    text = f"""(float[N, T, 8] x) => (int64[] y) {{
        {LENGTH} is_long = Greater(length, five) minus = Neg(x)
        {choice("a", "x")} {choice("b", "minus")} y = Concat<axis=1>(a, b)
    }}"""
    assert worst_error(save(tmp_path / "m.onnx", text, five=np.float32(5)), (4, 7)) == 0


def test_a_model_keeps_a_folded_weight_once_and_not_the_steps_to_it(tmp_path):
    text = """(float[N, T, 1024] x) => (float[] y) {
        wide = Cast<to=1>(w) centred = Sub(wide, zero) scaled = Mul(centred, scale)
        y = MatMul(x, scaled)
    }"""
    w = np.random.default_rng(0).integers(-99, 99, (1024, 1024), np.int8)
    path = save(tmp_path / "m.onnx", text, w=w, zero=np.float32(1), scale=np.float32(0.01))
    x = np.ones((1, 7, 1024), np.float32)
    tunebench.load(path, backend="cpu", dimensions={"T": 4})(x)  # Modules are imported now.
    tracemalloc.start()
    model = tunebench.load(path, backend="cpu", dimensions={"T": 4})
    y = model(x)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.2 * 4 * w.size
    np.testing.assert_allclose(y, x @ ((w - 1) * 0.01), atol=1e-3)


def test_hundreds_of_scales_fold_into_one_weight(tmp_path):
    scales = " ".join(f"p{n + 1} = Mul(p{n}, scale)" for n in range(300))
    text = f"(float[N, T, 8] x) => (float[] y) {{ p0 = MatMul(x, w) {scales} y = Relu(p300) }}"
    path = save(tmp_path / "m.onnx", text, w=(8, 8), scale=np.float32(1.001))
    assert worst_error(path, (4, 7)) < 1e-5


def test_onnx_runtime_takes_a_branch_whose_node_has_the_name_of_a_reused_tensor(tmp_path):
    text = f"""(float[N, T, 8] x) => (float[] y) {{
        {LENGTH} is_long = Greater(length, five)
        chosen = If(is_long) <
            then_branch = long () => (float[] a) {{ ["a"] minus = Neg(x) a = Relu(minus) }},
            else_branch = short () => (float[] b) {{ b = Abs(x) }}
        >
        a = Sin(chosen) y = Neg(a)
    }}"""
    path = save(tmp_path / "m.onnx", text, five=np.float32(5))
    session = onnxruntime.InferenceSession(OnnxFile(path).for_a_session())
    x = np.random.default_rng(0).standard_normal((2, 7, 8), np.float32)
    np.testing.assert_allclose(
        session.run(None, {"x": x})[0], -np.sin(np.maximum(-x, 0)), atol=1e-6
    )
