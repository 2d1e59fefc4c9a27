import numpy as np
import onnxruntime
import pytest
from support.onnx_cases import check_operator
from support.onnx_models import error_against_onnx_runtime, random_inputs, save
from support.tiny import timings, tune

import tunebench
from tunebench.devices import interop
from tunebench.frontends.onnx.operators import OPERATORS
from tunebench.ir.precision import PRECISIONS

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


def test_onnx_runtime_is_timed_on_its_cuda_provider(tmp_path):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    models = [{"id": "m", "source": str(save(tmp_path / "m.onnx", TWO_OUTPUTS, w=(64, 64)))}]
    tune(tmp_path, models=models, backends=["onnxruntime"], batches=[4], math=["fp32"])
    assert set(timings(tmp_path).select("candidate", "status", "device_active").rows()) == {
        ("CUDAExecutionProvider", "ok", "cuda"),
        ("CUDAExecutionProvider_graph", "ok", "cuda"),
    }
