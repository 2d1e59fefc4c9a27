"""Writes a Llama checkpoint as a GGUF file, with no tokenizer, which llama-bench does not need."""

import json

import gguf
import ml_dtypes  # noqa: F401  Teaches safetensors bfloat16.
import numpy as np
from safetensors.numpy import load_file


def _interleaved(weight, heads):
    """llama.cpp rotates neighbours, where transformers rotates the two halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)


def write_gguf(folder, path, kind="F32", **options):
    config = json.loads((folder / "config.json").read_text())
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    shared = config.get("num_key_value_heads", heads)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, stored in load_file(folder / "model.safetensors").items():
        values = stored.astype(np.float32)
        if rotated := {"q_proj": heads, "k_proj": shared}.get(name.split(".")[-2]):
            values = _interleaved(values, rotated)
        held = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        theirs = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(theirs, gguf.quantize(values, held), raw_dtype=held)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
