from functools import partial

import numpy as np
import onnxruntime
import pytest
from support import typed_models
from support.eight_bit import write_qdq
from support.onnx_cases import check_operator
from support.onnx_models import error_against_onnx_runtime, random_inputs, save, save_detector
from support.tiny import images, timings, tune

import tunebench
from tunebench.devices import interop
from tunebench.frontends.onnx.operators import OPERATORS
from tunebench.ir.precision import PRECISIONS
from tunebench.plan.file import Plan
from tunebench.runtime.ort import why_absent

pytestmark = pytest.mark.gpu
TWO_OUTPUTS = """(float[batch, 64] x) => (float[batch, 64] y, float[batch, 64] z) {
    y = MatMul(x, w)
    z = Sigmoid(y)
}"""


def exported(name, folder):
    pytest.importorskip("timm")
    from support import exports

    return exports.exported(name, "torchscript", folder)


@pytest.mark.parametrize(("name", "math"), [("mobilenetv3", "fp32"), ("unet", "fp16")])
def test_an_export_is_tuned_and_matches_onnx_runtime(name, math, tmp_path):
    path = exported(name, tmp_path)
    settings = {"backends": ["cuda", "library"], "batches": [4], "math": [math], "candidates": 4}
    tune(tmp_path, models=[{"id": name, "source": str(path)}], threads="auto", **settings)
    rows = timings(tmp_path)
    assert set(rows["status"]) <= {"ok", "unsupported"}, rows.filter(status="wrong")["reason"]
    model = tunebench.load(path, tmp_path / "results", strict=True)
    assert (model.device, model.tuned_batches) == ("cuda", (4,))
    assert (
        error_against_onnx_runtime(model, path, random_inputs(path, 5))
        < PRECISIONS[math].model_error
    )


@pytest.mark.parametrize("name", ["efficientnet_b0", "vit", "listener"])
def test_an_export_runs_on_our_kernels_alone(name, tmp_path):
    path = exported(name, tmp_path)
    model = tunebench.load(path, backend="cuda")
    assert (
        error_against_onnx_runtime(model, path, random_inputs(path, 3))
        < PRECISIONS["fp32"].model_error
    )


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_node_cases_of_onnx_on_our_kernels(operator, tmp_path):
    check_operator(operator, tmp_path / "case.onnx", "cuda")


def test_several_outputs_of_device_arrays_stay_on_the_device(tmp_path):
    path, cupy = save(tmp_path / "m.onnx", TWO_OUTPUTS, w=(64, 64)), interop.cupy()
    model, (x,) = tunebench.load(path, backend="cuda"), random_inputs(path, 5).values()
    found, wanted = model(cupy.asarray(x)), model(x)
    assert list(found) == ["y", "z"]
    for name, values in wanted.items():
        np.testing.assert_array_equal(found[name].get(), values)


@pytest.mark.parametrize("name", typed_models.MODELS)
def test_integers_ranks_and_scatters_are_exact(name, tmp_path):
    path, inputs = typed_models.saved(name, tmp_path)
    model = tunebench.load(path, backend="cuda", math="fp16")
    typed_models.assert_same_outputs(model(**inputs), path, inputs)


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("name", ["argmax", "a hash", "casts of integers", "top k of doubles"])
def test_device_arrays_get_outputs_in_the_file_s_types(name, library, tmp_path):
    path, inputs = typed_models.saved(name, tmp_path)
    model, module = tunebench.load(path, backend="cuda"), pytest.importorskip(library)
    upload = module.asarray if library == "cupy" else partial(module.tensor, device="cuda")
    found = model(*(given := list(map(upload, inputs.values()))))
    typed_models.assert_same_outputs(found, path, inputs)
    if not isinstance(found, dict):
        model(*given, out=(out := module.zeros_like(found)))
        typed_models.assert_same_outputs(out, path, inputs)


def test_a_detector_s_head_is_tuned_in_fp16(tmp_path):
    text = """(float[N, 8400, 64] x) => (scores, labels) {
        h = MatMul(x, w) f = Flatten(h) scores, at = TopK(f, k) labels = Mod(at, classes)
    }"""
    path = save(tmp_path / "m.onnx", text, w=(64, 80), k=[300], classes=80)
    models = [{"id": "m", "source": str(path)}]
    tune(tmp_path, models=models, backends=["cuda"], batches=[2], math=["fp16"], candidates=4)
    assert set(timings(tmp_path)["status"]) <= {"ok", "unsupported"}


def test_onnx_runtime_is_timed_on_its_cuda_provider(tmp_path):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    models = [{"id": "m", "source": str(save(tmp_path / "m.onnx", TWO_OUTPUTS, w=(64, 64)))}]
    tune(tmp_path, models=models, backends=["onnxruntime"], batches=[4], math=["fp32"])
    assert set(timings(tmp_path).select("candidate", "status", "device_active").rows()) == {
        ("CUDAExecutionProvider", "ok", "cuda"),
        ("CUDAExecutionProvider_graph", "ok", "cuda"),
    }


@pytest.mark.parametrize("backend", ["cuda", "onnxruntime"])
def test_a_detector_takes_and_gives_device_arrays(tmp_path, backend):
    if backend == "onnxruntime" and why_absent("cuda"):
        pytest.skip("needs onnxruntime-gpu")
    path, cupy = save_detector(tmp_path), interop.cupy()
    model, (x,) = tunebench.load(path, backend=backend), random_inputs(path, 3).values()
    assert model.device == "cuda"
    wanted = tunebench.load(path, backend="cpu")(x)
    for found in (model(x), {name: y.get() for name, y in model(cupy.asarray(x)).items()}):
        np.testing.assert_array_equal(found["chosen"], wanted["chosen"], strict=True)
        np.testing.assert_allclose(found["kept"], wanted["kept"], atol=1e-5)


def test_an_empty_cache_is_tuned_and_called(tmp_path):
    text = """(float[N, seen, 64] past, float[N, 2, 64] x) => (float[N, T, 64] y) {
        k = MatMul(x, w) y = Concat<axis = 1>(past, k) }"""
    path, cupy = save(tmp_path / "m.onnx", text, w=(64, 64)), interop.cupy()
    settings = {"backends": ["cuda"], "batches": [4], "math": ["fp32"], "candidates": 2}
    tune(tmp_path, models=[{"source": str(path), "dimensions": {"seen": 0}}], **settings)
    model = tunebench.load(path, tmp_path / "results", strict=True)
    inputs = {"past": np.empty((4, 0, 64), np.float32), "x": np.ones((4, 2, 64), np.float32)}
    assert error_against_onnx_runtime(model, path, inputs) < PRECISIONS["fp32"].model_error
    found = model(*map(cupy.asarray, inputs.values()))
    np.testing.assert_array_equal(found.get(), model(**inputs))


def test_a_qdq_file_is_tuned_and_run_on_the_int8_kernels(tmp_path):
    path = write_qdq(tmp_path, per_channel=True)
    model = {"id": "qdq", "source": str(path)}
    tune(tmp_path, models=[model], backends=["cuda"], math=["int8"], batches=[4], candidates=3)
    assert "wrong" not in set(timings(tmp_path)["status"])

    (plan,) = (tmp_path / "results").glob("*/tuned/qdq.json")
    assert any(step.math == "int8" for step in Plan.read(plan).entries[0].steps)
    loaded = tunebench.load(path, plan, math="int8")
    assert error_against_onnx_runtime(loaded, path, {"x": images(3, 8)}) < 0.02
