import numpy as np
import pytest
from support.heads import HEADS
from support.tiny import timings, tune
from test_kernels import backend_at

import tunebench
from tunebench.ir.precision import MATHS, PRECISIONS

pytestmark = pytest.mark.gpu


def as_array(output):
    return np.stack(list(output.values())) if isinstance(output, dict) else output


@pytest.mark.parametrize("math", MATHS)
@pytest.mark.parametrize("backend", ["cuda", "library"])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_matches_the_cpu(tmp_path, name, backend, math):
    backend_at(backend, "auto", math)
    folder, x = HEADS[name](tmp_path)
    wanted = as_array(tunebench.load(folder, backend="cpu")(x))
    output = as_array(tunebench.load(folder, backend=backend, math=math)(x))
    assert np.linalg.norm(output - wanted) / np.linalg.norm(wanted) < PRECISIONS[math].model_error


def test_heads_are_tuned_beside_pytorch(tmp_path):
    pytest.importorskip("torch")
    names = "reranker", "answers", "headless decoder"
    models = [{"id": name[:7], "source": str(HEADS[name](tmp_path / name)[0])} for name in names]
    settings = {"backends": ["cuda", "library", "torch"], "math": ["fp16"], "candidates": 2}
    tune(tmp_path, models=models, threads="auto", **settings)
    rows = timings(tmp_path)
    assert set(rows["status"]) <= {"ok", "unsupported"}, rows.filter(status="wrong")["reason"]
    for backend in ("plan", "torch"):
        whole = rows.filter(boundary="model", backend=backend, status="ok")
        assert whole["model"].n_unique() == len(names)
