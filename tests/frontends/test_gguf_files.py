"""GGUF files as sources, against llama.cpp itself and against the checkpoints they came from."""

import math

import gguf
import numpy as np
import pytest
from support.gguf_twin import (
    llama_cpp_logits,
    llama_quantize,
    needs_llama_cpp,
    unpacked_copy,
    write_gguf,
    write_seeded,
)
from support.tiny_decoder import CONFIG, decoder_tensors, token_ids, write_decoder

import tunebench
from tunebench import errors
from tunebench.frontends import open_network
from tunebench.frontends.checkpoints.generation_config import read_generation_config
from tunebench.frontends.network import Workload
from tunebench.ir import ops

IDS = token_ids(1, 12)


def logits(source, **options):
    return tunebench.load(source, backend="cpu", **options)(IDS)


def scaling(kind, **keys):
    return {f"{{}}.rope.scaling.{key}": x for key, x in {"type": kind, **keys}.items()}


def llama3_factors():
    """As the converter has them, for a factor of 8 and a first context of 32."""
    turns = 32 * 10000.0 ** -np.linspace(0, 1, 8, endpoint=False) / (2 * np.pi)
    smooth = np.clip((turns - 1) / (4 - 1), 0, 1)
    return 1 / ((1 - smooth) / 8 + smooth)


FIRST = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
SHORT, LONG = np.linspace(1, 2, 6).tolist(), np.linspace(3, 9, 6).tolist()
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}


def phi3(first_context):
    rope = {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}
    keys = {"{}.rope.dimension_count": 12, "{}.attention.sliding_window": 0}
    keys["{}.rope.scaling.original_context_length"] = first_context
    keys["{}.rope.scaling.attn_factor"] = math.sqrt(math.log(600) / math.log(first_context))
    config = {"model_type": "phi3", "partial_rotary_factor": 0.75, FIRST: first_context}
    tensors = {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}
    return config | {"rope_scaling": rope}, keys, tensors


# The keys of the config.json, and any keys and tensors that the converter makes of them.
MODELS = {
    "llama": [{}],
    "tied, with wide heads": [{"tie_word_embeddings": True, "head_dim": 32}],
    "biased": [{"attention_bias": True, "mlp_bias": True}],
    "linear": [{"rope_scaling": {"type": "linear", "factor": 4}}, scaling("linear", factor=4.0)],
    "llama 3": [
        {"rope_scaling": LLAMA3 | {FIRST: 32}},
        {},
        {"rope_freqs.weight": llama3_factors()},
    ],
    "qwen2": [{"model_type": "qwen2"}],
    "qwen3 with yarn": [
        {"model_type": "qwen3", "head_dim": 32}
        | {"rope_scaling": {"type": "yarn", "factor": 4, FIRST: 150}},
        scaling("yarn", factor=4.0, original_context_length=150, yarn_beta_fast=32.0),
    ],
    "gemma": [GEMMA | {"model_type": "gemma"}],
    "gemma2": [
        GEMMA
        | {"model_type": "gemma2", "sliding_window": 5}
        | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}
    ],
    "gemma3": [
        GEMMA
        | {"model_type": "gemma3_text", "sliding_window": 5, "num_hidden_layers": 7}
        | {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        scaling("linear", factor=8.0),
    ],
    "phi3, short": phi3(512),
    "phi3, long": phi3(8),
}


def written(name, folder):
    config, *added = MODELS[name]
    return write_gguf(write_seeded(folder, **config), folder / "m.gguf", "F32", *added)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_what_its_checkpoint_gives(name, tmp_path):
    path = written(name, tmp_path)
    np.testing.assert_allclose(logits(path), logits(tmp_path), atol=1e-5)


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_what_llama_cpp_gives(name, tmp_path):
    path = written(name, tmp_path)
    limit = 2e-2 if "gemma" in name else 1e-4  # Its GELU is a table of float16.
    np.testing.assert_allclose(logits(path)[0, -1], llama_cpp_logits(path, IDS[0]), atol=limit)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Most rows are whole blocks of 256, and those of 96 make the quantiser fall back."""
    folder = write_seeded(tmp_path_factory.mktemp("wide"), hidden_size=256)
    return write_gguf(folder, folder / "m.gguf")


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "Q6_K"]
)
def test_what_llama_cpp_quantised_gives_what_it_gives(wide, kind):
    path = llama_quantize(wide, kind)
    theirs = llama_cpp_logits(unpacked_copy(path), IDS[0])
    np.testing.assert_allclose(logits(path)[0, -1], theirs, atol=1e-4)


@needs_llama_cpp
def test_every_matrix_of_a_mixed_file_stays_in_its_blocks(wide):
    path = llama_quantize(wide, "Q4_K_M")
    boundaries = open_network(str(path)).graph(Workload(generated_tokens=4)).boundaries
    holders = [x for x in boundaries if isinstance(x.op, ops.Linear | ops.TokenEmbedding)]
    bands = {x.name: x.op.quantised for x in holders}
    assert bands["model.layers.1.self_attn.qkv_proj"] == (("Q4_K", 384), ("Q6_K", 128))
    assert bands["model.layers.0.mlp.down_proj"] == (("Q5_0", 256),)
    stored = sum(x.n_bytes for x in gguf.GGUFReader(path).tensors if len(x.shape) == 2)
    assert sum(x.weights.nbytes_in("float16") for x in holders) == stored


@pytest.mark.parametrize("name", MODELS)
def test_every_family_keeps_its_matrices_in_blocks(name, tmp_path):
    config, *added = MODELS[name]
    path = write_gguf(write_seeded(tmp_path, **config), tmp_path / "m.gguf", "Q8_0", *added)
    boundaries = open_network(str(path)).graph(Workload(generated_tokens=4)).boundaries
    holders = [x.op for x in boundaries if isinstance(x.op, ops.Linear | ops.TokenEmbedding)]
    assert len(holders) == 2 + 4 * (CONFIG | config)["num_hidden_layers"]
    assert all(op.quantised for op in holders)


@needs_llama_cpp
def test_another_type_is_named(wide):
    with pytest.raises(errors.UnknownArchitectureError, match=r"the type Q2_K \(\S+\.weight\)"):
        open_network(str(llama_quantize(wide, "Q2_K")))


@pytest.fixture
def folder(tmp_path):
    return write_decoder(tmp_path)


def test_a_split_file_generates_as_the_whole_one_does(folder):
    whole = write_gguf(folder, folder / "whole.gguf", "Q4_0")
    write_gguf(folder, folder / "m.gguf", "Q4_0", split_max_tensors=11)
    parts, one = (tunebench.load(x, backend="cpu") for x in (next(folder.glob("m-*2-*")), whole))
    tokens = parts.generate(IDS, 5)
    np.testing.assert_array_equal(tokens, one.generate(IDS, 5))
    assert tokens[0, -1] == one(tokens[:, :-1])[0, -1].argmax()


def test_features_are_the_last_hidden_state(folder):
    path = write_gguf(folder, folder / "m.gguf")
    ours, expected = (logits(source, task="features") for source in (path, folder))
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    with pytest.raises(errors.ConfigError, match="no sentence-transformers modules"):
        logits(path, task="embedding")


def test_end_tokens_are_the_files_own_by_key_and_by_text(folder):
    texts = [{40: "<|im_end|>"}.get(token, f"[{token}]") for token in range(CONFIG["vocab_size"])]
    keys = {"tokens": texts, "eos_token_id": 0, "eot_token_id": 7, "padding_token_id": 3}
    path = write_gguf(
        folder, folder / "m.gguf", keys={f"tokenizer.ggml.{key}": x for key, x in keys.items()}
    )
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    found = read_generation_config(open_network(str(path)).checkpoint)
    assert (found.end_tokens, found.pad_token) == ((0, 7, 40), 3)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "the architecture mamba"),
        ({"keys": {"{}.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv: 8.0"),
        ({"keys": {"{}.rope.dimension_count": 8}}, "llama.rope.dimension_count: 8"),
        ({"keys": {"{}.rope.scaling.attn_factor": 2.0}}, "llama.rope.scaling.attn_factor"),
        ({"keys": {"{}.attention.value_length": 8}}, "llama.attention.value_length: 8"),
        ({"keys": {"{}.attention.head_count_kv": [2, 1]}}, r"head_count_kv: \(2, 1\)"),
        ({"keys": {"{}.attention.head_count": 0}}, "head_count: 0"),
        ({"keys": {"{}.block_count": 1}}, "holds tensor blk.1."),
        ({"keys": {"{}.feed_forward_length": 32}}, "blk.0.ffn_gate.weight has shape"),
        ({"tensors": {"blk.0.ffn_gate_inp.weight": [1]}}, "the tensor blk.0.ffn_gate_inp.weight"),
        ({"tensors": {"blk.0.attn_q.scale": [1]}}, "the tensor blk.0.attn_q.scale"),
        ({"tensors": {"blk.1.attn_q_norm.weight": [1] * 16}}, "tensor blk.1.attn_q_norm.weight"),
        ({"tensors": {"output.bias": [1] * 96}}, "tensor output.bias"),
    ],
)
def test_what_would_be_left_out_is_refused_by_name(folder, given, named):
    with pytest.raises(errors.SourceError, match=named):
        logits(write_gguf(folder, folder / "m.gguf", **given))


@pytest.mark.parametrize(
    ("factor", "error"), [(np.nan, errors.NonFiniteError), (6e4, errors.Fp16RangeError)]
)
def test_a_block_that_is_damaged_or_too_large_is_found(folder, factor, error):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(decoder_tensors()["lm_head.weight"], kind)
    blocks[5, 34:36] = np.float16([factor]).view(np.uint8)
    path = write_gguf(folder, folder / "m.gguf", tensors={"output.weight": (blocks, kind)})
    with pytest.raises(error, match=r"lm_head.weight .* index \[5, 3\d\]"):
        open_network(str(path)).graph().check_weights(["fp16"])
