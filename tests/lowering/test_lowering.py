"""One lowering serves every front end."""

from dataclasses import replace

import numpy as np
import pytest
from support.onnx_models import (
    EMULATED,
    error_against_onnx_runtime,
    on_the_emulator,
    random_inputs,
    save,
)
from support.saved import BERT_CONFIG, bert_tensors, save_folder
from support.tiny import RESNET_CONFIG, tiny_tensors
from support.tiny_decoder import decoder_tensors, write_decoder

import tunebench
from tunebench.frontends import open_network
from tunebench.frontends.architectures.layers import Layers, side_by_side
from tunebench.frontends.checkpoints.checkpoint import SeededCheckpoint
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.graph import Tensor
from tunebench.ir.reference import exact_model
from tunebench.ir.values import Apply, Computed, in_order
from tunebench.lowering import lower

FUSING = ops.Conv, ops.Linear, ops.Attention, ops.LayerNorm


def fused_of(source):
    return [b for b in open_network(str(source)).graph().boundaries if isinstance(b.op, FUSING)]


def assert_same_work(native, imported):
    assert [(b.op, len(b.inputs)) for b in native] == [(b.op, len(b.inputs)) for b in imported]
    for ours, theirs in zip(native, imported, strict=True):
        for name, values in ours.weights.items():
            np.testing.assert_allclose(values, theirs.weights[name], rtol=1e-5, atol=1e-6)


def as_initialisers(tensors, transposed=False):
    return {k.replace(".", "_"): x.T if transposed else x for k, x in tensors.items()}


def test_a_resnet_gets_the_same_operations_from_onnx(tmp_path):
    def conv_norm(y, x, conv, norm, pad, stride):
        statistics = ", ".join(
            f"{norm}_{n}" for n in ("weight", "bias", "running_mean", "running_var")
        )
        return f"""{y}_ = Conv <pads = {[pad] * 4}, strides = {[stride] * 2}> ({x}, {conv}_weight)
            {y} = BatchNormalization({y}_, {statistics})"""

    text = f"""(float[n, 3, 32, 32] x) => (float[n, 10] y) {{
        {conv_norm("a", "x", "conv1", "bn1", 3, 2)}
        b = Relu(a)
        c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
        {conv_norm("d", "c", "layer1_0_conv1", "layer1_0_bn1", 1, 1)}
        e = Relu(d)
        {conv_norm("f", "e", "layer1_0_conv2", "layer1_0_bn2", 1, 1)}
        g = Add(f, c) h = Relu(g) i = GlobalAveragePool(h) j = Flatten(i)
        y = Gemm <transB = 1> (j, fc_weight, fc_bias)
    }}"""
    native = fused_of(save_folder(tmp_path / "native", tiny_tensors(), RESNET_CONFIG))
    assert [(b.op.activation, len(b.inputs)) for b in native[:3]] == [
        ("relu", n) for n in (1, 1, 2)
    ]
    assert_same_work(
        native, fused_of(save(tmp_path / "m.onnx", text, **as_initialisers(tiny_tensors())))
    )


def test_an_encoder_layer_gets_the_same_operations_from_onnx(tmp_path):
    def linear(y, x, module):
        return f"{y}_ = MatMul({x}, {module}_weight) {y} = Add({y}_, {module}_bias)"

    def heads(y, module, order):
        split = f"{y}2 = Reshape({y}1, split) {y} = Transpose <perm = {order}> ({y}2)"
        return f"{linear(f'{y}1', 'x', f'attention_self_{module}')} {split}"

    def add_norm(y, x, residual, module):
        weights = f"{module}_LayerNorm_weight, {module}_LayerNorm_bias"
        return f"""{linear(f"{y}1", x, f"{module}_dense")} {y}2 = Add({y}1, {residual})
            {y} = LayerNormalization <epsilon = 0.25> ({y}2, {weights})"""

    text = f"""(float[1, 5, 16] x, int64[1, 5] mask) => (float[1, 5, 16] y) {{
        {heads("q", "query", [0, 2, 1, 3])}
        {heads("k", "key", [0, 2, 3, 1])}
        {heads("v", "value", [0, 2, 1, 3])}
        a = MatMul(q, k) b = Div(a, root) shown = Cast <to = 9> (mask) c = Where(shown, b, hidden)
        d = Softmax(c) e = MatMul(d, v) f = Transpose <perm = [0, 2, 1, 3]> (e) g = Reshape(f, join)
        {add_norm("h", "g", "x", "attention_output")}
        {linear("i", "h", "intermediate_dense")} j = Gelu(i)
        {add_norm("y", "j", "h", "output")}
    }}"""
    rng = np.random.default_rng(0)
    tensors = {  # Twice as wide, for heads of a size that the kernels take.
        name: rng.standard_normal([16 if n == 8 else n for n in x.shape], np.float32)
        for name, x in bert_tensors().items()
    }
    layer = {k.removeprefix("encoder.layer.0."): x for k, x in tensors.items() if "layer." in k}
    constants = {"split": [1, 5, 2, 8], "join": [1, 5, 16]}
    constants |= {"root": np.float32(8**0.5), "hidden": np.float32(-1e9)}
    imported = save(tmp_path / "m.onnx", text, 20, **as_initialisers(layer, True), **constants)
    config = BERT_CONFIG | {"hidden_size": 16, "layer_norm_eps": 0.25}
    native = fused_of(save_folder(tmp_path / "native", tensors, config))[1:]
    assert [b.op for b in native[:2]] == [ops.Linear(48), ops.Attention(2)]
    assert_same_work(native, fused_of(imported))


def test_a_decoders_rules_fit_onnx_too_and_are_held_back_for_its_stored_plans(tmp_path):
    text = """(float[1, 5, 64] x) => (float[1, 5, 96] y) {
        n = RMSNormalization <epsilon = 0.25> (x, post_attention_layernorm_weight)
        gate = MatMul(n, mlp_gate_proj_weight) up = MatMul(n, mlp_up_proj_weight)
        s = Sigmoid(gate) silu = Mul(gate, s) y = Mul(silu, up)
    }"""
    layer = {
        k.removeprefix("model.layers.0."): x for k, x in decoder_tensors().items() if ".0." in k
    }
    path = save(tmp_path / "m.onnx", text, 23, **as_initialisers(layer, True))
    earlier = open_network(str(path)).earlier.graph().boundaries
    assert [b.op for b in earlier if isinstance(b.op, FUSING)] == [ops.Linear(96)] * 2

    native = fused_of(write_decoder(tmp_path / "native", rms_norm_eps=0.25))[3]
    assert native.op == ops.Linear(96, eps=0.25, gated=True, biased=False)
    # ONNX's linears have a bias, here of zeros.
    assert_same_work([replace(native, op=replace(native.op, biased=True))], fused_of(path))


@pytest.mark.parametrize("math", [None, pytest.param("fp16", marks=EMULATED)])
@pytest.mark.parametrize(
    ("ending", "last"),
    [
        ("y = Identity(n)", ops.RmsNorm(0.25)),
        ("y = Add(n, x)", ops.RmsNorm(0.25)),
        ("y = MatMul(n, w)", ops.Linear(5, eps=0.25)),
        ("p = MatMul(n, w) y = Relu(p)", ops.Linear(5, "relu", eps=0.25)),
    ],
)
def test_an_rms_norm_is_found_as_transformers_spells_it(ending, last, math, tmp_path):
    text = f"""(float[batch, 3, 7] x) => (float[] y) {{
        a = Pow(x, two) b = ReduceMean(a, axes) c = Add(b, eps) d = Sqrt(c) e = Reciprocal(d)
        f = Mul(x, e) n = Mul(gain, f) {ending} }}"""
    numbers = {"two": np.float32(2), "eps": np.float32(0.25), "axes": [-1]}
    path = save(tmp_path / "m.onnx", text, gain=(7,), w=(7, 5), **numbers)
    boundaries = open_network(str(path)).graph().boundaries
    assert [b.op for b in boundaries if not isinstance(b.op, ops.Map)] == [last]
    model = on_the_emulator(path, math) if math else tunebench.load(path, backend="cpu")
    large = {"x": 1000 * random_inputs(path, 2)["x"]}  # Their squares are beyond fp16.
    assert error_against_onnx_runtime(model, path, large) < (3e-3 if math else 1e-5)


@pytest.mark.parametrize("math", [None, pytest.param("fp16", marks=EMULATED)])
def test_a_max_pool_joins_its_convolution_in_onnx_too(math, tmp_path):
    text = """(float[batch, 3, 4, 23] x) => (float[] y) { a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = Relu(a) y = MaxPool <kernel_shape = [1, 3], strides = [1, 3]> (b) }"""
    path = save(tmp_path / "m.onnx", text, w=(6, 3, 3, 3))
    assert [b.op.pool for b in fused_of(path)] == [3]
    model = on_the_emulator(path, math) if math else tunebench.load(path, backend="cpu")
    inputs = random_inputs(path, 2)
    assert error_against_onnx_runtime(model, path, inputs) < (3e-3 if math else 1e-5)


@pytest.mark.parametrize(
    "name", ["resnet18", "minilm", "vit-base", "smollm2", "segmentation", "embedding"]
)
def test_an_architecture_fuses_nothing_itself(name):
    network = open_network(f"builtin://{name}")
    plain = network.architecture.build(network.checkpoint, network.complete(Workload()))
    values = in_order(plain.output)
    assert any(isinstance(x, Apply) for x in values)
    for x in (
        x for x in values if isinstance(x, Computed) and isinstance(x.op, ops.Conv | ops.Linear)
    ):
        assert (x.op.activation, len(x.inputs), x.op.options - {"biased"}) == ("none", 1, set())
    assert not any(isinstance(b.op, ops.Map | ops.Activate) for b in lower(plain).boundaries)


def test_what_no_rule_fits_is_still_computed():
    layers = Layers(SeededCheckpoint("test", {}))
    x, scale = layers.input(Tensor("x", (3, 8))), layers.take("scale.weight", 8)
    graph = lower(layers.finish(side_by_side("y", x * scale, layers.linear("linear", 4, x))))
    given = np.random.default_rng(0).normal(size=(2, 3, 8))
    weight, bias = (
        np.asarray(layers.take("linear.weight", 4, 8)),
        np.asarray(layers.take("linear.bias", 4)),
    )
    wanted = np.concatenate([given * np.asarray(scale), given @ weight.T + bias], -1)
    np.testing.assert_allclose(exact_model(graph, [given]).reshape(wanted.shape), wanted, 1e-6)


@pytest.mark.parametrize(
    ("task", "size"),
    [
        ("auto", "prompt_tokens"),
        ("auto", "generated_tokens"),
        ("auto", "sequence_length"),
        ("features", "sequence_length"),
    ],
)
def test_a_resized_decoder_is_the_one_that_lowering_gives(tmp_path, task, size):
    def described(graph):
        wiring = [(b.op, b.inputs, b.output) for b in graph.boundaries]
        return wiring, graph.inputs, graph.output, graph.at_once and described(graph.at_once)

    network = open_network(str(write_decoder(tmp_path)), task=task)
    for workload in (Workload(**{size: length}) for length in (1, 7, 1, 64)):
        anew = lower(network.architecture.build(network.checkpoint, workload))
        assert described(network.graph(workload)) == described(anew)
