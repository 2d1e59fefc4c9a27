"""Encoders run only their real tokens, at any length."""

import numpy as np
import onnxruntime
import pytest
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.doubles.host_as_device import DeviceArray, take_device_arrays
from support.doubles.lazy_gpu import LazyGpu
from support.encoders import POSITIONS, as_list, onnx_encoder, padded_text, zeroed
from support.heads import HEADS
from support.sentences import every_module

import tunebench
from tunebench.devices.cpu import Cpu
from tunebench.errors import DoesNotFitError, InputError
from tunebench.frontends import onnx, open_network
from tunebench.frontends.network import Workload
from tunebench.ir.reference import exact_model
from tunebench.runtime.batching import ByteBudget
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.result_pool import ResultPool
from tunebench.runtime.sizes import LoadedPlan

PADDINGS = ["right", "left", "scattered"]


def theirs(path, text):
    return onnxruntime.InferenceSession(str(path)).run(None, text)


def assert_close(found, wanted, tolerance=2e-5):
    for ours, right in zip(as_list(found), wanted, strict=True):
        np.testing.assert_allclose(ours, right, atol=tolerance)


def on(device, backend, source, math="fp32", task="auto", **options):
    plan = LoadedPlan(open_network(str(source), task=task), OpenBackends(device, [backend]), math)
    return Model([plan], CallOptions(**options))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", ["reranker", "classifier", "tagger", "answers"])
def test_each_head_matches_the_padded_reference(tmp_path, name, padding):
    folder, _ = HEADS[name](tmp_path)
    model, network = tunebench.load(folder, backend="cpu"), open_network(str(folder))
    for length in (5, 4):
        text, graph = padded_text(6, length, padding), network.graph(Workload(length))
        exact = exact_model(graph, list(text.values())).reshape(6, *graph.output.shape)
        wanted = np.split(exact, len(graph.results) or 1, axis=1)
        kept = text["attention_mask"]
        assert_close(model(**text), wanted if name == "answers" else zeroed(wanted, kept))


def exact_vectors(folder, text):
    graph = open_network(str(folder), task="embedding").graph(Workload(text["input_ids"].shape[1]))
    return [exact_model(graph, list(text.values()))]


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_model_that_pools_runs_only_its_real_tokens(tmp_path, padding):
    model = on(LazyGpu(), "cpu", every_module(tmp_path), task="embedding")
    for rows, length in ((1, 1), (3, 6), (100, 5)):
        text = padded_text(rows, length, padding)
        assert_close(model(**text), exact_vectors(tmp_path, text))
    assert model.last_call.batches == 2  # Padded, it would be 4 of up to 32 rows.
    assert model(**padded_text(0, 4)).shape == (0, 12)


@needs_the_emulator
@pytest.mark.slow
def test_our_kernels_pool_packed_and_padded_tokens(tmp_path):
    model = on(EmulatedGpu(), "cuda", every_module(tmp_path), "fp16", "embedding")
    for text in (padded_text(5, 6, "scattered"), {"input_ids": np.full((2, 6), 3)}):
        text.setdefault("attention_mask", np.ones((2, 6), int))
        assert_close(model(**text), exact_vectors(tmp_path, text), 5e-3)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("ending", ["hidden", "first token", "both"])
def test_an_export_is_imported_no_more_for_a_shorter_length(tmp_path, monkeypatch, ending, padding):
    path = onnx_encoder(tmp_path, ending)
    model = tunebench.load(path, backend="cpu")
    model(**padded_text(1, 200))
    monkeypatch.setattr(onnx, "Translation", None)
    for rows, length in ((5, 128), (4, 9), (1, 1), (0, 7), (2, 256)):
        text = padded_text(rows, length, padding)
        wanted = theirs(path, text) if rows else [y[:0] for y in theirs(path, padded_text(1, 7))]
        assert_close(model(**text), zeroed(wanted, text["attention_mask"]))


def on_device_arrays(source, text, backend="cpu", math="fp32", first=None):
    """The outputs for `text`. After a call on `first`, nothing may be imported."""
    model = on(gpu := EmulatedGpu() if backend == "cuda" else Cpu(), backend, source, math)
    take_device_arrays(model, gpu)
    with pytest.MonkeyPatch.context() as patch:
        for each in filter(None, (first, text)):
            found = model(**{name: x.view(DeviceArray) for name, x in each.items()})
            patch.setattr(onnx, "Translation", None)
    return found


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("ending", ["hidden", "first token", "both"])
def test_device_arrays_of_a_shorter_length_need_no_import(tmp_path, ending, padding):
    path = onnx_encoder(tmp_path, ending)
    for rows, length in ((4, 9), (1, 1), (40, 3), (2, 200), (2, 256)):
        text = padded_text(rows, length, padding)
        assert_close(on_device_arrays(path, text, first=padded_text(1, 150)), theirs(path, text))


@pytest.mark.parametrize("ending", ["scaled by the length", "last position", "tags"])
def test_device_arrays_are_right_where_a_length_must_be_imported(tmp_path, ending):
    path, text = onnx_encoder(tmp_path, ending), padded_text(3, 9)
    assert_close(on_device_arrays(path, text), theirs(path, text))


@needs_the_emulator
@pytest.mark.parametrize("ending", ["first token", "both"])
@pytest.mark.slow
def test_our_kernels_run_shorter_rows(tmp_path, ending):
    path, text = onnx_encoder(tmp_path, ending), padded_text(5, 70, "left")
    assert_close(on_device_arrays(path, text, "cuda", "fp16"), theirs(path, text), 2e-2)


@pytest.mark.parametrize(
    "ending", ["mean of all positions", "last position", "a score a position", "masked scores"]
)
def test_a_model_that_reads_its_padding_gets_it_computed(tmp_path, ending):
    path = onnx_encoder(tmp_path, ending)
    model = tunebench.load(path, backend="cpu")
    for length in (128, 9):
        text = padded_text(3, length)
        np.testing.assert_allclose(model(**text), *theirs(path, text), rtol=1e-6, atol=2e-5)


@pytest.mark.parametrize("loaded_at", [128, 3])
@pytest.mark.parametrize("ending", ["scaled by the length", "periodic in the length"])
def test_a_model_whose_constants_follow_its_length_is_right_at_each(tmp_path, ending, loaded_at):
    path = onnx_encoder(tmp_path, ending)
    model = tunebench.load(path, backend="cpu", dimensions={"T": loaded_at})
    for length in (2, 128, 9, 3, 140):
        text = padded_text(3, length)
        mask = text["attention_mask"]
        assert_close(zeroed([model(**text)], mask)[0], zeroed(theirs(path, text), mask), 3e-6)


def test_the_longest_length_runs_and_one_more_is_refused(tmp_path):
    path, text = onnx_encoder(tmp_path), padded_text(1, POSITIONS)
    model = tunebench.load(path, backend="cpu")
    assert_close(model(**text), zeroed(theirs(path, text), text["attention_mask"]))
    with pytest.raises(InputError, match="301"):
        model(**padded_text(1, POSITIONS + 1))


def test_the_budget_counts_real_tokens_and_a_long_call_spoils_no_short_one(tmp_path):
    path = onnx_encoder(tmp_path)
    nbytes = ByteBudget(0, "fp32").item_bytes(open_network(str(path)).graph())
    model = tunebench.load(path, backend="cpu", batch_bytes=nbytes)
    with pytest.raises(DoesNotFitError, match="200 tokens"):
        model(np.ones((1, 200), np.int64))
    assert model(**padded_text(9, 21)).shape == (9, 21, 32)


@pytest.mark.parametrize("source", ["builtin://minilm", None])
def test_no_tokens_at_all_is_refused(tmp_path, source):
    with pytest.raises(InputError, match=r"shape \[2, 0\]"):
        tunebench.load(source or onnx_encoder(tmp_path), backend="cpu")(np.ones((2, 0), np.int64))


@pytest.mark.parametrize("runs_left", [None, 1])
def test_the_tokens_are_split_by_the_budget_and_may_fall_back(tmp_path, runs_left):
    path, text = onnx_encoder(tmp_path, "both"), padded_text(30, 40, "scattered")
    nbytes = ByteBudget(0, "fp32").item_bytes(open_network(str(path)).graph())
    model = on(LazyGpu(runs_left=runs_left), "cpu", path, batch_bytes=nbytes, cpu_fallback=True)
    assert_close(model(**text), zeroed(theirs(path, text), text["attention_mask"]))
    assert 0 <= model.last_call.batches - text["attention_mask"].sum() / 128 < 3
    assert model.last_call.mode == ("mixed" if runs_left else "gpu")


@needs_the_emulator
@pytest.mark.parametrize(("math", "tolerance"), [("fp32", 2e-5), ("fp16", 2e-2)])
@pytest.mark.slow
def test_our_kernels_run_packed_tokens(tmp_path, math, tolerance):
    path, text = onnx_encoder(tmp_path, "both"), padded_text(5, 70, "left")
    found = on(EmulatedGpu(), "cuda", path, math)(**text)
    assert_close(found, zeroed(theirs(path, text), text["attention_mask"]), tolerance)


@needs_the_emulator
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("ending", ["hidden", "first token", "both"])
def test_a_gpu_writes_the_padded_rows_that_the_host_would(tmp_path, monkeypatch, ending, padding):
    monkeypatch.setattr("tunebench.runtime.transfers.SPREAD_BYTES", 1)
    monkeypatch.setattr(ResultPool, "empty", lambda _, shape: np.full(shape, np.nan, np.float32))
    path, text, gpu = onnx_encoder(tmp_path, ending), padded_text(5, 19, padding), EmulatedGpu()
    found = as_list(on(gpu, "cpu", path)(**text))
    wanted = as_list(tunebench.load(path, backend="cpu")(**text))
    assert gpu.kernels_launched == len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)
