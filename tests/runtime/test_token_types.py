"""Token types. A model whose vocabulary holds each word with each type gives the right outputs."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.encoders import VOCABULARY, as_list, padded_text
from support.heads import HEADS
from support.saved import save_folder
from support.sentences import every_module
from support.tiny import tune

import tunebench
from tunebench.backends.cuda import CudaBackend
from tunebench.frontends import open_network
from tunebench.ir.reference import exact_model
from tunebench.lowering.token_types import with_token_types
from tunebench.runtime.executable import ExecutableCache
from tunebench.runtime.samples import graph_for, read_samples


def fold_types_into_words(folder):
    tensors = load_file(folder / "model.safetensors")
    words, types = (next(x for x in tensors if f"{kind}_emb" in x) for kind in ("word", "type"))
    tensors[words] = np.vstack([tensors[words] + row for row in tensors[types]])
    tensors[types] = 0 * tensors[types]
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": 2 * VOCABULARY}
    return save_folder(folder, tensors, config)


def pairs(rows, length, padding="right"):
    ids, mask = padded_text(rows, length, padding).values()
    return ids, mask, np.arange(1, length + 1) % 2 * mask


@pytest.mark.parametrize("name", ["reranker", "classifier", "tagger", "answers", "embedding"])
def test_types_are_taken_by_name_and_by_position_packed_or_not(tmp_path, name):
    task = "embedding" if name == "embedding" else "auto"
    folder, twin = (
        every_module(tmp_path / own) if name == "embedding" else HEADS[name](tmp_path / own)[0]
        for own in "ab"
    )
    model = tunebench.load(folder, backend="cpu", task=task)
    folded = tunebench.load(fold_types_into_words(twin), backend="cpu", task=task)
    ids, _, _ = pairs(2, longest := model._sizes.graph.inputs[0].shape[0])
    unpadded = ids + (ids == 0), np.ones_like(ids), np.tile(np.arange(longest) % 2, (2, 1))
    for ids, mask, types in (pairs(6, 5), pairs(3, 4, "left"), pairs(4, longest), unpadded):
        wanted = as_list(folded(ids + VOCABULARY * types, mask))
        by_name = model(token_type_ids=np.uint8(types), attention_mask=mask, input_ids=ids)
        for found in (model(ids, mask, types), by_name):
            np.testing.assert_allclose(as_list(found), wanted, atol=1e-5)
    np.testing.assert_allclose(as_list(model(ids, token_type_ids=types)), wanted, atol=1e-5)


def built_by(call, monkeypatch):
    programs, build = [], ExecutableCache.build

    def noting(*arguments):
        programs.append((built := build(*arguments)).program)
        return built

    with monkeypatch.context() as patch:
        patch.setattr(ExecutableCache, "build", noting)
        call()
    return programs


def test_types_that_are_all_zero_run_what_none_run(tmp_path, monkeypatch):
    model = tunebench.load(HEADS["reranker"](tmp_path)[0], backend="cpu")
    ids, mask, types = pairs(3, 5)
    (plain,) = built_by(lambda: model(ids, mask), monkeypatch)
    assert not built_by(lambda: model(ids, mask, 0 * types), monkeypatch)
    (typed,) = built_by(lambda: model(ids, mask, types), monkeypatch)
    assert typed.steps.keys() - plain.steps.keys() == {"token_types"}


@pytest.mark.slow
def test_arguments_of_other_kinds_may_follow_a_call_on_arrays():
    class Listed:
        def __init__(self, array):
            self.array, self.shape, self.dtype = array, list(array.shape), array.dtype

        def __array__(self, *_, **__):
            return self.array

    model = tunebench.load("builtin://minilm", backend="cpu")
    ids, mask = padded_text(2, 6).values()
    wanted = model(ids, mask)
    for other in Listed(mask), mask.tolist(), np.ma.array(mask), mask:
        np.testing.assert_array_equal(model(ids, other), wanted)


def test_a_call_with_types_runs_the_tuned_picks(tmp_path, monkeypatch):
    folder, _ = HEADS["reranker"](tmp_path / "model")
    tune(tmp_path, models=[{"id": "reranker", "source": str(folder)}])
    model, ones = tunebench.load(folder, tmp_path / "results", strict=True), np.ones((1, 6), int)
    (typed,) = built_by(lambda: model(ones, ones, ones), monkeypatch)
    ran = {name: f"{x.backend}:{x.candidate}" for name, x in typed.steps.items()}
    assert ran.items() > model.candidates(1).items()


def test_a_type_that_nobody_checked_gives_nan(tmp_path):
    """As on a device array."""
    graph = with_token_types(open_network(str(HEADS["reranker"](tmp_path)[0])).graph())
    types = np.arange(-5, 6)[:, None].repeat(6, 1)
    logits = exact_model(graph, [np.ones_like(types), np.ones_like(types), types])
    assert types[np.isfinite(logits[:, 0]), 0].tolist() == [0, 1]


@needs_the_emulator
@pytest.mark.slow
def test_our_kernel_adds_the_types(tmp_path):
    graph = with_token_types(open_network(str(HEADS["reranker"](tmp_path)[0])).graph())
    assert_all_right(faults(CudaBackend(EmulatedGpu()), graph.boundaries[1], 3, "fp16"))


def test_samples_are_judged_with_their_types(tmp_path):
    folder = HEADS["reranker"](tmp_path)[0]
    graph, file = open_network(str(folder)).graph(), tmp_path / "samples.safetensors"
    ids = np.ones((2, 6), int)
    for types in (0 * ids, 1 * ids):
        save_file({"input_ids": ids, "token_type_ids": types}, file)
        samples = read_samples(str(file), graph)
        assert (graph_for(samples, graph) is graph) == (not types.any())
        wanted = tunebench.load(folder, backend="cpu")(ids, token_type_ids=types)
        found = exact_model(graph_for(samples, graph), samples)
        np.testing.assert_allclose(found, wanted, atol=1e-5)
