"""Large integers, doubles, infinities and awkward scales come out right, or are declined."""

import numpy as np
import onnxruntime
import pytest
from support.doubles.emulator import EmulatedGpu, compiler_works
from support.onnx_models import save

import tunebench
from tunebench.errors import InputError, UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.ir.random_inputs import sample_item
from tunebench.runtime.model import Model
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan

EMULATED = pytest.param(
    "cuda", marks=pytest.mark.skipif(not compiler_works(), reason="needs g++ 12 or later")
)


def loaded(path, backend="cpu", math="fp32"):
    if backend == "cpu":
        return tunebench.load(path, backend="cpu")
    return Model([LoadedPlan(open_network(str(path)), OpenBackends(EmulatedGpu(), ["cuda"]), math)])


def theirs(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options).run(None, {"x": x})[0]


def model_of(folder, declared, nodes, opset=18, **weights):
    text = f"({declared} x) => (float[] y) {{ {nodes} }}"
    return save(folder / "model.onnx", text, opset, **weights)


@pytest.mark.parametrize(
    ("declared", "nodes", "w", "reason"),
    [
        ("double", "a = Sub(x, w)", 1.7e9, "Sub on double"),
        ("double", "a = Less(x, w)", 0.1, "Less on double"),
        ("double", "a = Cast<to=7>(x)", 0, "Cast on double"),
        ("float", "b = Cast<to=11>(x) c = Add(b, w) a = Sub(c, w)", 1e9, "Add on double"),
        ("int64", "b = Mul(x, w) c = Add(b, x) a = Sub(c, b)", 1000003, "Add with an integer"),
        ("int64", "b = Mul(x, w) c = Mul(x, w) a = Equal(b, c)", 1000003, "Equal with an integer"),
        ("int64", "b = Gather(w, x) a = Sub(b, x)", [2**30 + 1, 3], "Sub with an integer"),
        ("int16", "b = Cast<to=7>(x) c = Mul(b, b) a = Sub(c, w)", 5, "Sub with an integer"),
        ("int16", "b = Cast<to=6>(x) a = Mul(b, w)", np.int32(10**5), "Mul with an integer"),
        ("float", "b = Cast<to=7>(x) c = Add(b, w) a = Sub(c, b)", 1, "Sub with an integer"),
    ],
)
def test_what_float32_cannot_hold_is_declined(declared, nodes, w, reason, tmp_path):
    path = model_of(tmp_path, f"{declared}[N, 4]", f"{nodes} y = Cast<to=1>(a)", w=w)
    with pytest.raises(UnknownArchitectureError, match=reason):
        loaded(path)


@pytest.mark.parametrize(
    ("declared", "nodes", "x"),
    [
        ("double", "a = Transpose(x)", np.array([[0.1, 1.7e9 + 1]])),
        ("int64", "a = Mul(x, x)", np.array([[2**24 - 1, 4097]])),
        (
            "float",
            "b = Cast<to=7>(x) c = Add(b, one) d = Clip(c, one, most) a = Mul(d, most)",
            np.float32([[3e9, 7.5]]),
        ),
    ],
)
def test_what_is_rounded_only_at_its_end_is_computed(declared, nodes, x, tmp_path):
    path = model_of(tmp_path, f"{declared}[1, 2]", f"{nodes} y = Cast<to=1>(a)", one=1, most=99)
    np.testing.assert_array_equal(loaded(path)(x), theirs(path, x))


def test_a_double_comes_out_only_if_it_was_a_float(tmp_path):
    path = save(tmp_path / "a.onnx", "(double[N, 2] x) => (double[] y) { y = Relu(x) }")
    with pytest.raises(UnknownArchitectureError, match="an output of type double"):
        loaded(path)
    path = save(tmp_path / "b.onnx", "(float[N, 2] x) => (double[] y) { y = Cast<to=11>(x) }")
    x = np.float32([[0.1, 3e9]])
    np.testing.assert_array_equal(loaded(path)(x), theirs(path, x))


@pytest.mark.parametrize("backend", ["cpu", EMULATED])
def test_an_input_is_held_to_the_range_in_which_the_model_is_exact(backend, tmp_path):
    nodes = "a = Mul(x, x) b = Add(a, x) c = Sub(b, a) y = Cast<to=1>(c)"
    model = loaded(model_of(tmp_path, "int64[N, 2]", nodes), backend, "fp16")
    assert model(np.array([[2047, -2048]])).tolist() == [[2047, -2048]]
    with pytest.raises(InputError, match="takes -2048 to 2047"):
        model(np.array([[100001, 0]]))


def test_a_mask_that_is_summed_does_not_limit_the_token_ids(tmp_path):
    text = """(int64[1, 512] ids, int64[1, 512] mask) => (float[] y) {
        a = CumSum(mask, one) b = Mul(a, mask) c = Add(b, one) d = Cast<to=1>(c)
        e = Sub(ids, one) f = Cast<to=1>(e) y = Add(d, f)
    }"""
    ids, mask = open_network(str(save(tmp_path / "m.onnx", text, one=1))).graph().inputs
    assert (ids.tensor.vocabulary, mask.tensor.vocabulary) == (0, 128)
    assert set(sample_item(mask.tensor, np.random.default_rng(0)).flat) == {0, 1}


@pytest.mark.parametrize("backend", ["cpu", EMULATED])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = ReduceLogSumExp(x, last)",
        "y = AveragePool<kernel_shape=[3], pads=[1, 1]>(x)",
        "y = AveragePool<kernel_shape=[2], pads=[1, 1], count_include_pad=1>(x)",
        "y = Softplus(x)",
        "a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Add(c, x) y = Relu(d)",
    ],
)
def test_infinities_do_not_turn_into_nan(nodes, backend, tmp_path):
    x = np.float32([[[-np.inf, 1, 2, 3], [-np.inf] * 4, [0, 1, 2, np.inf]]])
    x = x[:, :1] if "MatMul" in nodes else x
    path = model_of(tmp_path, f"float{list(x.shape)}", nodes, last=[-1], w=(4, 4))
    found = loaded(path, backend)(x)
    if "LogSumExp" in nodes:
        np.testing.assert_allclose(found[..., 0], np.logaddexp.reduce(x, -1), rtol=1e-6)
    else:
        np.testing.assert_allclose(found, theirs(path, x), rtol=1e-4, equal_nan=False)


def test_small_values_keep_their_digits(tmp_path):
    path = model_of(tmp_path, "float[1, 2]", "a = Sigmoid(x) y = Log(a)")
    np.testing.assert_allclose(loaded(path)([[-20.0, -60]]), [[-20, -60]], rtol=1e-6)
    path = model_of(tmp_path, "float[1, 2]", "y = Erf(x)")
    np.testing.assert_allclose(loaded(path)([[1e-6, 0.2]]), [[1.128379e-6, 0.2227026]], rtol=1e-6)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    "origin",
    ["asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"],
)
def test_a_nearest_resize_takes_the_pixels_that_onnx_runtime_takes(origin, rounding, tmp_path):
    x = np.arange(90, dtype=np.float32).reshape(1, 1, 1, 90)
    options = f'<coordinate_transformation_mode="{origin}", nearest_mode="{rounding}">'
    wanted = [(", w", np.float32([1, 1, 1, s])) for s in (1 / 3, 0.1, 0.7, 1.01, 1.1, 5 / 3)]
    for place, w in (*wanted, *((", , w", [1, 1, 1, n]) for n in (14, 27, 66, 100))):
        nodes = f"a = Resize{options}(x, {place}) b = Resize{options}(c, {place}) y = Sub(a, b)"
        path = model_of(tmp_path, "float[1, 1, 1, 90]", nodes, 19, w=w, c=-100 * x)
        np.testing.assert_array_equal(loaded(path)(x), theirs(path, x), str(w))
