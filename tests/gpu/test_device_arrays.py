"""Calls on arrays that are already on the GPU."""

import numpy as np
import pytest
from support.onnx_models import save
from support.tiny import images

import tunebench
from tunebench.errors import InputError

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model():
    return tunebench.load("builtin://resnet18", backend="cuda")


@pytest.mark.parametrize("half", [False, True])
def test_work_is_ordered_on_pytorchs_current_stream(model, half):
    torch = pytest.importorskip("torch")
    given = images(32, 128).astype(np.float16 if half else np.float32)
    wanted, stream = model(given), torch.cuda.Stream()
    source = torch.from_numpy(given).cuda()
    x, y = torch.zeros_like(source), torch.zeros(wanted.shape, device="cuda")
    for _ in range(20):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # The input is not ready when the call is made.
            x.copy_(source)
            model(x, out=y)
            written, returned = y.clone(), torch.from_dlpack(model(x)).clone()
            x.zero_()
            y.zero_()
        stream.synchronize()
        np.testing.assert_array_equal(written.cpu(), wanted)
        np.testing.assert_array_equal(returned.cpu(), wanted)


def test_arrays_in_managed_memory_are_taken(model):
    import cupy

    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x, y = cupy.asarray(images(3)), cupy.empty((3, 1000), np.float32)
    assert model(x, out=y) is y
    np.testing.assert_array_equal(y.get(), model(images(3)))


@pytest.mark.parametrize("math", ["fp32", "fp16"])
def test_what_cannot_be_a_mask_never_gives_numbers(math):
    import cupy

    model = tunebench.load("builtin://minilm", backend="cuda", math=math)
    ids, mask = cupy.ones((4, 128), np.int64), cupy.ones((4, 128), np.int64)
    mask[0, :100], mask[1], mask[2, 5] = 0, 0, -10000
    hidden = model(ids, mask).get()
    assert np.isnan(hidden[1:3]).all()
    np.testing.assert_array_equal(hidden[::3], model(ids, mask[[0, 3, 3, 3]]).get()[::3])
    assert np.isfinite(hidden[::3]).all()
    with pytest.raises(InputError, match="additive"):
        model(ids, cupy.where(mask == 1, 0.0, -np.inf))


def test_an_integer_that_float32_would_round_stays_exact(tmp_path):
    import cupy

    text = "(int64[N,2] x) => (float[N,2] y) { a = Sub(x, start) y = Cast<to=1>(a) }"
    model = tunebench.load(save(tmp_path / "m.onnx", text, start=[2**24]), backend="cuda")
    assert model(cupy.array([[2**24, 2**24 + 1]])).tolist() == [[0, 1]]
