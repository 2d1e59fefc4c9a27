"""Sizes that were not tuned: their picks, their weights and their memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.encoders import onnx_encoder, padded_text
from support.onnx_models import error_against_onnx_runtime, save
from support.tiny import IMAGE, images, write_tiny

import tunebench
from tunebench.backends.base import Storage
from tunebench.devices.cpu import Cpu
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.plan.file import Step
from tunebench.runtime import host_memory, recent
from tunebench.runtime.model import Model
from tunebench.runtime.picks import Tuned, nearest_steps
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan


@pytest.fixture
def tiny(tmp_path):
    return str(write_tiny(tmp_path / "tiny.safetensors"))


def keep_only_two(monkeypatch):
    monkeypatch.setattr(recent, "FEWEST_KEPT", 2)
    monkeypatch.setattr(recent, "KEPT_BYTES", 0)


def picking(candidate, backend="cpu"):
    return Tuned([Step(("fc",), backend, candidate, "fp32")], 1.0)


@pytest.mark.parametrize(
    ("length", "batch", "picked"),
    [
        (32, 2, "32 1"),
        (32, 20, "32 32"),
        (100, 1, "128 1"),
        (100, 20, "128 32"),
        (500, 9, "128 32"),
    ],
)
def test_the_nearest_size_is_the_one_of_the_likest_work(length, batch, picked):
    picks = {Workload(n): {size: picking(f"{n} {size}") for size in (1, 32)} for n in (32, 128)}
    assert nearest_steps(picks, length, batch)[0].candidate == picked


def test_a_batch_between_tuned_ones_runs_at_its_own_size_on_the_nearest_picks(tiny):
    tuned = {1: picking("plain"), 16: picking("transposed_product")}
    backends, size = OpenBackends(Cpu(), ["cpu"]), Workload(image_size=(IMAGE, IMAGE))
    model = Model([LoadedPlan(open_network(tiny), backends, "fp32", size, tuned)])
    assert [model.candidates(n)["fc"] for n in (2, 9)] == ["cpu:plain", "cpu:transposed_product"]
    np.testing.assert_allclose(model(images(9))[:2], model(images(9)[:2]), atol=1e-5)
    model(images(25))
    assert model.last_call.batches == 2


@needs_the_emulator
def test_a_pick_that_does_not_exist_at_a_size_gives_way_to_its_own_technique(tiny):
    backends = OpenBackends(EmulatedGpu(), ["cuda"])
    problem = open_network(tiny).graph().boundaries[-1].problem(2, "fp32")
    (default, *_, last), gone = backends.candidates("cuda", problem), "_t9999"
    (step,) = picking(last.name + gone, "cuda").steps
    _, taken = next(backends.options(problem, step))
    assert taken.name[:8] == last.name[:8] != default.name[:8]


@needs_the_emulator
@pytest.mark.slow
def test_an_exports_lengths_share_their_weights_and_leave_nothing_behind(tmp_path, monkeypatch):
    keep_only_two(monkeypatch)
    path, gpu = onnx_encoder(tmp_path, "last position"), EmulatedGpu()
    storage, held = Storage(gpu), []
    plan = LoadedPlan(open_network(str(path)), OpenBackends(gpu, ["cuda"]), "fp32")
    model, on_cpu = Model([plan], storage=storage), tunebench.load(path, backend="cpu")
    for length in (16, 14, 12, 10):
        text = padded_text(1, length)
        np.testing.assert_allclose(model(**text), on_cpu(**text), atol=1e-5)
        keys = [label for _, _, (label, *_) in storage.constants]
        held.append((keys.count("w0"), keys.count("w1"), keys.count("tiled bias")))
    # The words and the biases are there once, and the positions once for each executable.
    assert [words for words, _, _ in held] == [1] * 4
    assert [positions for _, positions, _ in held] == [1, 2, 2, 2]
    assert max(biases for _, _, biases in held) <= 2


@needs_the_emulator
@pytest.mark.slow
def test_growing_sizes_leave_nothing_behind(tmp_path):
    path, gpu = onnx_encoder(tmp_path, "last position"), EmulatedGpu()
    storage = Storage(gpu)
    plan = LoadedPlan(open_network(str(path)), OpenBackends(gpu, ["cuda"]), "fp32")
    model, counts = Model([plan], storage=storage), []
    for rows, length in ((1, 16), (4, 14), (16, 12)):
        model(**padded_text(rows, length))
        counts.append(sum("w1" in str(key) for key in storage.constants))
    assert counts == [1, 1, 1]


def test_a_call_is_bound_once_for_each_signature(tiny, monkeypatch):
    model = tunebench.load(tiny, backend="cpu")
    wanted = model(images(2))
    model(images(2))
    monkeypatch.setattr("tunebench.runtime.model.bind_call", None)
    np.testing.assert_array_equal(model(images(2)), wanted)


def test_threads_share_a_model_at_many_sizes(tiny):
    model, start = tunebench.load(tiny, backend="cpu"), threading.Barrier(4)
    wanted = {n: tunebench.load(tiny, backend="cpu")(images(n)) for n in range(1, 7)}

    def work(seed):
        start.wait()
        for n in np.random.default_rng(seed).integers(1, 7, 12).tolist():
            np.testing.assert_array_equal(model(images(n)), wanted[n])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("threads_start", [True, False])
@pytest.mark.parametrize("piece_bytes", [1 << 22, 50_000])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, np.float64])
def test_large_arrays_go_up_and_come_down_whole(
    tmp_path, monkeypatch, layout, piece_bytes, threads_start
):
    class PromptGpu(Cpu):
        kind = "cuda"

    monkeypatch.setattr(host_memory, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(host_memory, "usable_cores", lambda: 3)
    path = save(tmp_path / "m.onnx", "(float[N, 99, 101] x) => (float[] y) { y = Neg(x) }")
    plan = LoadedPlan(open_network(str(path)), OpenBackends(PromptGpu(), ["cpu"]), "fp32")
    model, x = Model([plan]), np.random.default_rng(0).random((37, 99, 101), np.float32)
    if not threads_start:  # As once the main thread has ended.
        model._host_calls._transfers._threads._pool.shutdown()
    np.testing.assert_array_equal(model(layout(x)), -x)


def test_a_size_is_imported_once_and_only_the_latest_are_kept(tmp_path, monkeypatch):
    keep_only_two(monkeypatch)
    model = tunebench.load(onnx_encoder(tmp_path, "last position"), backend="cpu")
    for length in (5, 6, 7):
        model(**padded_text(1, length))
    assert [call.graph.inputs[0].shape for call in model._calls.values()] == [(6,), (7,)]
    monkeypatch.setattr("tunebench.frontends.onnx.Translation", None)
    assert model(**padded_text(2, 6)).shape == model(**padded_text(2, 7)).shape == (2, 32)


def test_two_sizes_that_differ_only_in_folded_weights_each_have_their_own(tmp_path):
    text = """(float[N, H, W, 8] x) => (float[] y) {
        h = Shape<start=1, end=2>(x) w = Shape<start=2, end=3>(x) r = Slice(rows, zero, h)
        c = Slice(columns, zero, w) down = Unsqueeze(r, one) both = Add(down, c) y = Add(x, both)
    }"""
    path = save(tmp_path / "m.onnx", text, rows=(9, 8), columns=(9, 8), zero=[0], one=[1])
    model = tunebench.load(path, backend="cpu", dimensions={"H": 4, "W": 6})
    for size in ((4, 6), (6, 4), (3, 8)):
        inputs = {"x": np.ones((2, *size, 8), np.float32)}
        assert error_against_onnx_runtime(model, path, inputs) < 1e-6


@needs_the_emulator
def test_a_convolution_whose_padding_follows_the_size_is_right_at_each(tmp_path):
    text = """(float[N, 4, H, W] x) => (float[] y) {
        y = Conv<auto_pad="SAME_UPPER", strides=[3, 3]>(x, w)
    }"""
    path, sizes = save(tmp_path / "m.onnx", text, w=(8, 4, 3, 3)), (("H", 9), ("W", 9))
    backends = OpenBackends(EmulatedGpu(), ["cuda"])
    model = Model(
        [LoadedPlan(open_network(str(path)), backends, "fp16", Workload(dimensions=sizes))]
    )
    for side in (9, 7):
        inputs = {"x": np.random.default_rng(0).random((1, 4, side, side), np.float32)}
        assert error_against_onnx_runtime(model, path, inputs) < 3e-3


def test_a_size_is_imported_once_and_keeps_its_own_constants(tmp_path, monkeypatch):
    text = """(float[N, T, 8] x) => (float[] y) {
        shape = Shape<start=1, end=2>(x)
        length = Cast<to=1>(shape)
        scaled = Mul(b, length)
        product = MatMul(x, w)
        y = Add(product, scaled)
    }"""
    path = save(tmp_path / "m.onnx", text, w=(8, 8), b=(8,))
    inputs = [{"x": np.ones((2, length, 8), np.float32)} for length in (5, 7)]

    def loaded():
        return tunebench.load(path, backend="cpu", dimensions={"T": 4})

    first, second = loaded(), loaded()
    assert max(error_against_onnx_runtime(first, path, each) for each in inputs) < 1e-6
    monkeypatch.setattr("tunebench.frontends.onnx.Translation", None)
    assert max(error_against_onnx_runtime(second, path, each) for each in inputs) < 1e-6


def test_text_of_every_length_is_bound_once_where_it_cannot_be_packed(tmp_path, monkeypatch):
    model = tunebench.load(onnx_encoder(tmp_path, "last position"), backend="cpu")
    texts = [padded_text(1, length) for length in range(80, 0, -1)]
    wanted = [model(**text) for text in texts]
    monkeypatch.setattr("tunebench.runtime.executable.ProgramBuilder", None)
    monkeypatch.setattr("tunebench.runtime.model.bind_call", None)
    for text, right in zip(texts, wanted, strict=True):
        np.testing.assert_array_equal(model(**text), right)
