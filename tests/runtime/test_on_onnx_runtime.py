"""Loads that end on ONNX Runtime, and calls of such a model."""

import multiprocessing
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from support.doubles.host_as_device import DeviceArray, HostAsDevice
from support.doubles.lazy_gpu import LazyGpu
from support.doubles.machine import FakeMachine
from support.onnx_models import error_against_onnx_runtime, save, save_detector

import tunebench
from tunebench import errors
from tunebench.devices.identity import identify
from tunebench.files import write_json
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.plan.file import FORMAT_VERSION, Entry, ModelInfo, PeerPick, Plan, Step
from tunebench.runtime.host_outputs import after_tail
from tunebench.runtime.model import CallOptions
from tunebench.runtime.ort.model import OrtBackedModel, OrtPlan
from tunebench.runtime.ort.runs import Runs
from tunebench.runtime.ort.sessions import SessionSettings

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
NOT_OURS = "(float[N, 3, 3] x) => (float[N] y) { y = Det(x) }"
OURS = """(int32[N, 3] input_ids, int64[N, 3] attention_mask, float[N, 4] label)
    => (float[N, 3, 4] y, float[N, 4] z) {
    a = Gather(table, input_ids) m = Cast<to = 1>(attention_mask) u = Unsqueeze(m, last)
    y = Mul(a, u) z = Tanh(label) }"""
PICK = PeerPick("onnxruntime", CPU, onnxruntime.__version__, 0.5, "it is faster")


@pytest.fixture
def not_ours(tmp_path):
    return save(tmp_path / "det.onnx", NOT_OURS)


@pytest.fixture
def ours(tmp_path):
    return save(tmp_path / "ours.onnx", OURS, table=(9, 4), last=np.int64([-1]))


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def planned(path, picks):
    """A plan file, with ONNX Runtime's pick or None for each batch size."""
    network, step = open_network(str(path)), Step(("none",), "cpu", "plain", "fp32")
    workload = network.complete(Workload())
    info = ModelInfo("m", path.name, False, "onnx", workload.label, network.graph().structure)
    entry = Entry(1, "fp32", "tuned", "", 1.0, None, 0, "1", {}, (step,))
    entries = tuple(replace(entry, batch=n, peer=pick) for n, pick in picks.items())
    write_json(
        plan := path.with_suffix(".json"), Plan(FORMAT_VERSION, info, identify(None), entries)
    )
    return plan


def on_onnx_runtime(model):
    return "ONNX Runtime" in repr(model)


def test_with_no_plan_it_runs_what_we_cannot(not_ours):
    model, x = tunebench.load(not_ours, backend="cpu"), random(5, 3, 3)
    assert isinstance(model, tunebench.Model) and on_onnx_runtime(model)
    assert (model.device, model.math, model.tuned_batches) == ("cpu", "fp32", ())
    assert model.candidates(1) == {"model": f"onnxruntime:{CPU}"}
    np.testing.assert_allclose(model(x.astype(np.float64).tolist()), np.linalg.det(x), rtol=1e-4)
    out = np.empty(5, np.float32)
    assert model(x, out=out) is out
    np.testing.assert_array_equal(out, model(x))


def test_a_file_that_is_never_ours_needs_no_sizes(tmp_path):
    text = "(float[N, T] x) => (float[N, T] y) { n = RandomUniformLike(x) y = Add(x, n) }"
    y = tunebench.load(save(tmp_path / "m.onnx", text), backend="cpu")(np.zeros((2, 7)))
    assert y.shape == (2, 7) and 0 < y.std() < 1


def test_without_it_everything_that_is_missing_is_named(tmp_path, monkeypatch):
    text = "(float[N, 3, 3] x) => (float[N] y) { a = Bernoulli(x) y = Det(a) }"
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(
        errors.UnknownArchitectureError, match=r"Bernoulli; Det. .*pip install onnx"
    ):
        tunebench.load(save(tmp_path / "m.onnx", text))


def test_what_neither_can_run_is_refused_once(tmp_path):
    text = "(float[N, 3, 3] x) => (float[N] y) { a = Nonsense(x) y = Det(a) }"
    with pytest.raises(errors.UnknownArchitectureError, match=r"Nonsense; Det. .*cannot open it"):
        tunebench.load(save(tmp_path / "m.onnx", text))
    with pytest.raises(errors.ConfigError, match="runs only ONNX files"):
        tunebench.load("builtin://resnet18", backend="onnxruntime")


@pytest.mark.parametrize(
    "call",
    [
        lambda ids, x: ((ids, ids * 0 + 1, x), {}),
        lambda ids, x: ((), {"input_ids": ids.tolist(), "label": x.astype(np.float64)}),
        lambda ids, x: ((ids[:0],), {"label": x[:0]}),
        lambda ids, x: ((ids,), {}),
        lambda ids, x: ((ids,), {"label": x, "other": x}),
        lambda ids, x: ((ids + 9,), {"label": x}),
        lambda ids, x: ((ids / 2,), {"label": x}),
        lambda ids, x: ((ids,), {"label": x[:, :3]}),
        lambda ids, x: ((ids,), {"label": x[:3]}),
        lambda ids, x: ((ids,), {"label": x.astype(str)}),
        lambda ids, x: ((ids,), {"label": x, "out": x}),
    ],
)
def test_a_call_is_the_same_on_either_engine(ours, call):
    given, named = call(np.arange(60).reshape(20, 3) % 9, random(20, 4))
    own, theirs = (tunebench.load(ours, backend=name) for name in ("cpu", "onnxruntime"))
    assert on_onnx_runtime(theirs) and not on_onnx_runtime(own)
    try:
        wanted = own(*given, **named)
    except errors.InputError as error:
        with pytest.raises(errors.InputError, match=str(error).split()[0]):
            theirs(*given, **named)
        return
    found = theirs(*given, **named)
    assert list(found) == list(wanted)
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, atol=1e-6, strict=True)
    for field in ("label", "mode", "items", "bytes_out"):
        assert getattr(theirs.last_call, field) == getattr(own.last_call, field)


def test_a_fixed_batch_takes_any_multiple_and_a_scalar_has_one_axis(tmp_path):
    text = """(float16[2, 3, 3] x, int8 n) => (float16 y) {
        w = Cast<to = 1>(x) d = Det(w) s = ReduceSum<keepdims = 0>(d)
        f = Cast<to = 1>(n) p = Mul(s, f) y = Cast<to = 10>(p) }"""
    model, x = tunebench.load(save(tmp_path / "m.onnx", text)), np.tile(np.eye(3), (4, 1, 1))
    np.testing.assert_array_equal(model(x[:2], 3), np.float32([6]), strict=True)
    np.testing.assert_array_equal(model(x, [3, 4]), np.float32([6, 8]), strict=True)
    with pytest.raises(errors.InputError, match="takes -128 to 127"):
        model(x[:2], 300)


def test_an_output_that_is_an_input_is_a_copy(tmp_path):
    path = save(tmp_path / "m.onnx", NOT_OURS.replace("float[N] y", "float[N] y, float[N, 3, 3] x"))
    found = tunebench.load(path, backend="cpu")(x := random(2, 3, 3))["x"]
    assert np.array_equal(found, x) and not np.shares_memory(found, x)


def test_a_detectors_boxes_are_the_same_on_either_engine(tmp_path):
    path, x = save_detector(tmp_path), random(20, 300, 8)
    own, theirs = (tunebench.load(path, backend=name)(x) for name in ("cpu", "onnxruntime"))
    np.testing.assert_array_equal(own["chosen"], theirs["chosen"], strict=True)


def test_device_arrays_are_read_in_place_and_come_back_as_such(tmp_path):
    path, library = save_detector(tmp_path), HostAsDevice(0)
    x, graph = random(2, 300, 8), open_network(str(path)).graph()
    wanted = tunebench.load(path, backend="cpu")(x)
    found = Runs(OnnxFile(path), SessionSettings("cpu"), ()).on_device([library.view(x)], library)
    assert library.waits == 1
    body = {y.name: library.view(random(2, *y.shape)) for y in graph.results}
    for name, values in wanted.items():
        np.testing.assert_allclose(np.asarray(found[name]), values, atol=1e-5, strict=True)
        assert type(found[name]) is type(after_tail(graph, 2, body, library)[name]) is DeviceArray


@pytest.mark.parametrize("cpu_fallback", [False, True])
def test_a_run_that_fails_on_the_gpu_may_fall_back(not_ours, monkeypatch, cpu_fallback):
    def run(*_):
        raise RuntimeError("CUDA failure 700: an illegal memory access")

    broken, real = SimpleNamespace(run=run, get_providers=lambda: [CUDA]), SessionSettings.open
    monkeypatch.setattr(
        SessionSettings, "open", lambda s, *given: broken if s.device == "cuda" else real(s, *given)
    )
    plan, x = OrtPlan(OnnxFile(not_ours), LazyGpu()), random(2, 3, 3)
    model = OrtBackedModel(plan, CallOptions(cpu_fallback=cpu_fallback))
    if not cpu_fallback:
        with pytest.raises(errors.CallError, match="illegal memory access"):
            model(x)
        return
    np.testing.assert_allclose(model(x), np.linalg.det(x), rtol=1e-4)
    assert (model.last_call.mode, "CUDA failure" in model.last_call.fallback) == ("cpu", True)


def test_it_takes_a_file_whose_every_input_is_empty(tmp_path):
    text = "(float[2, 0] x) => (float[2, 1] y) { y = ReduceSum(x, one) }"
    model = tunebench.load(save(tmp_path / "m.onnx", text, one=np.int64([1])), backend="cpu")
    np.testing.assert_array_equal(model(np.empty((2, 0))), [[0], [0]])


def test_it_works_in_a_forked_child(not_ours):
    model, x = tunebench.load(not_ours, backend="cpu"), random(5, 3, 3)
    wanted = model(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model(x), wanted)
    )
    child.start(), child.join(30)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("picks", "settings", "is_theirs"),
    [
        ({1: PICK, 4: PICK}, {}, True),
        ({1: None, 4: PICK}, {"backend": "cpu", "strict": True}, True),
        ({1: PICK, 4: None}, {}, False),
        ({4: PICK}, {"driver_only": True}, False),
        ({4: None}, {"backend": "onnxruntime"}, True),
    ],
)
def test_the_batch_that_is_best_for_each_item_decides(ours, picks, settings, is_theirs):
    model = tunebench.load(ours, planned(ours, picks), **settings)
    assert (on_onnx_runtime(model), model.tuned_batches) == (is_theirs, tuple(picks))
    ids = np.ones((9, 3), np.int32)
    inputs = {"input_ids": ids, "attention_mask": np.int64(ids), "label": random(9, 4)}
    assert error_against_onnx_runtime(model, ours, inputs) < 1e-6
    assert model.last_call.batches == 3


def test_a_plan_still_runs_where_it_is_absent(ours, monkeypatch):
    plan = planned(ours, {1: PICK})
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(errors.PlanWarning, match=r"runs its own steps.*pip install onnxruntime"):
        model = tunebench.load(ours, plan, strict=True)
    assert (on_onnx_runtime(model), model.tuned_batches) == (False, (1,))


def test_another_version_of_it_is_a_doubt(ours):
    plan = planned(ours, {1: replace(PICK, version="1.2")})
    with pytest.warns(errors.PlanWarning, match="onnxruntime changed from 1.2 to"):
        assert on_onnx_runtime(tunebench.load(ours, plan))
    with pytest.raises(errors.PlanError, match="out of date"):
        tunebench.load(ours, plan, strict=True)


@pytest.mark.parametrize(
    ("providers", "settings", "advice"),
    [
        ([CPU], {"device": 0}, "Install onnxruntime-gpu in its place, or pass backend='cpu'"),
        ([CPU], {"backend": "library"}, "Install onnxruntime-gpu"),
        ([CUDA, CPU], {"backend": "cuda"}, "backend='cuda' forbid"),
        ([CUDA, CPU], {"driver_only": True}, "driver_only=True"),
        ([CPU], {"driver_only": True}, "driver_only=True"),
    ],
)
def test_a_request_for_the_gpu_is_never_moved(not_ours, monkeypatch, providers, settings, advice):
    FakeMachine().install(monkeypatch)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    with pytest.raises(errors.UnknownArchitectureError, match=f"implement: Det. .*{advice}"):
        tunebench.load(not_ours, **settings)
    assert tunebench.load(not_ours, backend="cpu").device == "cpu"


def test_an_idle_gpu_is_pointed_out(not_ours, monkeypatch):
    FakeMachine().install(monkeypatch)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.warns(errors.PlanWarning, match="runs on the CPU, although there is a GPU"):
        assert tunebench.load(not_ours).device == "cpu"


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="needs a CPU build")
def test_a_cuda_provider_that_does_not_load_is_an_error(not_ours, monkeypatch):
    FakeMachine().install(monkeypatch)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr("tunebench.runtime.ort.choice.open_device", lambda *_, **__: LazyGpu())
    with pytest.raises(errors.LibraryMissingError, match="does not load"):
        tunebench.load(not_ours)


def test_an_input_of_unknown_rank_takes_any_shape(tmp_path):
    path = save(tmp_path / "m.onnx", "(float[] x, float[3] b) => (float[] y) { y = Add(x, b) }")
    model = tunebench.load(path, backend="cpu")
    for x in (random(2, 3), random(4, 2, 3), np.float32(2)):
        np.testing.assert_array_equal(model(x, np.ones(3)), x + np.ones(3, np.float32), strict=True)
    with pytest.raises(errors.InputError, match="do not fit"):
        model(random(2, 4), np.ones(3))
    with pytest.raises(errors.ConfigError, match="does not say how many axes x has"):
        open_network(str(path)).graph()


def test_the_shapes_that_a_tool_left_behind_do_not_mislead_it(tmp_path):
    text = """(float[N, 6] x) => (float[2, 6] y) <float[2, 6] a> {
        a = Relu(x) n = Shape<end = 1>(a) s = Concat<axis = 0>(n, rest) y = Reshape(x, s) }"""
    path = save(tmp_path / "m.onnx", text, rest=np.int64([-1]))
    assert tunebench.load(path, backend="onnxruntime")(random(3, 6)).shape == (3, 6)


def test_a_budget_of_memory_keeps_the_plans_own_steps(ours):
    assert not on_onnx_runtime(tunebench.load(ours, planned(ours, {1: PICK}), batch_bytes=1 << 20))
