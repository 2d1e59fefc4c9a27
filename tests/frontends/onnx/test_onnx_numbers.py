"""Large integers, doubles, infinities and awkward scales come out right."""

import numpy as np
import onnxruntime
import pytest
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.onnx_models import save

import tunebench
from tunebench.errors import InputError, UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.runtime.model import Model
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan

EMULATED = pytest.param("cuda", marks=needs_the_emulator)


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


LARGE = np.array([[2**24 + 1, -(2**31) - 5, 1_700_000_000_123, -3]])
SECONDS = 1.7e9 + np.array([[0.25, 1, 105, -7]])
SHORTS, SINGLES = np.int16([[32767, -32768, 4097, 0]]), np.float32([[0.1, 3e9, -7.5, 2**24]])


@pytest.mark.parametrize("backend", ["cpu", EMULATED])
@pytest.mark.parametrize(
    ("x", "nodes", "w"),
    [
        (SECONDS, "a = Sub(x, w)", 1.7e9 + 0.1),
        (SECONDS, "a = Less(x, w)", 1.7e9 + 0.5),
        (SECONDS, "b = Cast<to=7>(x) a = Mod(b, w)", 60),
        (SECONDS, "b = ReduceMean(x) a = Sub(x, b)", 0),
        (SECONDS, "b = Cast<to=1>(x) c = Cast<to=11>(b) a = Sub(x, c)", 0),
        (SINGLES, "b = Cast<to=11>(x) c = Add(b, w) a = Sub(c, w)", 1e9),
        (LARGE, "b = Mul(x, w) c = Add(b, x) a = Sub(c, b)", 1000003),
        (LARGE, "b = Add(x, w) a = Equal(b, x)", 1),
        (LARGE, "b = Cast<to=1>(x) c = Cast<to=7>(b) a = Sub(c, x)", 0),
        (
            np.array([[0, 1, -1, -2]]),
            "b = Gather(w, x) c = Sub(b, x) a = Mod(c, b)",
            [2**30 + 1, 3],
        ),
        (SHORTS, "b = Cast<to=7>(x) c = Mul(b, b) a = Mod(c, w)", 5),
        (SHORTS, "b = Cast<to=6>(x) a = Mul(b, w)", np.int32(10**5)),
        (SINGLES, "b = Cast<to=7>(x) c = Add(b, w) a = Sub(c, b)", 1),
    ],
)
def test_what_float32_cannot_hold_is_exact_on_its_way_to_a_float(x, nodes, w, backend, tmp_path):
    declared = {"float64": "double", "float32": "float"}.get(x.dtype.name, x.dtype.name)
    path = model_of(tmp_path, f"{declared}[1, 4]", f"{nodes} y = Cast<to=1>(a)", w=w)
    np.testing.assert_array_equal(loaded(path, backend, "fp16")(x), theirs(path, x), strict=True)


def test_a_convolution_of_doubles_is_declined(tmp_path):
    nodes, w = "a = Conv(x, w) y = Cast<to=1>(a)", np.ones((1, 1, 2))
    with pytest.raises(UnknownArchitectureError, match="Conv on double"):
        loaded(model_of(tmp_path, "double[N, 1, 4]", nodes, w=w))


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


@pytest.mark.parametrize("backend", ["cpu", EMULATED])
def test_a_double_comes_out_with_all_its_digits(backend, tmp_path):
    path = save(tmp_path / "a.onnx", "(double[N, 3] x) => (double[] y) { y = Relu(x) }")
    x = np.array([[0.1, 1e300, 5e-324], [np.inf, -1, np.nan]])
    np.testing.assert_array_equal(loaded(path, backend)(x), np.maximum(x, 0), strict=True)
    path = save(tmp_path / "b.onnx", "(float[N, 2] x) => (double[] y) { y = Cast<to=11>(x) }")
    x = np.float32([[0.1, 3e9]])
    np.testing.assert_array_equal(loaded(path, backend)(x), theirs(path, x), strict=True)


def test_an_input_is_held_to_the_range_of_its_type(tmp_path):
    model = loaded(model_of(tmp_path, "int16[N, 2]", "y = Cast<to=1>(x)"))
    assert model(np.array([[32767, -32768]])).tolist() == [[32767, -32768]]
    with pytest.raises(InputError, match="takes -32768 to 32767"):
        model(np.array([[100001, 0]]))


def test_a_table_does_not_limit_the_columns_that_it_does_not_read(tmp_path):
    nodes = "a = Gather<axis=1>(x, first) b = Gather(w, a) c = Cast<to=1>(x) y = Add(b, c)"
    path, x = model_of(tmp_path, "int64[1, 2]", nodes, first=[0], w=(3,)), np.array([[2, 5000]])
    np.testing.assert_array_equal(loaded(path)(x), theirs(path, x))


def test_masks_and_positions_keep_their_float32_kernels_and_their_identity(tmp_path):
    text = """(int64[1, 512] ids, int64[1, 512] mask) => (float[] y) {
        p = Equal(ids, one) q = Not(p) r = Cast<to=6>(q) s = CumSum(KEPT, one) t = Mul(s, KEPT)
        u = Cast<to=7>(t) v = Add(u, one) y = Gather(w, v)
    }"""

    def graph(kept):
        path = save(tmp_path / f"{kept}.onnx", text.replace("KEPT", kept), one=1, w=(520, 8))
        return open_network(str(path)).graph()

    assert not any(each.op.is_typed for each in graph("r").boundaries)
    assert any(each.op.is_typed for each in graph("mask").boundaries)
    # As release 0.1.0 gave them, which computed both in float32.
    assert [graph(kept).structure for kept in ("r", "mask")] == [
        "04a7f5e1b4411df8",
        "a9017dab0b92ed95",
    ]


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


@pytest.mark.parametrize(("kind", "most"), [("uint8", 255), ("bool", 1), ("uint64", 2**64 - 1)])
def test_an_unsigned_input_refuses_a_negative_number(tmp_path, kind, most):
    text = f"({kind}[N, 2] x) => (float[N, 2] y) {{ y = Cast<to = 1>(x) }}"
    model = tunebench.load(save(tmp_path / "m.onnx", text), backend="cpu")
    np.testing.assert_array_equal(model(np.int8([[0, 1]])), [[0, 1]])
    with pytest.raises(tunebench.errors.InputError, match=f"takes 0 to {most}"):
        model(np.int8([[-1, 1]]))
