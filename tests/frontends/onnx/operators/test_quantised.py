"""Files from ONNX Runtime's own quantisers, with ONNX Runtime as the judge."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import GraphOptimizationLevel
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from support.doubles.emulator import needs_the_emulator
from support.onnx_models import (
    check_boundaries,
    error_against_onnx_runtime,
    on_the_emulator,
    random_inputs,
    save,
)

import tunebench
from tunebench.errors import UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload

CLASSIFIER = """(float[N, 3, 12, 12] x) => (float[N, 10] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, stem, bias) b = Relu(a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <pads = [1, 1, 1, 1], group = 8> (c, depthwise) e = Add(c, d)
    f = Sigmoid(e) g = Mul(e, f) h = LeakyRelu <alpha = 0.2> (d) i = Concat <axis = 1> (g, h)
    j = Resize(i, "", twice) k = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (j)
    l = GlobalAveragePool(k) m = Flatten(l) n = MatMul(m, square)
    o = Gemm <transB = 1> (n, head, shift) y = Softmax(o)
}"""
ENCODER = """(int32[N, 6] ids, int32[N, 6] mask) => (float[N, 6, 16] y) {
    e, ends = com.microsoft.EmbedLayerNormalization(ids, "", table, places, "", gain, shift, mask)
    a = com.microsoft.Attention <num_heads = 2> (e, qkv, bias, ends)
    b = MatMul(a, square) c = Add(b, shift) d = Tanh(c) f = MatMul(d, square) g = MatMul(d, other)
    y = Add(f, g)
}"""
QDQ, OPERATORS = QuantFormat.QDQ, QuantFormat.QOperator
STATIC = {
    "QDQ": {"quant_format": QDQ},
    "QDQ by channel": {"quant_format": QDQ, "per_channel": True},
    "QDQ of 16 and 4 bits": {
        "quant_format": QDQ,
        "activation_type": QuantType.QUInt16,
        "weight_type": QuantType.QInt4,
    },
    "QDQ as com.microsoft": {"quant_format": QDQ, "extra_options": {"UseQDQContribOps": True}},
    "QOperator": {"quant_format": OPERATORS, "activation_type": QuantType.QUInt8},
    "QOperator by channel": {"quant_format": OPERATORS, "per_channel": True},
}


def scaled(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[-1]


def classifier(folder):
    weights = {"stem": scaled(8, 3, 3, 3), "bias": (8,), "depthwise": scaled(8, 1, 3, 3)}
    weights |= {"square": scaled(16, 16), "head": (10, 16), "shift": (10,)}
    return save(folder / "plain.onnx", CLASSIFIER, 17, twice=np.float32([1, 1, 2, 2]), **weights)


def encoder(folder):
    weights = {"table": (9, 16), "places": (6, 16), "gain": (16,), "shift": (16,), "bias": (48,)}
    weights |= {"qkv": scaled(16, 48), "square": scaled(16, 16), "other": (16, 16)}
    return save(folder / "plain.onnx", ENCODER, 17, **weights)


def statically(name, folder):
    plain = classifier(folder)
    batches = iter([random_inputs(plain, 8)])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(plain, folder / "m.onnx", reader, **STATIC[name])
    return folder / "m.onnx"


def dynamically(make, folder, **settings):
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(make(folder), folder / "m.onnx", extra_options=options, **settings)
    return folder / "m.onnx"


def at_level(level, saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saved)
    return options


def optimised(path):
    options = at_level(GraphOptimizationLevel.ORT_ENABLE_EXTENDED, path.with_stem("optimised"))
    onnxruntime.InferenceSession(str(path), options)
    return path.with_stem("optimised")


def error_of(model, path):
    inputs = random_inputs(path, 3)
    if "ids" in inputs:
        inputs = {"ids": np.int32(inputs["ids"]), "mask": np.tri(3, 6, 2, np.int32)}
    unfused = at_level(GraphOptimizationLevel.ORT_DISABLE_ALL)
    return error_against_onnx_runtime(model, path, inputs, options=unfused)


@pytest.mark.parametrize("name", STATIC)
def test_a_statically_quantised_file_keeps_rows_apart_and_can_be_tuned(name, tmp_path):
    path = statically(name, tmp_path)
    assert open_network(str(path)).graph().batched
    assert error_of(tunebench.load(path, backend="cpu"), path) < 1e-3
    check_boundaries(path)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("make", "settings"),
    [(classifier, {"weight_type": QuantType.QUInt8}), (encoder, {"per_channel": True})],
)
def test_a_dynamically_quantised_file_takes_its_rows_together(make, settings, fused, tmp_path):
    path = dynamically(make, tmp_path, **settings)
    path = optimised(path) if fused else path
    assert not open_network(str(path)).graph().batched
    assert error_of(tunebench.load(path, backend="cpu"), path) < 1e-3
    check_boundaries(path)


@pytest.mark.slow
@needs_the_emulator
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_quantised_file_is_right_on_our_kernels_in_fp16(dynamic, tmp_path):
    if dynamic:
        path = dynamically(classifier, tmp_path, weight_type=QuantType.QUInt8)
    else:
        path = statically("QOperator", tmp_path)
    assert error_of(on_the_emulator(path, "fp16"), path) < 2e-2
    check_boundaries(path, "fp16")


@pytest.mark.parametrize("scale", [0.1, 0.01, 0.002])
def test_a_value_on_the_edge_between_two_steps_does_not_fail_a_boundary(scale, tmp_path):
    """In float32 these quotients round to a half, and in float64 they do not."""
    text = """(float[N, 999] x) => (float[] y) {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }"""
    check_boundaries(save(tmp_path / "m.onnx", text, 21, s=np.float32(scale), z=np.int16(0)))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["", ", zeros"])
def test_weights_in_blocks_of_a_few_bits(bits, zeros, tmp_path):
    text = f"""(int64[N, 5] ids) => (float[] y) {{
        x = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 16>
            (table, ids, scales {zeros})
        y = com.microsoft.MatMulNBits <K = 48, N = 7, bits = {bits}, block_size = 16>
            (x, blocks, scales {zeros})
    }}"""
    rng = np.random.default_rng(0)
    table, points = (rng.integers(0, 256, (7, n), np.uint8) for n in (6 * bits, -(-3 * bits // 8)))
    weights = {"table": table, "blocks": table.reshape(7, 3, -1), "zeros": points, "scales": (7, 3)}
    path = save(tmp_path / "m.onnx", text, **weights)
    assert open_network(str(path)).graph().batched
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, random_inputs(path, 3)) < 1e-5


@pytest.mark.parametrize(
    "math", [None, pytest.param("fp16", marks=[pytest.mark.slow, needs_the_emulator])]
)
def test_sums_of_bytes_are_exact_past_2_to_the_24(math, tmp_path):
    text = """(uint8[N, 600, 2, 2] x) => (int32[] y, int32[] z) {
        y = ConvInteger(x, filters) rows = Flatten(x) z = MatMulInteger(rows, weight)
    }"""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(200, 256, (n, 600, 2, 2), np.uint8) for n in (2, 8))
    path = save(tmp_path / "m.onnx", text, filters=w[..., :1], weight=w.reshape(8, -1).T)
    found = (on_the_emulator(path, math) if math else tunebench.load(path, backend="cpu"))(x)
    x, w = x.astype(np.int32), w.astype(np.int32)
    np.testing.assert_array_equal(found["z"], np.einsum("nchw,mchw->nm", x, w), strict=True)
    np.testing.assert_array_equal(found["y"][:, :, 0], np.einsum("nchw,mch->nmw", x, w[..., 0]))


def test_a_sum_that_cannot_be_split_is_declined(tmp_path):
    text = "(uint8[N, 1, 400] x) => (int32[] y) { y = ConvInteger(x, w) }"
    path = save(tmp_path / "m.onnx", text, w=np.full((1, 1, 400), 255, np.uint8))
    with pytest.raises(UnknownArchitectureError, match="ConvInteger with sums that may pass"):
        open_network(str(path)).unchecked_graph(Workload())


@pytest.mark.slow
@needs_the_emulator
def test_a_product_of_scales_may_be_too_small_for_fp16(tmp_path):
    text = """(float[N, 64] x) => (float[] y) {
        q, s, z = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, z)
        both = Mul(s, of_w) real = Cast <to = 1> (sums) y = Mul(real, both)
    }"""
    w = np.random.default_rng(0).integers(0, 256, (64, 8), np.uint8)
    path = save(tmp_path / "m.onnx", text, w=w, of_w=np.float32(1e-6))
    assert error_of(on_the_emulator(path, "fp16"), path) < 2e-2


def test_weights_may_be_quantised_in_the_graph_as_after_training_with_it(tmp_path):
    text = """(float[N, 8] x) => (float[N, 4] y) { q = QuantizeLinear(w, step, zero)
        r = DequantizeLinear(q, step, zero) y = MatMul(x, r) }"""
    weights = {"w": (8, 4), "step": np.float32([0.01, 0.02, 0.03, 0.04]), "zero": np.int8([0] * 4)}
    model = tunebench.load(path := save(tmp_path / "m.onnx", text, **weights), backend="cpu")
    assert not open_network(str(path)).graph().unsupported
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    assert error_against_onnx_runtime(model, path, random_inputs(path, 3), options=options) < 1e-6
