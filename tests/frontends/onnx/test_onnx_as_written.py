"""Files as exporters and converters really write them."""

import numpy as np
import onnx
import pytest
from support.onnx_models import error_against_onnx_runtime, save

import tunebench
from tunebench.errors import ConfigError, InputError, WeightsFileError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload, dimensions_from

CACHED = """(float[N, new, 8] x, float[N, seen, 8] past)
    => (float[N, new, 8] y, float[N, all, 8] present, float[N, seen, 8] old) {
    k = MatMul(x, w) present = Concat<axis = 1>(past, k) t = Transpose<perm = [0, 2, 1]>(present)
    s = MatMul(x, t) p = Softmax(s) y = MatMul(p, present) old = MatMul(past, w) }"""


def random(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def load(path, **dimensions):
    return tunebench.load(path, backend="cpu", dimensions=dimensions)


def sizes_of(path, **asked):
    workload = Workload(dimensions=dimensions_from(asked))
    return dict(open_network(str(path)).complete(workload).dimensions)


def test_nodes_may_be_out_of_order_in_a_subgraph_too(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        y = If(yes) <then_branch = a () => (float[N, 4] c) { c = Neg(b) b = Tanh(r) },
                     else_branch = b () => (float[N, 4] d) { d = Abs(r) }>
        r = Relu(x) }"""
    model, x = load(save(tmp_path / "m.onnx", text, yes=np.array(True))), random(3, 4)
    np.testing.assert_allclose(model(x), -np.tanh(np.maximum(x, 0)), atol=1e-6)


def test_a_cycle_through_a_subgraph_is_named(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        y = If(yes) <then_branch = a () => (float[N, 4] c) { c = Neg(r) },
                     else_branch = b () => (float[N, 4] d) { d = Abs(x) }>
        r = Relu(y) }"""
    with pytest.raises(WeightsFileError, match=r"form a cycle: [yr] depends on itself"):
        load(save(tmp_path / "m.onnx", text, yes=np.array(True)))


@pytest.mark.parametrize("loaded_at", [0, 3])
def test_a_cache_grows_from_nothing(tmp_path, loaded_at):
    path = save(tmp_path / "m.onnx", CACHED, w=(8, 8))
    model, past = load(path, new=5, seen=loaded_at), np.empty((2, 0, 8), np.float32)
    for new in (5, 1, 1):
        x = random(2, new, 8)
        found = model(x=x, past=past)
        wanted = onnx.reference.ReferenceEvaluator(str(path)).run(None, {"x": x, "past": past})
        for ours, theirs in zip(found.values(), wanted, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
        past = found["present"]
    assert past.shape == (2, 7, 8)


def test_the_first_input_may_have_no_rows(tmp_path):
    text = """(float[seen, 4] past, float[new, 4] x) => (float[all, 4] y, float[2] c) {
        y = Concat<axis = 0>(past, x) c = Neg(w) }"""
    model = load(save(tmp_path / "m.onnx", text, w=(2,)), seen=0, new=2)
    np.testing.assert_array_equal(model(np.empty((0, 4)), random(2, 4))["y"], random(2, 4))
    with pytest.raises(InputError, match="no elements"):
        load(save(tmp_path / "c.onnx", CACHED, w=(8, 8)), new=1, seen=0)(*np.empty((2, 1, 0, 8)))


def test_the_only_output_may_be_empty(tmp_path):
    text = "(float[N, T] x) => (float[N, U] y) { y = Slice(x, one, end, one) }"
    path = save(tmp_path / "m.onnx", text, one=np.int64([1]), end=np.int64([99]))
    assert load(path, T=1)(random(3, 1)).shape == (3, 0)


def test_an_output_may_be_listed_twice_or_be_an_input_or_a_constant(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y, float[N, 4] x, float[N, 4] y, float[2] w) {
        y = Neg(x) }"""
    x, w = random(3, 4), np.float32([1, 2])
    found = load(save(tmp_path / "m.onnx", text, w=w))(x)
    assert list(found) == ["y", "x", "w"]
    for name, wanted in {"y": -x, "x": x, "w": w}.items():
        np.testing.assert_array_equal(found[name], wanted)


@pytest.mark.parametrize("name", ["label", "out", "self", "inputs", "serving_default_x:0"])
def test_an_input_may_have_any_name(tmp_path, name):
    text = f'(float[N, 4] x, float[N, 4] "{name}") => (float[N, 4] y) {{ y = Sub(x, "{name}") }}'
    model, x, out = load(save(tmp_path / "m.onnx", text)), random(3, 4), np.empty((3, 4), "f4")
    np.testing.assert_array_equal(model(**{"x": x, name: 2 * x}), -x)
    assert model.last_call.label == "m.onnx"
    assert model(x, 2 * x, out=out, label="mine") is out
    assert model.last_call.label == "mine"


def test_batch_axes_with_different_names_are_one_batch(tmp_path):
    text = """(float[unk__12, 4] a, float[unk__13, 4] b) => (float[unk__14, 4] y) {
        c = Add(a, b) y = MatMul(c, w) }"""
    path = save(tmp_path / "m.onnx", text, w=(4, 4))
    model = load(path)
    assert sizes_of(path) == {}
    for rows, items in [(5, 5), (1, 1)]:  # One row of b is broadcast, in a single run.
        inputs = {"a": random(5, 4), "b": random(rows, 4)}
        assert error_against_onnx_runtime(model, path, inputs) < 1e-6
        assert model.last_call.items == items
    with pytest.raises(InputError, match="does not fit"):
        model(random(5, 4), random(2, 4))


def test_first_axes_that_mix_are_dimensions(tmp_path):
    text = "(float[A, 4] a, float[B, 4] b) => (float[A, B] y) { y = Gemm<transB = 1>(a, b) }"
    with pytest.raises(ConfigError, match="leaves B open"):
        sizes_of(save(tmp_path / "m.onnx", text))
    path = save(tmp_path / "m.onnx", text.replace("A", "unk__1").replace("B,", "unk__2,"))
    assert sizes_of(path) == {"unk__1": 1, "unk__2": 1}
    assert load(path)(random(3, 4), random(2, 4)).shape == (3, 2)


def test_a_dimension_that_is_a_formula_follows_from_its_names(tmp_path):
    text = """(float[N, past] x, int64[N, "past + 1"] m, float[N, "2*s0"] z) => (float[N, T] y) {
        f = Cast<to = 1>(m) y = Concat<axis = 1>(x, f, z) }"""
    path = save(tmp_path / "m.onnx", text)
    with pytest.raises(ConfigError, match=r"leaves past open. Pass --dimension past=SIZE,"):
        sizes_of(path)
    with pytest.raises(ConfigError, match=r"--dimension '2\*s0=SIZE'"):
        sizes_of(path, past=3)
    assert sizes_of(path, past=3, s0=4) == {"past": 3, "past + 1": 4, "s0": 4, "2*s0": 8}
    model = load(path, past=3, **{"2*s0": 2})
    inputs = {"x": random(2, 1), "m": np.ones((2, 6), np.int64), "z": random(2, 4)}
    assert error_against_onnx_runtime(model, path, inputs) == 0
