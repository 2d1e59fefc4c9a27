import numpy as np
import pytest
from support.boundaries import UNSCALED_MATHS
from support.encoders import padded_text
from support.heads import HEADS
from support.sentences import every_module
from support.tiny import timings, tune
from test_kernels import backend_at

import tunebench
from tunebench.ir.precision import PRECISIONS

pytestmark = pytest.mark.gpu


def as_array(output):
    return np.stack(list(output.values())) if isinstance(output, dict) else output


@pytest.mark.parametrize("math", UNSCALED_MATHS)
@pytest.mark.parametrize("backend", ["cuda", "library"])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_matches_the_cpu(tmp_path, name, backend, math):
    backend_at(backend, "auto", math)
    folder, x = HEADS[name](tmp_path)
    wanted = as_array(tunebench.load(folder, backend="cpu")(x))
    output = as_array(tunebench.load(folder, backend=backend, math=math)(x))
    assert np.linalg.norm(output - wanted) / np.linalg.norm(wanted) < PRECISIONS[math].model_error


@pytest.mark.parametrize("math", UNSCALED_MATHS)
@pytest.mark.parametrize("backend", ["cuda", "library"])
def test_sentence_vectors_with_token_types_match_the_cpu(tmp_path, backend, math):
    """Host arrays are packed, and device arrays are not."""
    backend_at(backend, "auto", math)
    cupy, folder = pytest.importorskip("cupy"), every_module(tmp_path)
    on_cpu = tunebench.load(folder, backend="cpu", task="embedding")
    model = tunebench.load(folder, backend=backend, math=math, task="embedding")
    for rows, length in ((1, 3), (5, 6), (300, 5)):
        ids, mask = padded_text(rows, length, "scattered").values()
        for inputs in ((ids, mask), (ids, mask, ids % 2)):
            wanted = on_cpu(*inputs)
            for found in (model(*inputs), model(*map(cupy.asarray, inputs)).get()):
                error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
                assert error < PRECISIONS[math].model_error
    for outside in (-1, 2):
        assert cupy.isnan(model(*map(cupy.asarray, (ids, mask, outside * mask)))).all()


def test_heads_are_tuned_beside_pytorch(tmp_path):
    pytest.importorskip("transformers")
    names = "reranker", "answers", "headless decoder"
    models = [{"id": name[:7], "source": str(HEADS[name](tmp_path / name)[0])} for name in names]
    settings = {"backends": ["cuda", "library", "torch"], "math": ["fp16"], "candidates": 2}
    tune(tmp_path, models=models, threads="auto", **settings)
    rows = timings(tmp_path)
    assert set(rows["status"]) <= {"ok", "unsupported"}, rows.filter(status="wrong")["reason"]
    for backend in ("plan", "torch"):
        whole = rows.filter(boundary="model", backend=backend, status="ok")
        assert whole["model"].n_unique() == len(names)
