"""Small ONNX models from text, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from tunebench.backends.cpu import CpuBackend
from tunebench.backends.cuda import CudaBackend
from tunebench.devices.cpu import Cpu
from tunebench.frontends import open_network
from tunebench.ir.random_inputs import sample_item
from tunebench.runtime.model import Model
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan

EMULATED = pytest.mark.slow, needs_the_emulator
DETECTOR = """(float[N, 300, 8] x) => (float[K, 4] kept, int64[K, 3] chosen) {
    a = MatMul(x, to_boxes) boxes = Sigmoid(a)
    b = MatMul(x, to_scores) c = Sigmoid(b) scores = Transpose<perm = [0, 2, 1]>(c)
    chosen = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
    places = Gather<axis = 1>(chosen, image_and_box) kept = GatherND(boxes, places) }"""


def save(path, text, opset=18, **weights):
    """A weight is an array, or the shape of a random one."""
    opsets = f'"" : {opset}' + ', "com.microsoft" : 1' * ("com.microsoft" in text)
    model = parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> model {text}")
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        values = rng.standard_normal(given, np.float32) if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, path)
    return path


def save_detector(folder, text=DETECTOR, most=5, least=0.5):
    limits = {"most": np.int64([most]), "overlap": np.float32([0.5]), "least": np.float32([least])}
    weights = {"to_boxes": (8, 4), "to_scores": (8, 3), "image_and_box": np.int64([0, 2])}
    return save(folder / "detector.onnx", text, **limits, **weights)


def random_inputs(source, items):
    rng = np.random.default_rng(items)
    return {
        port.tensor.name: np.concatenate([sample_item(port.tensor, rng) for _ in range(items)])
        for port in open_network(str(source)).graph().inputs
    }


def error_against_onnx_runtime(model, path, inputs, packed=False, options=None):
    """The worst relative error among the outputs. A `packed` one has zeros at its padding."""
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    found, wanted = model(**inputs), session.run(None, inputs)
    if packed:
        wanted = [y * inputs["attention_mask"][..., None] for y in wanted]
    if isinstance(found, dict):
        assert list(found) == [output.name for output in session.get_outputs()]
    pairs = list(zip(found.values() if isinstance(found, dict) else [found], wanted, strict=True))
    assert all(ours.shape == theirs.shape for ours, theirs in pairs)
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


def on_the_emulator(path, math):
    return Model([LoadedPlan(open_network(str(path)), OpenBackends(EmulatedGpu(), ["cuda"]), math)])


def check_boundaries(path, math=None):
    """As a tune checks each default candidate: on `cpu`, or with a `math` on the emulator."""
    backend = CudaBackend(EmulatedGpu()) if math else CpuBackend(Cpu())
    for boundary in open_network(str(path)).graph().boundaries:
        assert_all_right(faults(backend, boundary, 2, math or "fp32", lambda each: [next(each)]))
