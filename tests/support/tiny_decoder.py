"""A decoder small enough to tune in a moment, stored as transformers would store it."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "max_position_embeddings": 600,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def decoder_tensors(seed=0):
    shapes = {"model.embed_tokens": (96, 64), "model.norm": (64,), "lm_head": (96, 64)}
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes |= {
            f"model.layers.{layer}.{name}": shape
            for name, shape in {
                "input_layernorm": (64,),
                "self_attn.q_proj": (64, 64),
                "self_attn.k_proj": (32, 64),
                "self_attn.v_proj": (32, 64),
                "self_attn.o_proj": (64, 64),
                "post_attention_layernorm": (64,),
                "mlp.gate_proj": (96, 64),
                "mlp.up_proj": (96, 64),
                "mlp.down_proj": (64, 96),
            }.items()
        }
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": np.float32(
            rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
        )
        for name, shape in shapes.items()
    }


def write_decoder(folder, tensors=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors or decoder_tensors(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


def token_ids(batch, length):
    return np.random.default_rng(length).integers(0, CONFIG["vocab_size"], (batch, length))
