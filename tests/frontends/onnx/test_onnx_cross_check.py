"""Each import is checked once against an implementation that is not ours."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import save
from support.random_models import Draft
from support.tiny import cli

import tunebench
from tunebench.errors import UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.frontends.onnx import cross_check, evaluators
from tunebench.frontends.onnx.operators import OPERATORS
from tunebench.ir.reference import exact_model

TEXT = "(float[N, width] x) => (float[N, width] y) { a = Mul(x, w) y = Tanh(a) }"
SIZES = {"width": 8}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model.onnx", TEXT, w=(1,))


@pytest.fixture
def runs(monkeypatch):
    """The evaluator of each run."""
    names, run = [], evaluators.Evaluator.run
    monkeypatch.setattr(evaluators.Evaluator, "run", lambda s, x: names.append(s.name) or run(s, x))
    return names


def load(path, sizes=SIZES):
    return tunebench.load(path, backend="cpu", dimensions=sizes)


@pytest.mark.parametrize("judge", ["ONNX Runtime", "reference evaluator"])
@pytest.mark.parametrize("misreading", ["Softsign", "Sqrt"])
def test_a_misread_model_is_refused(path, monkeypatch, judge, misreading):
    if judge != "ONNX Runtime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS[misreading])
    with pytest.raises(UnknownArchitectureError, match=f"{judge} computes it .our y is off by"):
        load(path)


@pytest.mark.parametrize("misread", [False, True])
def test_ranks_that_flip_in_fp16_pass_and_misread_ones_do_not(misread, tmp_path, monkeypatch):
    text = """(float16[N, 4000, 8] x) => (y, at) {
        h = MatMul(x, w) y = ArgMax<axis=2>(h) f = Flatten(h) best, at = TopK(f, k)
    }"""
    w = np.random.default_rng(0).standard_normal((8, 20)).astype(np.float16)
    path = save(tmp_path / "model.onnx", text, w=w, k=[300])
    if misread:
        monkeypatch.setitem(OPERATORS, "ArgMax", OPERATORS["ArgMin"])
    assert bool(open_network(str(path)).graph().unsupported) == misread


def test_a_misread_model_has_no_boundaries_and_is_judged_by_onnx_runtime(path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Softsign"])
    graph = open_network(str(path)).graph(Workload(dimensions=(("width", 8),)))
    w = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    assert not graph.boundaries
    np.testing.assert_allclose(exact_model(graph, [np.ones((2, 1, 8))]), np.tanh(w[0]), rtol=1e-5)


def test_a_check_is_made_once_for_each_file_and_size(path, runs):
    load(path), load(path)
    assert runs == ["ONNX Runtime"]
    load(path)(np.ones((1, 9)))
    load(save(path, TEXT, w=np.float32([2])))
    assert len(runs) == 3


def test_a_call_is_not_kept_waiting_for_a_long_check(path, runs, monkeypatch):
    monkeypatch.setattr(cross_check, "QUICK_FLOPS", 0)
    load(path)(np.ones((1, 9)))
    assert len(runs) == 1


def test_a_cache_that_cannot_be_written_costs_only_time(path, runs, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/imports").write_text("a file")
    load(path), load(path)
    assert len(runs) == 2


def test_an_unchecked_graph_runs_nothing(path, runs):
    workload = Workload(dimensions=(("width", 1 << 30),))
    assert open_network(str(path)).unchecked_graph(workload).boundaries
    save(path, TEXT.replace("Tanh", "RandomUniformLike"), w=(1,))
    with pytest.raises(UnknownArchitectureError, match="RandomUniformLike"):
        open_network(str(path)).unchecked_graph(workload)
    assert not runs


@pytest.mark.parametrize(
    ("element", "nodes", "w"),
    [
        ("float", "a = Mul(x, w) b = Sin(a) c = Mul(b, w) y = Sin(c)", 1e3),
        ("float", "a = Tanh(x) b = Mul(a, w) c = Floor(b) y = Sub(b, c)", 1e4),
        ("float", "a = Add(x, w) y = Sub(a, w)", 1e6),
        ("float", "a = Sub(x, w) y = Sigmoid(a)", 25),
        ("float", "a = Log(x) y = Max(a, w)", -3),
        ("float16", "a = Mul(x, w) b = Floor(a) y = Sub(a, b)", 30),
        ("bfloat16", "a = Mul(x, w) y = Tanh(a)", 0.3),
    ],
)
def test_rounding_is_not_taken_for_a_misreading(element, nodes, w, runs, tmp_path):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, element.upper()))
    text = f"({element}[N, 4096] x) => ({element}[] y) {{ {nodes} }}"
    load(save(tmp_path / "model.onnx", text, w=np.array(w, dtype)), {})
    assert runs


@pytest.mark.parametrize("seed", range(40))
def test_the_reference_evaluator_turns_no_random_model_away(seed, tmp_path, monkeypatch):
    onnx.save((draft := Draft(seed)).model(), path := tmp_path / "random.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert load(path, {"batch": 2} if draft.dynamic else {}).math == "fp32"


@pytest.mark.parametrize("opset", [9, 13, 15])
@pytest.mark.parametrize(
    "node",
    [
        "BatchNormalization<momentum=0.9>(x, w, w, w, w)",
        "BatchNormalization(x, w, w, w, w)",
        'MaxPool<kernel_shape=[2, 2], auto_pad="SAME_LOWER">(x)',
        'AveragePool<kernel_shape=[2, 2], auto_pad="SAME_LOWER">(x)',
        'MaxPool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER">(x)',
        'AveragePool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER">(x)',
    ],
)
def test_the_reference_evaluator_s_own_faults_turn_no_model_away(
    node, opset, tmp_path, monkeypatch
):
    text = f"(float[N, 3, 6, 6] x) => (float[] y) {{ y = {node} }}"
    path = save(tmp_path / "model.onnx", text, opset, w=np.float32([0.5, 1, 2]))
    x = np.random.default_rng(0).standard_normal((1, 3, 6, 6), np.float32)
    (wanted,) = onnxruntime.InferenceSession(str(path)).run(None, {"x": x})
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    np.testing.assert_allclose(load(path, {})(x), wanted, atol=1e-5)


def test_a_loaded_model_never_reads_its_files_again(tmp_path):
    text = "(float[N, T, 40] x) => (float[] y) { y = MatMul(x, w) }"
    path = save(tmp_path / "model.onnx", text, w=np.ones((40, 40), np.float32))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    network, model = open_network(str(path)), load(path, {"T": 2})
    identity = open_network(str(path)).checkpoint.identity
    (tmp_path / "w.bin").write_bytes(bytes(6400))
    path.unlink()
    assert (model(np.ones((1, 3, 40))) == 40).all()
    assert network.checkpoint.identity == identity


def test_inspect_runs_nothing(path):
    done = cli("inspect", path, "--dimension", f"width={1 << 31}")
    assert (done.returncode, str(1 << 31) in done.stdout) == (0, True), done.stderr
