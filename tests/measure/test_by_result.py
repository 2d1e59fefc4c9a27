"""A near tie that flips is no fault, and any other wrong integer is one."""

import numpy as np
import onnxruntime
import pytest
from support.boundaries import top_k
from support.onnx_models import save
from support.tiny import timings, tune

import tunebench
from tunebench.devices.cpu import Cpu
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.ir.precision import PRECISIONS, numpy_type
from tunebench.ir.reference import exact_boundary, exact_model
from tunebench.ir.results import decoded, encoded
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle

BODY = "a = Conv(x, w) b = Relu(a) h = Conv(b, v)"
HEADS = {
    "argmax": ("y", "y = ArgMax<axis=1, keepdims=0>(h)"),
    "detections": (
        "y, scores, boxes",
        """f = Flatten(h) s = Sigmoid(f) scores, at = TopK(s, k) y = Mod(at, classes)
        g = Flatten(a) boxes = GatherElements<axis=1>(g, at)""",
    ),
    "bytes and a mask": (
        "y, mask",
        "s = Sigmoid(h) t = Mul(s, top) y = Cast<to=2>(t) mask = Greater(s, half)",
    ),
    "a count beside floats": (
        "y, h",
        "s = Less(h, a) t = Cast<to=7>(s) u = ReduceSum(t, last) y = Mul(u, prime)",
    ),
}


def model_with(head, folder):
    outputs, nodes = HEADS[head]
    text = f"(float[N, 3, 64, 64] x) => ({outputs}) {{ {BODY} {nodes} }}"
    rng = np.random.default_rng(0)
    w, v = (rng.standard_normal((8, n, 1, 1), np.float32) / n for n in (3, 8))
    numbers = {"top": np.float32(255), "half": np.float32(0.5), "prime": 1099511628211}
    return save(folder / "m.onnx", text, w=w, v=v, k=[300], classes=7, last=[-1], **numbers)


def verdict(oracle, math, output, limit=None):
    case = Case(oracle, Cpu(), 3, math, limit or PRECISIONS[math].model_error)
    values = np.ascontiguousarray(output, np.float32)
    deviation = case.deviation_of(lambda: case.device.write(case.output, values))
    return case.fault(deviation), deviation


def rounded_run(graph, oracle, math):
    """What a faultless plan gives, which stores each tensor in this precision."""

    def compute(boundary, inputs):
        element = numpy_type(boundary.output.layout(1, math).element)
        return exact_boundary(boundary, inputs).astype(element)

    inputs = [np.stack(each) for each in zip(*oracle.examples(3, math).inputs, strict=True)]
    return exact_model(graph, inputs, compute)


@pytest.mark.parametrize("math", ["fp16", "bf16"])
@pytest.mark.parametrize("head", HEADS)
def test_rounding_flips_near_ties_and_passes(head, math, tmp_path):
    graph = open_network(str(model_with(head, tmp_path))).graph()
    output = rounded_run(graph, oracle := Oracle.of_model(graph), math)
    found, wanted = (
        decoded(graph.results, y)[0] for y in (output, oracle.examples(3, math).answers)
    )
    assert (found != wanted).any()
    fault, deviation = verdict(oracle, math, output)
    assert fault is None
    assert deviation.overall >= deviation.relative


@pytest.mark.parametrize("math", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("head", "name"),
    [
        *((head, "y") for head in HEADS if head != "detections"),
        ("detections", "scores"),
        ("bytes and a mask", "mask"),
        ("a count beside floats", "h"),
    ],
)
def test_one_result_that_is_wrong_fails(head, name, math, tmp_path):
    graph = open_network(str(model_with(head, tmp_path))).graph()
    oracle = Oracle.of_model(graph)
    arrays = decoded(graph.results, rounded_run(graph, oracle, math))
    assert verdict(oracle, math, encoded(graph.results, arrays, 3))[0] is None
    place = [each.name for each in graph.results].index(name)
    arrays[place] = np.flip(arrays[place], 2) if name != "scores" else arrays[place] * 1.05
    assert verdict(oracle, math, encoded(graph.results, arrays, 3))[0]


def test_the_last_bit_of_one_large_integer_counts(tmp_path):
    text = "(int64[N, 64] x) => (y) { a = Add(x, prime) y = Mul(a, prime) }"
    graph = open_network(str(save(tmp_path / "m.onnx", text, prime=1099511628211))).graph()
    oracle = Oracle.of_model(graph)
    (y,) = decoded(graph.results, oracle.examples(3, "fp16").answers)
    y[1, 5] ^= 1
    assert "1 of its integers differ" in verdict(oracle, "fp16", encoded(graph.results, [y], 3))[0]


def test_a_ranking_that_is_off_by_one_row_fails_its_own_check():
    oracle = Oracle.of_boundary(top_k(ops.TopK(300), (50_000, 1)))
    rows, limit = oracle.examples(3, "fp16").answers.copy(), PRECISIONS["fp16"].boundary_error
    assert verdict(oracle, "fp16", rows, limit)[0] is None
    rows[2, 150] += 1
    assert verdict(oracle, "fp16", rows, limit)[0]


@pytest.mark.slow
def test_a_tune_passes_our_plans_and_onnx_runtime(tmp_path):
    paths = {}
    for number, head in enumerate(["detections", "a count beside floats"]):
        (folder := tmp_path / f"m{number}").mkdir()
        paths[folder.name] = str(model_with(head, folder))
    models = [{"id": name, "source": path} for name, path in paths.items()]
    tune(tmp_path, models=models, backends=["cpu", "onnxruntime"], batches=[2])
    rows = timings(tmp_path)
    assert set(rows["status"]) == {"ok"}
    assert set(rows["backend"]) == {"cpu", "onnxruntime", "plan"}
    x = np.random.default_rng(1).standard_normal((2, 3, 64, 64), np.float32)
    found = tunebench.load(paths["m1"], tmp_path / "results", backend="cpu", strict=True)(x)
    wanted = onnxruntime.InferenceSession(paths["m1"]).run(["y"], {"x": x})[0]
    np.testing.assert_array_equal(found["y"], wanted, strict=True)
