"""Writes a decoder's checkpoint as a GGUF file, and runs llama.cpp's own programs on such files."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Teaches safetensors bfloat16.
import numpy as np
import pytest
from safetensors.numpy import load_file

from support.tiny_decoder import CONFIG, write_decoder
from tunebench.frontends.architectures import decoder
from tunebench.frontends.checkpoints.checkpoint import SeededCheckpoint
from tunebench.frontends.network import Workload

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-quantize") and shutil.which("llama-debug")),
    reason="needs llama.cpp's programs on the PATH",
)
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "vocab_size": "vocab_size",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}


def write_seeded(folder, **config):
    """A small decoder of any family, with whatever tensors its config calls for."""
    checkpoint = SeededCheckpoint("", CONFIG | config)
    decoder.CAUSAL.build(checkpoint, Workload(2))
    tensors = checkpoint.state_dict()
    if config.get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    return write_decoder(folder, tensors, **config)


def _interleaved(weight, heads):
    """llama.cpp rotates neighbours, where transformers rotates the two halves of a head."""
    rows = weight.reshape(heads, 2, len(weight) // heads // 2, -1)
    return rows.swapaxes(1, 2).reshape(weight.shape)


def _add(writer, key, value):
    kinds = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
    getattr(writer, f"add_{kinds[type(value)]}")(key, value)


def write_gguf(folder, path, kind="F32", keys=None, tensors=None, **options):
    """`keys` and `tensors` go in as they are. `{}` in a key stands for the architecture."""
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"].removesuffix("_text")
    writer = gguf.GGUFWriter(path, family, **options)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    written = {f"{{}}.{KEYS[key]}": config[key] for key in KEYS if config.get(key)}
    if head := config.get("head_dim"):
        written |= {"{}.attention.key_length": head, "{}.attention.value_length": head}
    # This tokenizer takes the longest text that it knows, so a prompt can spell out its ids.
    written["tokenizer.ggml.model"] = "rwkv"
    written["tokenizer.ggml.tokens"] = [f"[{token}]" for token in range(config["vocab_size"])]
    for key, value in (written | (keys or {})).items():
        _add(writer, key.format(family), value)

    heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    held = {}
    for name, stored in load_file(folder / "model.safetensors").items():
        values = stored.astype(np.float32) + (family.startswith("gemma") and "norm.weight" in name)
        if family == "llama" and (rotated := heads.get(name.split(".")[-2])):
            values = _interleaved(values, config[rotated])
        stored_as = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        theirs = names.get_name(name, try_suffixes=[".weight", ".bias"])
        held[theirs] = gguf.quantize(values, stored_as), stored_as
    for name, given in (held | (tensors or {})).items():
        values, stored_as = given if isinstance(given, tuple) else (np.float32(given), None)
        writer.add_tensor(name, values, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")


def llama_quantize(path, kind):
    _run("llama-quantize", path, made := path.with_name(f"{kind}.gguf"), kind, 1)
    return made


def unpacked_copy(path):
    """The same numbers in F32, on which llama.cpp does not quantise the activations."""
    _run("llama-quantize", "--allow-requantize", path, made := path.with_suffix(".f32"), "F32", 1)
    return made


def llama_cpp_logits(path, ids, context=256):
    """Those of the last token, with the cache in float32."""
    with tempfile.TemporaryDirectory() as folder:
        _run(
            *("llama-debug", "-m", path, "-p", "".join(f"[{token}]" for token in ids)),
            *("--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none"),
            *("-c", context, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-dev", "none"),
        )
        (tokens,) = Path(folder).glob("*-tokens.bin")
        assert np.fromfile(tokens, np.int32).tolist() == list(ids)
        return np.fromfile(str(tokens).replace("-tokens", ""), np.float32)
