"""Integer arithmetic, ranking and scattering give ONNX Runtime's results, in its types."""

import numpy as np
import onnxruntime
import pytest
from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.encoders import onnx_encoder, padded_text
from support.onnx_models import save
from support.typed_models import MODELS, assert_same_outputs, saved

import tunebench
from tunebench.backends.cpu import CpuBackend
from tunebench.devices.cpu import Cpu
from tunebench.errors import InputError
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.runtime.model import Model
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan


@pytest.mark.parametrize("name", MODELS)
def test_on_the_cpu(name, tmp_path):
    path, inputs = saved(name, tmp_path)
    assert_same_outputs(tunebench.load(path, backend="cpu")(**inputs), path, inputs)
    for boundary in open_network(str(path)).graph().boundaries:
        assert_all_right(faults(CpuBackend(Cpu()), boundary, 3, "fp32"))


@pytest.mark.slow
@needs_the_emulator
@pytest.mark.parametrize("name", MODELS)
def test_on_our_kernels_in_fp16(name, tmp_path):
    path, inputs = saved(name, tmp_path)
    backends = OpenBackends(EmulatedGpu(), ["cuda"])
    model = Model([LoadedPlan(open_network(str(path)), backends, "fp16")])
    assert_same_outputs(model(**inputs), path, inputs)


@pytest.mark.parametrize("name", ["a slice", "a slice with a step", "scattered places"])
def test_an_assignment_to_known_places_is_one_elementwise_kernel(name, tmp_path):
    (only,) = open_network(str(saved(name, tmp_path)[0])).graph().boundaries
    assert isinstance(only.op, ops.Map)
    assert name == "scattered places" or only.weights.size <= 2 * 6


@pytest.mark.parametrize(
    ("masked", "sizes", "number", "is_a_choice"),
    [
        ("Identity(x)", "Identity(count)", np.float32(7), True),
        ("ReduceMax<keepdims=0>(x, last)", "Concat<axis=0>(count, four)", np.float32([7]), True),
        ("ReduceMax<keepdims=0>(x, last)", "Concat<axis=0>(count, four)", np.ones(4, "f"), False),
    ],
)
def test_a_number_assigned_under_a_mask_needs_no_tail(masked, sizes, number, is_a_choice, tmp_path):
    text = f"""(float[N, 4, 4] x) => (y) {{
        m = {masked} mask = Greater(m, half) found = NonZero(mask) at = Transpose(found)
        count = Shape<end=1>(at) sizes = {sizes} u = Expand(number, sizes)
        a = ScatterND(x, at, u) y = Neg(a)
    }}"""
    path = save(tmp_path / "m.onnx", text, last=[-1], four=[4], half=np.float32(0.5), number=number)
    graph = open_network(str(path)).graph()
    assert (graph.batched and not graph.tail) == is_a_choice
    inputs = {"x": np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)}
    assert_same_outputs(tunebench.load(path, backend="cpu")(**inputs), path, inputs)


@pytest.mark.parametrize("name", ["argmax", "a hash"])
def test_out_takes_an_array_of_the_output_s_own_type(name, tmp_path):
    path, inputs = saved(name, tmp_path)
    model = tunebench.load(path, backend="cpu")
    out = np.empty_like(model(**inputs))
    assert model(**inputs, out=out) is out
    assert_same_outputs(out, path, inputs)
    with pytest.raises(InputError, match="out must be a contiguous int64 array"):
        model(**inputs, out=out.astype(np.float32))


def test_a_packed_call_gives_booleans(tmp_path):
    path, inputs = onnx_encoder(tmp_path, "tags"), padded_text(3, 20)
    (wanted,) = onnxruntime.InferenceSession(str(path)).run(None, inputs)
    found = tunebench.load(path, backend="cpu")(**inputs)
    kept = inputs["attention_mask"][..., None] == 1
    assert (wanted & ~kept).any()
    np.testing.assert_array_equal(found, wanted & kept, strict=True)


@pytest.mark.parametrize("x", [np.int64([[1, -3, 50, 7]]), np.uint64([[1, 511, 50, 7]])])
def test_a_truncated_remainder_of_large_integers_is_exact(tmp_path, only_our_own, x):
    ports = f"({x.dtype}[N, 4] x) => ({x.dtype}[N, 4] y)"
    text = ports + " { p = Mul(x, big) y = Mod<fmod=1>(p, seven) }"
    path = save(tmp_path / "m.onnx", text, big=x.dtype.type(2**55 + 1), seven=x.dtype.type(7))
    found = tunebench.load(path, backend="cpu")(x)
    np.testing.assert_array_equal(found, np.fmod(x * (2**55 + 1), 7))
