"""Whole calls: in place on device arrays, from NumPy, from threads, and on packed text."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from support.boundaries import UNSCALED_MATHS
from support.encoders import as_list, onnx_encoder, padded_text
from support.onnx_models import save
from support.tiny import images

import tunebench
from tunebench.errors import InputError
from tunebench.ir.precision import PRECISIONS
from tunebench.runtime.recent import FEWEST_KEPT

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["cuda", "library"])
def model(request):
    return tunebench.load("builtin://resnet18", backend=request.param, math="fp16")


@pytest.fixture(scope="module")
def own():
    return tunebench.load("builtin://resnet18", backend="cuda", math="fp16")


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_queued_calls_each_use_their_own_arrays(model):
    import cupy

    given = [images(3, 64) * (1 + n) for n in range(6)]
    arrays = list(map(cupy.asarray, given))
    results = [model(x) for x in arrays * 3]
    for found, x in zip(results, given * 3, strict=True):
        np.testing.assert_array_equal(found.get(), model(x))


def test_our_kernels_read_and_write_the_callers_arrays_with_no_copy(own, monkeypatch):
    import cupy

    from tunebench.devices.streams import Stream

    encoder, text = tunebench.load("builtin://minilm", backend="cuda"), padded_text(2, 128)
    monkeypatch.setattr(Stream, "copy", None)
    for kind in (np.float32, np.float16):
        x = images(2, 64).astype(kind)
        np.testing.assert_array_equal(own(cupy.asarray(x)).get(), own(x))
    kept = text["attention_mask"] == 1
    found = encoder(**{name: cupy.asarray(x) for name, x in text.items()}).get()
    assert distance(found[kept], encoder(**text)[kept]) < 1e-5


def test_arrays_of_any_alignment_layout_or_type_are_taken(model):
    import cupy

    x = images(40, 33)
    wanted, shifted = model(x), cupy.empty(x.size + 1, np.float32)[1:].reshape(x.shape)
    shifted[...], out = cupy.asarray(x), cupy.empty(40_001, np.float32)[1:].reshape(40, 1000)
    np.testing.assert_array_equal(model(shifted, out=out).get(), wanted)
    np.testing.assert_array_equal(model(cupy.asfortranarray(cupy.asarray(x, float))).get(), wanted)
    with pytest.raises(InputError, match="out must be"):
        model(shifted, out=wanted)


def test_out_may_be_the_input(tmp_path):
    import cupy

    text = "(float[N, 512, 512] x) => (float[] y) { y = Transpose<perm=[0, 2, 1]>(x) }"
    path = save(tmp_path / "m.onnx", text)
    x = np.random.default_rng(0).standard_normal((4, 512, 512), np.float32)
    there = cupy.asarray(x)
    tunebench.load(path, backend="cuda")(there, out=there)
    np.testing.assert_array_equal(there.get(), x.transpose(0, 2, 1))


def test_tensors_give_tensors(model):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    x = torch.from_numpy(images(4, 128)).bfloat16().float()
    wanted = torch.from_numpy(model(x.numpy()))
    forms = x.cuda(), x.cuda().bfloat16(), x.cuda().double(), x.cuda().requires_grad_()
    for given in (*forms, x.cuda().to(memory_format=torch.channels_last), x, x.pin_memory()):
        found = model(given)
        assert (found.device, found.dtype) == (given.device, torch.float32)
        assert torch.equal(torch.from_dlpack(found).cpu(), wanted)
    assert torch.equal(model(x.bfloat16()), wanted)
    assert torch.equal(model(cupy.asarray(x), out=torch.empty_like(wanted).cuda()).cpu(), wanted)
    assert np.array_equal(model(x.cuda(), out=cupy.empty((4, 1000), np.float32)).get(), wanted)


def test_an_encoder_takes_tensors_as_a_tokenizer_gives_them():
    torch = pytest.importorskip("torch")
    model, text = tunebench.load("builtin://minilm", math="fp16"), padded_text(3, 20)
    ids, mask = (torch.from_numpy(x) for x in text.values())
    wanted, kept = model(ids, mask), mask == 1
    for given in ((ids.cuda(), mask.cuda()), (ids.cuda().int(), kept.cuda()), (ids.cuda(), mask)):
        found = model(*given, token_type_ids=torch.zeros_like(ids).cuda()).cpu()
        assert distance(found[kept], wanted[kept]) < 5e-3
    assert distance(model(ids.cuda()).cpu(), model(ids)) < 5e-3


def test_large_arrays_pass_through_threads_unless_they_are_pinned(tmp_path, monkeypatch):
    import cupyx

    from tunebench.runtime.host_memory import CopyThreads

    path = save(tmp_path / "m.onnx", "(float[N, 777, 515] x) => (float[] y) { y = Neg(x) }")
    model = tunebench.load(path, backend="cuda")
    x = np.random.default_rng(0).random((70, 777, 515), np.float32)
    for given in (x, np.asfortranarray(x), x[:2]):
        np.testing.assert_array_equal(model(given), -given)
    pinned, out = (cupyx.empty_pinned(x.shape, np.float32) for _ in range(2))
    pinned[...] = x
    monkeypatch.setattr(CopyThreads, "spread", None)
    np.testing.assert_array_equal(model(pinned, out=out), -x)


def test_threads_and_streams_share_a_model(model):
    import cupy

    sizes, start = (1, 2, 5, 33, 70), threading.Barrier(6)
    given = {n: images(n, 96) for n in sizes}
    alone = tunebench.load("builtin://resnet18", backend="cuda", math="fp32")
    wanted = {n: alone(x) for n, x in given.items()}

    def work(seed):
        start.wait()
        with cupy.cuda.Stream(non_blocking=True):
            for n in np.random.default_rng(seed).choice(sizes, 30).tolist():
                found = model(given[n]) if seed % 2 else model(cupy.asarray(given[n])).get()
                assert distance(found, wanted[n]) < 5e-3

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize("math", UNSCALED_MATHS)
@pytest.mark.parametrize("source", ["builtin://minilm", "onnx"])
def test_packed_text_matches_the_cpu(tmp_path, source, math):
    source = onnx_encoder(tmp_path, "both") if source == "onnx" else source
    model, on_cpu = tunebench.load(source, math=math), tunebench.load(source, backend="cpu")
    for rows, length, padding in ((1, 5, "right"), (9, 70, "scattered"), (3, 200, "left")):
        text = padded_text(rows, length, padding)
        for found, wanted in zip(as_list(model(**text)), as_list(on_cpu(**text)), strict=True):
            assert distance(found, wanted) < PRECISIONS[math].model_error


@pytest.mark.parametrize("ending", ["hidden", "first token", "both"])
def test_an_export_takes_device_arrays_of_any_shorter_length(tmp_path, ending):
    import cupy

    path = onnx_encoder(tmp_path, ending)
    model, session = tunebench.load(path, math="fp16"), onnxruntime.InferenceSession(str(path))
    for rows, length in ((1, 1), (9, 70), (40, 5), (3, 200)):
        text = padded_text(rows, length, "scattered")
        found = as_list(model(**{name: cupy.asarray(x) for name, x in text.items()}))
        for ours, theirs in zip(found, session.run(None, text), strict=True):
            assert distance(ours.get(), theirs) < PRECISIONS["fp16"].model_error


def test_executables_and_weights_do_not_pile_up_however_many_sizes_arrive(monkeypatch):
    monkeypatch.setattr("tunebench.runtime.recent.KEPT_BYTES", 0)
    model = tunebench.load("builtin://resnet18", backend="cuda", math="fp16")
    for side in range(140, 60, -1):
        model(images(2, side))
    cache = model._sizes.executables
    assert len(cache._untuned) == FEWEST_KEPT
    weights = sum(each.weights.size for each in model._sizes.graph.boundaries)
    assert sum(each.nbytes for each in cache.storage.constants.values()) < 4 * 2 * weights


@pytest.mark.parametrize("source", ["builtin://minilm", "onnx"])
def test_a_result_in_reused_memory_is_written_by_the_gpu_with_zeros_for_padding(tmp_path, source):
    source = onnx_encoder(tmp_path, "both") if source == "onnx" else source
    model, text = tunebench.load(source, backend="cuda"), padded_text(70, 120, "scattered")
    wanted = [each.copy() for each in as_list(model(**text))]
    for _ in range(3):
        for found, right in zip(as_list(model(**text)), wanted, strict=True):
            np.testing.assert_array_equal(found, right)
            found[...] = np.nan
    assert model._results._alive


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_a_pinned_result_while_its_parent_goes_on(tmp_path):
    path = save(tmp_path / "m.onnx", "(float[N, 512, 512] x) => (float[] y) { y = Neg(x) }")
    model, x = tunebench.load(path, backend="cuda"), np.ones((2, 512, 512), np.float32)
    model(x)
    kept = model(x)
    assert model._device.mapped(kept)
    wait, release = os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(int((kept != -1).any()))
    kept += 1
    del kept
    found = [float(model(n * x).max()) for n in (2, 3, 4)]
    os.write(release, b"1")
    assert (found, os.waitpid(child, 0)[1]) == ([-2, -3, -4], 0)
