"""A damaged ONNX file is refused by name, or else computes what ONNX Runtime computes."""

import random
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import parser
from support.damaged_onnx import HEADER, TEXTS, damaged, small_model
from support.resources import refused
from support.saved import onnx_with_external_data

import tunebench
from tunebench import TunebenchError, errors
from tunebench.frontends import open_network

BIAS = np.arange(4, dtype=np.float32)


def outputs_of(path):
    """Its inputs, which are random, and its outputs."""
    graph, rng = open_network(str(path)).graph(), np.random.default_rng(0)
    shapes = [(port.rows * (1 + graph.batched), *port.shape) for port in graph.inputs]
    inputs = [
        rng.integers(0, 9, shape) if "int" in port.tensor.element else rng.random(shape, np.float32)
        for port, shape in zip(graph.inputs, shapes, strict=True)
    ]
    outputs = tunebench.load(path, backend="cpu")(*inputs)
    return inputs, list(outputs.values()) if isinstance(outputs, dict) else [outputs]


def onnxruntimes_outputs(content, inputs):
    """None where it refuses the file, which it also does for flaws that change no result."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with suppress(Exception):
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        names = (each.name for each in session.get_inputs())
        wanted = list(dict.fromkeys(each.name for each in session.get_outputs()))
        return session.run(wanted, dict(zip(names, inputs, strict=True)))
    return None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TEXTS)
def test_a_model_with_a_value_changed(tmp_path, name):
    model, path, compared = small_model(name), tmp_path / "model.onnx", 0
    for seed in range(200):
        path.write_bytes(content := damaged(model, random.Random(seed)))
        try:
            inputs, ours = outputs_of(path)
        except TunebenchError:
            continue
        theirs = onnxruntimes_outputs(content, inputs)
        if theirs and all(np.isfinite(y).all() for y in ours + theirs):
            assert [y.shape for y in ours] == [y.shape for y in theirs], seed
            assert all(map(partial(np.allclose, rtol=1e-3, atol=1e-4), ours, theirs)), seed
            compared += 1
    assert compared > 10


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TEXTS)
def test_a_model_with_a_byte_changed_or_cut_short(tmp_path, name):
    whole, path, rng = small_model(name).SerializeToString(), tmp_path / "a.onnx", random.Random(0)
    for at in rng.sample(range(1200), 100):
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        with suppress(TunebenchError):
            outputs_of(path)
    for length in (*range(20), *range(20, len(whole), 37), *range(len(whole) - 8, len(whole))):
        path.write_bytes(whole[:length])
        with pytest.raises(errors.WeightsFileError, match=r"cut short|empty"):
            open_network(str(path))


def edited(tmp_path, monkeypatch, name, old, new):
    assert old in TEXTS[name]
    monkeypatch.setitem(TEXTS, name, TEXTS[name].replace(old, new))
    onnx.save(small_model(name), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("vision", '"nearest"', '"area"', "Resize with mode=area"),
        ("vision", "c = Relu(b)", "c = Relu(b) c = Neg(b)", "c is written twice"),
        ("vision", "kernel_shape = [3, 3]", "kernel_shape = [1099511627776, 3]", "the limit is"),
        ("vision", "Conv<pads = [1, 1, 1, 1]", 'Conv<auto_pad = "SAME"', "SAME"),
        ("vision", "c = Relu(b)", "c = Relu(f)", "its nodes form a cycle"),
        ("text", '"forward"', '"backward"', "its direction is 'backward'"),
        ("text", "[1, 0, 2]>(m)", "[1, 0, 2]>(p)", "its weights do not fit its input"),
        ("text", "keepdims = 0", "keepdims = 2", "keepdims is 2"),
    ],
)
def test_what_the_standard_forbids_is_named(tmp_path, monkeypatch, name, old, new, message):
    with pytest.raises(TunebenchError, match=message) as refusal:
        outputs_of(edited(tmp_path, monkeypatch, name, old, new))
    assert refusal.value.exit_status == 2


def written(folder, text):
    header = HEADER.replace('"" : 18', '"" : 18, "own" : 1')
    model = parser.parse_model(f"{header} g (float[1, 4] x) => (float[1, 4] y) {text}")
    onnx.save(model, folder / "model.onnx")
    return str(folder)


@pytest.mark.parametrize(
    ("constants", "node"),
    [
        ("int64[2] a = {60000, 60000}", "ConstantOfShape(a)"),
        ("int32 a = {0}, int32 b = {2000000000}, int32 c = {1}", "Range(a, b, c)"),
        ("int64[1] a = {1}, int32 b = {2000000000}, float[2] c = {0, 1}", "OneHot(a, b, c)"),
    ],
)
def test_a_small_file_cannot_ask_for_gigabytes(tmp_path, constants, node):
    source = written(tmp_path, f"<{constants}> {{ big = {node} y = Relu(x) }}")
    with refused("tensor big has [0-9,]+ elements"):
        open_network(source).graph()


def test_functions_that_would_unfold_into_too_many_nodes(tmp_path):
    head = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    functions = [f"{head} f0 (a) => (c) {{ c = Relu(a) }}"]
    functions += [
        f"{head} f{n + 1} (a) => (c) {{ b = own.f{n}(a) c = own.f{n}(b) }}" for n in range(40)
    ]
    source = written(tmp_path, " ".join(["{ y = own.f40(x) }", *functions]))
    with refused("1,099,511,627,776 nodes"):
        open_network(source)


@pytest.mark.parametrize("location", ["../w.data", "{outside}", "link", "in/../../w.data"])
def test_external_data_outside_the_folder_is_never_read(tmp_path, location):
    outside, path = tmp_path / "w.data", tmp_path / "net/model.onnx"
    (path.parent / "in").mkdir(parents=True)
    outside.write_bytes(BIAS.tobytes())
    path.with_name("link").symlink_to(outside)
    path.write_bytes(onnx_with_external_data(location.format(outside=outside)))
    with pytest.raises(errors.WeightsFileError, match="not inside the model's folder"):
        open_network(str(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "it is empty"),
        (bytes(15), "is cut short: tensor b ends at byte 16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
)
def test_external_data_that_did_not_arrive_is_named(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(onnx_with_external_data("w.data"))
    if content is not None:
        (tmp_path / "w.data").write_bytes(content)
    with pytest.raises(errors.SourceError, match=f"w.data .*{message}"):
        outputs_of(tmp_path)


def test_external_data_is_read_through_the_links_of_the_hubs_cache(tmp_path):
    blobs, snapshot = (tmp_path / "models--a--b" / each for each in ("blobs", "snapshots/c/onnx"))
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    files = {"model.onnx": onnx_with_external_data("w.data"), "w.data": BIAS.tobytes()}
    for number, (name, content) in enumerate(files.items()):
        (blobs / str(number)).write_bytes(content)
        (snapshot / name).symlink_to(f"../../../blobs/{number}")
    (x,), (y,) = outputs_of(snapshot.parent)
    assert np.array_equal(y, x + BIAS)
