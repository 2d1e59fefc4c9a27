"""What an export says of its sizes. Reading that needs no PyTorch."""

import json

import numpy as np
import onnx
import pytest
from support.onnx_models import save

import tunebench
from tunebench import errors
from tunebench.frontends.pytorch.record import KEY

TEXT = "(float[batch, frames] x) => (float[] y) { y = Relu(x) }"
RECORD = {
    "format_version": 1,
    "usual_sizes": {"batch": 3, "frames": 6},
    "conditions": [],
    "any_batch": True,
}


def exported(folder, backend="cpu", **record):
    model = onnx.load(path := save(folder / "model.onnx", TEXT))
    model.metadata_props.add(key=KEY, value=json.dumps(RECORD | record))
    onnx.save(model, path)
    return tunebench.load(path, backend=backend)


@pytest.mark.parametrize(
    ("condition", "taken", "refused"),
    [
        ("frames % 2 == 0", 8, 7),
        ("frames % 2 == 0 and not frames > 10", 1, 12),
        ("frames is not 1", 2, 1),
        ("math.floor(torch.sym_float(frames) / 4) != min(frames, 2)", 7, 9),
        ("12 // (frames - 3) != 0", 5, 3),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_a_size_must_meet_each_condition(tmp_path, backend, condition, taken, refused):
    model = exported(tmp_path, backend, conditions=[condition])
    assert model(np.ones((5, taken))).shape == (5, taken)
    with pytest.raises(errors.InputError, match=f"exported for sizes where .*frames={refused}"):
        model(np.ones((5, refused)))


def test_a_condition_on_the_batch_holds_at_the_usual_size_too(tmp_path):
    model = exported(tmp_path, conditions=["batch <= 4"], any_batch=False)
    assert model(np.ones((4, 6))).shape == (4, 6)
    with pytest.raises(errors.InputError, match="batch <= 4"):
        model(np.ones((6, 6)))


@pytest.mark.parametrize("condition", ["open('made', 'w')", "frames.real", "depth > 1", "1 +", 7])
def test_a_condition_is_arithmetic_or_an_error(tmp_path, monkeypatch, condition):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.WeightsFileError, match="damaged metadata"):
        exported(tmp_path, conditions=["frames < 0", condition])
    assert not (tmp_path / "made").exists()


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(errors.FormatVersionError, match="format version 2"):
        exported(tmp_path, format_version=2)
