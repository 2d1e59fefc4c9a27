"""Opset 23's Attention and RotaryEmbedding in whole models, with ONNX Runtime as the judge."""

import numpy as np
import pytest
from support.doubles.emulator import needs_the_emulator
from support.onnx_models import (
    check_boundaries,
    error_against_onnx_runtime,
    on_the_emulator,
    random_inputs,
    save,
)

import tunebench
from tunebench.frontends import open_network
from tunebench.lowering.packing import packed

ON_THE_EMULATOR = pytest.mark.slow, needs_the_emulator
ENCODER = """(int64[batch, 6] input_ids, int64[batch, 6] attention_mask) => (float[] y) {
    x = Gather(table, input_ids)
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    kept = Cast <to = 9> (attention_mask)
    keys = Unsqueeze(kept, middle)
    boolean = Expand(keys, square)
    additive = Where(boolean, zero, lowest)
    a = Attention <q_num_heads = 2, kv_num_heads = 2, scale = 0.3> (q, k, v %s)
    y = MatMul(a, wq)
}"""
DECODER = """(float[batch, 4, 3, 8] q, float[batch, 2, 3, 8] k, float[batch, 2, 5, 8] past,
    int64[batch, 3] at) => (float[] y, float[] keys, float[] values) {
    turned = RotaryEmbedding <interleaved = 1, rotary_embedding_dim = 4> (q, cos, sin, at)
    y, keys, values = Attention <is_causal = 1, softcap = 2.0> (turned, k, k, bias, past, past)
}"""


@pytest.mark.parametrize("mask", ["", ", boolean", ", additive"])
def test_plain_self_attention_is_fused_and_a_padded_encoder_is_packed(mask, tmp_path):
    weights = {"table": (9, 16), **dict.fromkeys(("wq", "wk", "wv"), (16, 16))}
    weights |= {"zero": np.float32(0), "lowest": np.finfo(np.float32).min}
    path = save(tmp_path / "m.onnx", ENCODER % mask, 23, middle=[1, 2], square=[6, 6], **weights)
    graph = open_network(str(path)).graph()
    assert [type(each.op).__name__ for each in graph.boundaries][1:] == [
        *("Linear", "Attention", "Linear")
    ]
    assert graph.batched
    assert bool(packed(graph)) == bool(mask)
    inputs = {"input_ids": np.arange(12).reshape(2, 6) % 9, "attention_mask": np.tri(2, 6, 3, int)}
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, inputs, packed=bool(mask)) < 1e-5


def test_a_decoder_with_grouped_heads_and_a_past_keeps_its_rows_apart(tmp_path):
    path = save(tmp_path / "m.onnx", DECODER, 23, cos=(9, 2), sin=(9, 2), bias=(1, 4, 3, 8))
    assert open_network(str(path)).graph().batched
    inputs = random_inputs(path, 3) | {"at": np.arange(9).reshape(3, 3)}
    assert error_against_onnx_runtime(tunebench.load(path, backend="cpu"), path, inputs) < 1e-5


@pytest.mark.parametrize("math", [None, pytest.param("fp16", marks=ON_THE_EMULATOR)])
def test_a_query_that_sees_no_key_gives_zeros_and_its_boundaries_can_be_tuned(math, tmp_path):
    text = """(float[batch, 2, 3, 8] q, float[batch, 2, 3, 8] k, bool[batch, 1, 3, 3] shown) =>
        (float[] y) { y = Attention <is_causal = 1> (q, k, k, shown) }"""
    path = save(tmp_path / "m.onnx", text, 23)
    q, k, shown = random_inputs(path, 2).values()
    shown = np.broadcast_to([False, True, False], shown.shape)
    y = (on_the_emulator(path, math) if math else tunebench.load(path, backend="cpu"))(q, k, shown)
    np.testing.assert_array_equal(y[:, :, 0], 0)
    np.testing.assert_allclose(y[:, :, 1:], k[:, :, [1, 1]], rtol=1e-3)
    check_boundaries(path, math)
