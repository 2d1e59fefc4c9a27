"""What an import promises beyond single operators, with ONNX Runtime as the judge."""

import re

import numpy as np
import onnx
import pytest
from support import ROOT
from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.onnx_models import error_against_onnx_runtime, random_inputs, save
from support.tiny import cli, timings, tune

import tunebench
from tunebench.backends.cuda import CudaBackend
from tunebench.errors import ConfigError, InputError, NonFiniteError, UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.frontends.onnx.operators import OPERATORS, microsoft
from tunebench.runtime.model import Model
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan

BLOCK = """(float[batch, 8, height, width] x) => (float[batch, 8, height, width] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)
    b = BatchNormalization(a, scale, shift, mean, variance)
    c = Relu(b)
    d = Conv <pads = [1, 1, 1, 1]> (c, w)
    e = Add(c, d)
    y = Relu(e)
}"""
POSITIONS = """(int64[batch, tokens] ids, float[batch, 1] gain) =>
    (float[batch, tokens, 8] each, float[batch, 8] pooled) {
    words = Gather(table, ids)
    length = Shape <start = 1> (ids)
    backwards = Neg(length)
    places = Slice(table, backwards, far)
    sum = Add(words, places)
    each = Tanh(sum)
    mean = ReduceMean <keepdims = 0> (each, one)
    pooled = Mul(mean, gain)
}"""
SIZES = {"height": 5, "width": 6}


def block(path, **changes):
    norm = {"scale": (8,), "shift": (8,), "mean": (8,), "variance": np.ones(8, np.float32)}
    return save(path / "block.onnx", BLOCK, **{"w": (8, 8, 3, 3), **norm, **changes})


def positions(path):
    return save(path / "positions.onnx", POSITIONS, table=(200, 8), far=[200], one=[1])


def operations(path, **sizes):
    graph = open_network(str(path)).graph(Workload(dimensions=tuple(sorted(sizes.items()))))
    return [type(each.op).__name__ for each in graph.boundaries]


def images(*shape):
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def test_norms_residuals_and_activations_join_their_convolutions(tmp_path):
    path = block(tmp_path)
    assert operations(path, **SIZES) == ["Map", "Conv", "Conv", "Map"]
    model = tunebench.load(path, backend="cpu", dimensions=SIZES)
    assert error_against_onnx_runtime(model, path, images(3, 8, 5, 6)) < 1e-5


def test_an_elementwise_chain_is_one_kernel(tmp_path):
    text = """(float[batch, 6, 8] x, float[batch, 8, 1] g) => (float[batch, 6, 8] y) {
        t = Transpose <perm = [0, 2, 1]> (x)
        a = Mul(t, g)
        s = Sigmoid(a)
        b = Mul(a, s)
        m = Max(b, floor)
        y = Transpose <perm = [0, 2, 1]> (m)
    }"""
    path = save(tmp_path / "chain.onnx", text, floor=(6,))
    assert operations(path) == ["Map"]
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, random_inputs(path, 3)) < 1e-6


def test_several_inputs_and_outputs_at_lengths_whose_constants_differ(tmp_path):
    path = positions(tmp_path)
    model = tunebench.load(path, backend="cpu")
    for length in (128, 7, 9, 128):
        inputs = {"ids": np.arange(-length, length).reshape(2, -1), "gain": np.float32([[1], [2]])}
        assert error_against_onnx_runtime(model, path, inputs) < 1e-6
    with pytest.raises(InputError, match=r"ids holds values from 200 to 200.* -200 to 199"):
        model(np.full((1, 128), 200), [[1.0]])
    with pytest.raises(InputError, match="several outputs"):
        model(**inputs, out=np.empty((2, 8), np.float32))


@needs_the_emulator
def test_each_size_has_its_own_constants_on_a_gpu(tmp_path):
    path, gpu = positions(tmp_path), EmulatedGpu()
    model = Model([LoadedPlan(open_network(str(path)), OpenBackends(gpu, ["cuda"]), "fp32")])
    for length in (5, 3):
        inputs = {"ids": np.arange(length)[None], "gain": np.float32([[1]])}
        assert error_against_onnx_runtime(model, path, inputs) < 1e-6


@needs_the_emulator
def test_a_mask_beyond_fp16_is_kept_and_checked(tmp_path):
    text = """(float[batch, 9] x, bool[batch, 9] hidden) => (float[batch, 9] y) {
        scores = Where(hidden, lowest, x)
        y = Softmax(scores)
    }"""
    for lowest in (-np.inf, -3e38):
        path = save(tmp_path / "mask.onnx", text, lowest=np.float32(lowest))
        masking, _ = open_network(str(path)).graph().boundaries
        assert masking.output.element == "float32"
        assert_all_right(faults(CudaBackend(EmulatedGpu()), masking, 2, "fp16"))


@pytest.mark.parametrize(
    "body",
    [
        "mean = ReduceMean(x, zero) y = Sub(x, mean)",
        "y = Softmax <axis = 0> (x)",
        "y = Transpose(x)",
    ],
)
def test_a_model_that_mixes_its_rows_gets_them_all_at_once(tmp_path, body):
    path = save(tmp_path / "m.onnx", f"(float[n, 4] x) => (float[] y) {{ {body} }}", zero=[0])
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, images(3, 4)) < 1e-6
    assert open_network(str(path)).complete(Workload()).label == "n=1"


def test_a_fixed_batch_is_one_item(tmp_path):
    text = "(float[2, 4] x) => (float[2, 4] y) { y = Softmax <axis = 0> (x) }"
    model, (x,) = (
        tunebench.load(save(tmp_path / "m.onnx", text), backend="cpu"),
        images(4, 4).values(),
    )
    np.testing.assert_array_equal(model(x), np.concatenate([model(x[:2]), model(x[2:])]))
    with pytest.raises(InputError, match="a multiple of 2"):
        model(x[:3])


def test_open_dimensions_are_named_with_their_flags(tmp_path):
    with pytest.raises(ConfigError, match="--dimension height=SIZE --dimension width=SIZE"):
        tunebench.load(block(tmp_path), backend="cpu")
    with pytest.raises(ConfigError, match="Did you mean 'height'"):
        tunebench.load(block(tmp_path), backend="cpu", dimensions={"hieght": 4})
    network = open_network(str(positions(tmp_path)))
    assert network.complete(Workload(sequence_length=16)).label == "tokens=16"
    with pytest.raises(ConfigError, match="no image_size"):
        network.complete(Workload(image_size=(8, 8)))


def test_all_that_is_not_implemented_is_named_at_once(tmp_path):
    text = """(float[batch, 4, 4] x) => (float[] y) {
        a = Det(x)
        b = RandomUniformLike(a)
        r = Unsqueeze(x, one)
        s = Resize <mode = "area"> (r, , scales)
        m = ReduceMean <keepdims = 0> (s, axes)
        y = Add(b, m)
    }"""
    path = save(tmp_path / "m.onnx", text, one=[1], axes=[1, 2, 3], scales=np.float32([1, 1, 2, 2]))
    with pytest.raises(
        UnknownArchitectureError, match="Det; RandomUniformLike; Resize with mode=area"
    ):
        tunebench.load(path, backend="cpu")
    done = cli("inspect", path)
    assert (done.returncode, "Traceback" in done.stderr, "Det" in done.stderr) == (2, False, True)


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    weight = np.ones((8, 8, 3, 3), np.float32)
    weight[1, 2, 0, 0] = np.nan
    with pytest.raises(NonFiniteError, match=r"weight holds nan"):
        tunebench.load(block(tmp_path, w=weight), backend="cpu", dimensions=SIZES)


def test_external_data_is_read_and_belongs_to_the_identity(tmp_path):
    path = block(tmp_path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    model = tunebench.load(path, backend="cpu", dimensions=SIZES)
    assert error_against_onnx_runtime(model, path, images(1, 8, 5, 6)) < 1e-5
    before, data = open_network(str(path)).checkpoint.identity, tmp_path / "w.bin"
    data.write_bytes(bytes(4) + data.read_bytes()[4:])
    assert open_network(str(path)).checkpoint.identity != before


@pytest.mark.slow
def test_it_is_tuned_and_its_plan_knows_the_sizes(tmp_path):
    path = positions(tmp_path)
    entry = {"id": "m", "source": str(path), "dimensions": {"tokens": 12}}
    tune(tmp_path, models=[entry], batches=[2])
    assert set(timings(tmp_path).select("workload", "status").rows()) == {("tokens=12", "ok")}
    model = tunebench.load(path, tmp_path / "results", strict=True)
    inputs = {"ids": np.arange(24).reshape(2, 12), "gain": np.float32([[1], [2]])}
    assert model.tuned_batches == (2,)
    assert error_against_onnx_runtime(model, path, inputs) < 1e-6


@pytest.mark.parametrize(
    ("heading", "operators"),
    [("## Operators", OPERATORS), ("### ONNX Runtime's operators", microsoft.OPERATORS)],
)
def test_the_manual_lists_the_operators(heading, operators):
    section = (ROOT / "docs/onnx.md").read_text().partition(heading)[2]
    rows = section.partition("---|\n")[2].partition("\n\n")[0].splitlines()
    listed = [name for row in rows for name in re.findall(r"\b[A-Z]\w+", row.split("|")[2])]
    assert sorted(listed) == sorted(name.rpartition(".")[2] for name in operators)
