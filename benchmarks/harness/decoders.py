"""Llama checkpoints and GGUF files of real models' shapes, with seeded weights."""

import json
from math import prod, sqrt
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np

PERIOD = 1_000_003
"""A matrix repeats this many random values, since to draw billions would take minutes."""


class Shapes(NamedTuple):
    """Named as in a config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool = False
    max_position_embeddings: int = 16384
    rms_norm_eps: float = 1e-5

    @property
    def tensors(self):
        width, inner = self.hidden_size, self.intermediate_size
        shared = width // self.num_attention_heads * self.num_key_value_heads
        layer = {
            **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,)),
            **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width)),
            **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (shared, width)),
            **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width)),
            "mlp.down_proj": (width, inner),
        }
        tables = ["model.embed_tokens", *["lm_head"] * (not self.tie_word_embeddings)]
        shapes = {"model.norm": (width,)} | dict.fromkeys(tables, (self.vocab_size, width))
        for index in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    @property
    def parameters(self):
        return sum(map(prod, self.tensors.values()))


DECODERS = {
    "135m": Shapes(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True),  # SmolLM2-135M
    "300m": Shapes(32000, 1024, 4096, 16, 16, 4),
    "1b": Shapes(128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True),  # Llama-3.2-1B
    "8b": Shapes(128256, 4096, 14336, 32, 32, 8),  # Llama-3.1-8B
}


def _seeded(shapes, element):
    """Each tensor, scaled so that activations stay near one."""
    for seed, shape in enumerate(shapes.tensors.values()):
        values = np.random.default_rng(seed).uniform(-1, 1, min(PERIOD, prod(shape)))
        values = values * sqrt(3 / shape[1]) if shape[1:] else 1 + values / 4
        yield np.resize(values.astype(element), shape)


def write_checkpoint(folder, shapes, seeded=True):
    """In bf16. Unless it is `seeded`, it is a sparse file of zeros."""
    entries, end = {}, 0
    for name, shape in shapes.tensors.items():
        start, end = end, end + 2 * prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
        for values in _seeded(shapes, ml_dtypes.bfloat16) if seeded else ():
            file.write(values.view(np.uint16).data)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **shapes._asdict()}))


def write_f16_gguf(path, shapes):
    """It has no tokenizer, which llama-bench does not need."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(shapes.num_hidden_layers)
    writer.add_context_length(shapes.max_position_embeddings)
    writer.add_embedding_length(shapes.hidden_size)
    writer.add_feed_forward_length(shapes.intermediate_size)
    writer.add_head_count(shapes.num_attention_heads)
    writer.add_head_count_kv(shapes.num_key_value_heads)
    writer.add_layer_norm_rms_eps(shapes.rms_norm_eps)
    writer.add_vocab_size(shapes.vocab_size)
    writer.add_tokenizer_model("no_vocab")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shapes.num_hidden_layers)
    types = [np.dtype("float16" if shape[1:] else "float32") for shape in shapes.tensors.values()]
    for (name, shape), kind in zip(shapes.tensors.items(), types, strict=True):
        theirs = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor_info(theirs, shape, kind, prod(shape) * kind.itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values, kind in zip(_seeded(shapes, np.float16), types, strict=True):
        writer.write_tensor_data(values.astype(kind, copy=False))
    writer.close()
