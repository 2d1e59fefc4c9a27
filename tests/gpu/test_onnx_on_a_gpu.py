import pytest
from onnx_cases import check_operator
from onnx_models import error_against_onnx_runtime, random_inputs
from tiny import timings, tune

import tunebench
from tunebench.graph.precision import ERROR_LIMITS
from tunebench.models.onnx.operators import OPERATORS

pytestmark = pytest.mark.gpu


def exported(name, folder):
    pytest.importorskip("timm")
    import exports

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
        error_against_onnx_runtime(model, path, random_inputs(path, 5)) < ERROR_LIMITS[math].model
    )


@pytest.mark.parametrize("name", ["efficientnet_b0", "vit", "listener"])
def test_an_export_runs_on_our_kernels_alone(name, tmp_path):
    path = exported(name, tmp_path)
    model = tunebench.load(path, backend="cuda")
    assert (
        error_against_onnx_runtime(model, path, random_inputs(path, 3)) < ERROR_LIMITS["fp32"].model
    )


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_node_cases_of_onnx_on_our_kernels(operator, tmp_path):
    check_operator(operator, tmp_path / "case.onnx", "cuda")
