"""Shows a GGUF file to the architectures as the transformers checkpoint that it was made from."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from tunebench.errors import SourceError, TensorMissingError, UnknownArchitectureError
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.frontends.checkpoints.stored import StoredTensor
from tunebench.frontends.gguf_config import GEMMAS, MODEL_TYPES, config_of
from tunebench.frontends.gguf_file import GgufFile, type_name
from tunebench.ir.ggml_blocks import BLOCK_TYPES
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.ir.quantised import QuantisedArray, StoredRows
from tunebench.ir.weights import LazyArray

TYPES = "F32", "F16", "BF16", *BLOCK_TYPES
FACTORS = "rope_freqs", "rope_factors_short", "rope_factors_long"
"""Tensors that hold a part of the config."""
MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in ("q", "k")},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
IN_A_GEMMA_LAYER = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
IN_OTHER_LAYERS = {"phi3": {"ffn_up": "mlp.gate_up_proj"}} | dict.fromkeys(GEMMAS, IN_A_GEMMA_LAYER)


def _upstream_name(name: str, architecture: str) -> str | None:
    if not (found := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)):
        return None
    layer, theirs, last = found.groups()
    modules = IN_A_LAYER | IN_OTHER_LAYERS.get(architecture, {}) if layer else MODULES
    prefix = f"model.layers.{layer}." if layer else ""
    return f"{prefix}{modules[theirs]}.{last}" if theirs in modules else None


def _other_types(file: GgufFile) -> Iterator[str]:
    examples = {type_name(each.kind): name for name, each in reversed(list(file.tensors.items()))}
    return (f"the type {kind} ({name})" for kind, name in examples.items() if kind not in TYPES)


def _read(entry: StoredTensor, offset: int, nbytes: int) -> Array:
    return entry.file.read(entry.offset + offset, nbytes)


class GgufCheckpoint(Checkpoint):
    """It undoes what llama.cpp's converter does to the names and the values of tensors."""

    has_companions = False

    def __init__(self, file: GgufFile) -> None:
        self.origin, self.architecture = str(file.path), file.architecture
        if self.architecture not in MODEL_TYPES:
            raise self.unimplemented(f"the architecture {self.architecture}")
        if lacking := list(_other_types(file)):
            raise self.unimplemented(" and ".join(lacking))
        if not (words := file.tensors.get("token_embd.weight")) or not words.shape:
            raise TensorMissingError(
                f"{file.path}: tensor token_embd.weight is missing. Check that the file is a whole "
                "model, and not an adapter or a vocabulary."
            )
        opened = {path: OpenFile(path) for path in {each.path for each in file.tensors.values()}}
        stored = {
            name: StoredTensor(type_name(x.kind), x.shape[::-1], opened[x.path], name, x.offset)
            for name, x in file.tensors.items()
        }
        in_config = {x: stored.pop(f"{x}.weight") for x in FACTORS if f"{x}.weight" in stored}
        factors = {name: x.read_any().reshape(-1).tolist() for name, x in in_config.items()}
        config, lacking = config_of(file, factors)
        names = {name: _upstream_name(name, self.architecture) for name in stored}
        lacking += [f"the tensor {name}" for name, ours in names.items() if not ours][:1]
        if lacking:
            raise self.unimplemented(" and ".join(lacking))
        super().__init__(self.origin, config, {str(names[n]): x for n, x in stored.items()})

    def take(self, name: str, *shape: int) -> LazyArray:
        values = super().take(name, *shape)
        if self.architecture.startswith("gemma") and name.endswith("norm.weight"):
            without_one: LazyArray = values - 1
            return without_one
        if self.architecture == "llama" and re.search(r"\.[qk]_proj\.", name):
            # The rows that turn together are neighbours here, and half a head apart upstream.
            pairs = np.arange(shape[0]).reshape(-1, self.config["head_dim"] // 2, 2)
            return values[pairs.swapaxes(1, 2).ravel()]
        return values

    def _lazy(self, entry: StoredTensor, shape: Shape) -> LazyArray:
        if entry.kind not in BLOCK_TYPES:
            return super()._lazy(entry, shape)
        if entry.shape != shape or len(shape) != 2:
            raise self._wrong_shape(entry, f"{list(shape)}, and only a matrix may be quantised")
        rows = StoredRows(entry.kind, shape[1], np.arange(shape[0]), partial(_read, entry))
        return QuantisedArray.of([rows])

    def inconsistent(self, fault: str) -> SourceError:
        return SourceError(f"{self.origin} {fault}. Download or convert it again.")

    def unimplemented(self, feature: str) -> UnknownArchitectureError:
        return UnknownArchitectureError(
            f"{self.origin} uses {feature}, which is not implemented. docs/gguf.md lists what is."
        )
