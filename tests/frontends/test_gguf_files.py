"""GGUF files as sources, against llama.cpp itself and against the checkpoints they came from."""

import gguf
import numpy as np
import pytest
from support.gguf_twin import (
    llama_cpp_logits,
    llama_quantize,
    needs_llama_cpp,
    unpacked_copy,
    write_gguf,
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


def with_biases(*modules):
    tensors, rng = decoder_tensors(), np.random.default_rng(0)
    biased = {name: x for name, x in tensors.items() if name.split(".")[-2][:-5] in modules}
    return tensors | {
        name.replace("weight", "bias"): np.float32(rng.normal(0, 0.5, len(x)))
        for name, x in biased.items()
    }


def tied():
    return {name: x for name, x in decoder_tensors().items() if name != "lm_head.weight"}


# The tensors, the keys of the config.json, and those that the converter adds to the file.
MODELS = {
    "llama": (decoder_tensors, {}, {}),
    "tied": (tied, {"tie_word_embeddings": True}, {}),
    "biased": (
        lambda: with_biases("q", "k", "v", "o", "gate", "up", "down"),
        {"attention_bias": True, "mlp_bias": True},
        {},
    ),
    "linear rope": (
        decoder_tensors,
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"{}.rope.scaling.type": "linear", "{}.rope.scaling.factor": 4.0},
    ),
    "qwen2": (lambda: with_biases("q", "k", "v"), {"model_type": "qwen2"}, {}),
}


def written(name, folder):
    tensors, config, keys = MODELS[name]
    return write_gguf(write_decoder(folder, tensors(), **config), folder / "m.gguf", keys=keys)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_what_its_checkpoint_gives(name, tmp_path):
    path = written(name, tmp_path)
    np.testing.assert_allclose(logits(path), logits(tmp_path), atol=1e-5)


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_what_llama_cpp_gives(name, tmp_path):
    path = written(name, tmp_path)
    np.testing.assert_allclose(logits(path)[0, -1], llama_cpp_logits(path, IDS[0]), atol=1e-4)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Most rows are whole blocks of 256, and those of 96 make the quantiser fall back."""
    folder, rng = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    shapes = {
        n: [{64: 256, 32: 128}.get(s, s) for s in x.shape] for n, x in decoder_tensors().items()
    }
    tensors = {
        name: np.float32(rng.normal(0, s[1] ** -0.5, s) if s[1:] else rng.uniform(0.5, 1.5, s))
        for name, s in shapes.items()
    }
    return write_gguf(write_decoder(folder, tensors, hidden_size=256), folder / "m.gguf")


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
        ({"keys": {"{}.attention.head_count_kv": [2, 1]}}, r"head_count_kv: \[2, 1\]"),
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
