"""ONNX Runtime's own operators, with ONNX Runtime as the judge."""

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
from tunebench.errors import SizeMismatchError, UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload

INPUTS = "float[N, 5, 16] x, float[N, 5, 16] z, int32[N, 5] ids, int32[N, 5] mask"
WEIGHTS = {"w": (16, 16), "qkv": (16, 48), "b": (16,), "c": (16,), "b3": (48,), "table": (9, 16)}
WEIGHTS |= {"filters": (5, 5, 3), "b5": (5,), "cos": (9, 4), "sin": (9, 4), "added": (1, 2, 5, 5)}
WEIGHTS |= {"heads": [0, 2, 5, 8], "caches": [0, 2, 2, 5, 4], "rows": [-1, 16], "one": [1]}
WEIGHTS |= {"flat": [0, -1], "wide": (80, 7), "row": (1, 5, 16)}
EMBEDDED = "e, ends, sum = @EmbedLayerNormalization(ids, mask, table, table, table, b, c, mask) "
FUSED = {
    "Gelu": "y = @Gelu(x)",
    "BiasGelu": "y = @BiasGelu(x, b)",
    "FastGelu": "a = @FastGelu(x, b) y = @FastGelu(a)",
    "QuickGelu": "a = @QuickGelu(x) y = @QuickGelu<alpha=1.0>(a)",
    "FusedConv": 'y = @FusedConv<activation="Clip", activation_params=[-1.0, 2.0], pads=[1, 1]>'
    "(x, filters, b5, z)",
    "FusedGemm": 'a = Reshape(x, flat) y = @FusedGemm<activation="LeakyRelu", '
    "activation_alpha=0.3, alpha=0.5>(a, wide)",
    "FusedMatMul": "y = @FusedMatMul<alpha=0.3, transB=1>(x, z)",
    "FusedMatMul of moved batches": "a = Transpose<perm=[1, 0, 2]>(x) d = Transpose<perm=[1, 0, 2]>"
    "(z) y = @FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(a, d)",
    "SkipLayerNormalization": 'a, "", "", s = @SkipLayerNormalization(x, z, b, c, b) y = Mul(a, s)',
    "a skip that all rows share": "y = @SkipLayerNormalization<epsilon=0.5>(x, row, b)",
    "SkipSimplified": 'a, "", "", s = @SkipSimplifiedLayerNormalization(x, z, b, c) y = Mul(a, s)',
    "SimplifiedLayerNormalization": "y = SimplifiedLayerNormalization<epsilon=0.1>(x, b)",
    "LayerNormalization before ONNX had it": "y = LayerNormalization(x, b, c)",
    "EmbedLayerNormalization": EMBEDDED + "y = Mul(e, sum)",
    "Attention": "y = @Attention<num_heads=2>(x, qkv, b3, mask)",
    "Attention up to each end": EMBEDDED + "y = @Attention<num_heads=2>(e, qkv, b3, ends)",
    "Attention with a bias": "y = @Attention<num_heads=2, scale=0.1, qkv_hidden_sizes=[8, 8, 32]>"
    '(x, qkv, b3, "", "", added)',
    "Attention with a past": "a = Concat<axis=1>(x, z) k = Reshape(x, heads) v = Reshape(z, heads) "
    "d = Unsqueeze(k, one) e = Unsqueeze(v, one) f = Concat<axis=1>(d, e) "
    "past = Transpose<perm=[1, 0, 2, 3, 4]>(f) "
    'g, present = @Attention<num_heads=2, unidirectional=1>(a, qkv, b3, "", past) '
    "h = Transpose<perm=[1, 0, 2, 3, 4]>(present) i = Reshape(h, flat) j = Reshape(g, flat) "
    "y = Concat<axis=1>(i, j)",
    "MultiHeadAttention": "y = @MultiHeadAttention<num_heads=2>(x, z, z, b3, mask, added)",
    "cross-attention": "k = Reshape(z, heads) y = @MultiHeadAttention<num_heads=2>(x, k, k)",
    "MultiHeadAttention with a past": "k = Reshape(z, heads) y, keys, values = "
    '@MultiHeadAttention<num_heads=2, unidirectional=1>(x, z, x, b3, "", "", k, k)',
    "RotaryEmbedding": "at = Cast<to=7>(ids) y = @RotaryEmbedding(x, at, cos, sin)",
    "RotaryEmbedding from a start": "y = @RotaryEmbedding<interleaved=1, num_heads=1, "
    "rotary_embedding_dim=8>(x, one, cos, sin)",
}


def model_of(body, folder, **weights):
    text = f"({INPUTS}) => (float[] y) {{ {body.replace('@', 'com.microsoft.')} }}"
    return save(folder / "model.onnx", text, 14, **WEIGHTS, **weights)


def inputs_for(path):
    mask = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 1]])
    ids = np.arange(15, dtype=np.int32).reshape(3, 5) % 9
    return random_inputs(path, 3) | {"ids": ids, "mask": mask}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_operator_keeps_rows_apart_and_matches_onnx_runtime(name, tmp_path):
    path = model_of(FUSED[name], tmp_path)
    assert open_network(str(path)).graph().batched
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, inputs_for(path)) < 1e-5
    check_boundaries(path)


@pytest.mark.slow
@needs_the_emulator
def test_our_kernels_take_a_mask_that_is_computed_from_lengths(tmp_path):
    path = model_of(FUSED["Attention up to each end"], tmp_path)
    assert error_against_onnx_runtime(on_the_emulator(path, "fp32"), path, inputs_for(path)) < 1e-5
    check_boundaries(path, "fp32")


@pytest.mark.parametrize("name", ["Attention", "Attention up to each end"])
def test_attention_with_a_padding_mask_reaches_the_fused_operation(name, tmp_path):
    graph = open_network(str(model_of(FUSED[name], tmp_path))).graph()
    assert "Attention" in [type(each.op).__name__ for each in graph.boundaries]


def test_an_option_that_is_not_implemented_is_named(tmp_path):
    path = model_of("y = @Attention<num_heads=2, do_rotary=1>(x, qkv, b3)", tmp_path)
    with pytest.raises(UnknownArchitectureError, match=r"com\.microsoft\.Attention with do_rotary"):
        open_network(str(path)).unchecked_graph(Workload())


@pytest.mark.parametrize("body", ['y = @BiasGelu(x, "")', "y = @Attention(x, qkv)", "y = @Gelu()"])
def test_a_node_that_lacks_an_argument_is_refused(body, tmp_path):
    with pytest.raises(SizeMismatchError, match="cannot take inputs"):
        open_network(str(model_of(body, tmp_path))).graph()
