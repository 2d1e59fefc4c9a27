"""Upstream models with seeded weights, their inputs, and the files that a user would save."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

import tunebench

IMAGE, TOKEN_IDS = (3, 224, 224), (1000, 30000)
PLAIN, CHANNELS_LAST = "inductor_frozen_graph_contiguous", "inductor_frozen_graph_channels_last"
PATCH_PRODUCT = "inductor_frozen_graph_patches_as_product"
"""Contiguous, with the first convolution as the product that it is, and no mask."""
EAGER_ATTENTION = "inductor_frozen_graph_eager_attention"
"""With some masks and biases, PyTorch's own attention falls back to float32 products."""
BRANCH_SCALE = 0.25
"""Of residual branches. timm's 0 would hide their errors, and 1 would amplify fp16's rounding."""


class FirstOutput(nn.Module):
    """A model of transformers that gives its logits or last hidden state alone."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream = upstream

    def forward(self, x):
        return self.upstream(x)[0]


class TextEncoder(FirstOutput):
    def forward(self, input_ids, attention_mask):
        return self.upstream(input_ids=input_ids, attention_mask=attention_mask)[0]


# Each builder imports its own library, which takes seconds in each of dozens of processes.
def from_timm(name, **options):
    """Batch norms have seen data, as a trained model's have, so that fp16 stays in range."""
    import timm

    module = timm.create_model(name, **options)
    if norms := [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = None
            norm.weight[norm.weight == 0] = BRANCH_SCALE
        module.train()(torch.randn(2, *IMAGE))
    return module


def from_transformers(kind, wrapper=FirstOutput, **config):
    import transformers

    upstream = getattr(transformers, kind)
    return wrapper(upstream(upstream.config_class(**config)))


def whisper_encoder():
    """The config's defaults are those of whisper-tiny."""
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    return FirstOutput(WhisperEncoder(WhisperConfig()))


@dataclass(frozen=True)
class ZooModel:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...] = IMAGE
    """Of one item. With one axis, the model takes that many tokens and their mask."""
    variants: tuple[str, ...] = (PLAIN,)
    """The ways that its peer is tried in."""
    onnx: bool = False
    any_length: bool = False
    """Whether its export leaves the number of tokens open."""
    export_attention: str | None = None
    """transformers' name for the one to export, where the usual one cannot be."""

    @property
    def is_text(self):
        return len(self.shape) == 1

    @property
    def size_keys(self):
        """Those of its entry in the config."""
        return {"sequence_length": self.shape[0]} if self.is_text and not self.onnx else {}

    @torch.no_grad()
    def module(self):
        torch.manual_seed(0)
        return self.build().eval()

    def inputs(self, batch, length=None):
        random, shape = np.random.default_rng(batch), (length,) if length else self.shape
        if self.is_text:
            return [random.integers(*TOKEN_IDS, (batch, *shape)), np.ones((batch, *shape), int)]
        return [random.standard_normal((batch, *shape), np.float32)]


def _timm(name, variants=(CHANNELS_LAST,), onnx=True, **options):
    return ZooModel(partial(from_timm, name, **options), IMAGE, variants, onnx)


_bert = partial(from_transformers, "BertModel", TextEncoder)
_minilm = partial(_bert, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
_vit = partial(from_transformers, "ViTForImageClassification", num_labels=1000)
_t5 = partial(from_transformers, "T5EncoderModel", TextEncoder)
_dinov2 = partial(from_transformers, "Dinov2Model", hidden_size=384, num_attention_heads=6)

# The cheapest come first.
ZOO = {
    "resnet18": _timm("resnet18", onnx=False),
    "minilm": ZooModel(_minilm, (128,)),
    "mobilenetv3": _timm("mobilenetv3_large_100"),
    "bert128": ZooModel(_bert, (128,)),
    "convnext": _timm("convnext_tiny", ls_init_value=BRANCH_SCALE),
    "resnet50": _timm("resnet50", onnx=False),
    "vit": ZooModel(_vit, variants=(PATCH_PRODUCT,)),
    "efficientnet": _timm("efficientnet_b0"),
    "dinov2": ZooModel(_dinov2, variants=(PATCH_PRODUCT,), onnx=True),
    "whisper": ZooModel(whisper_encoder, (80, 3000), onnx=True),
    "t5": ZooModel(_t5, (256,), (PLAIN, EAGER_ATTENTION), onnx=True, export_attention="eager"),
    "bert512": ZooModel(_bert, (512,)),
    "swin": _timm("swin_tiny_patch4_window7_224", (CHANNELS_LAST, PLAIN)),
}
# No kernel or rule was written with these in view. Their folders are exported by tunebench itself.
HELD_OUT = {
    "mpnet": ZooModel(partial(from_transformers, "MPNetModel", TextEncoder), (128,)),
    "gpt2": ZooModel(partial(from_transformers, "GPT2Model", TextEncoder, use_cache=False), (128,)),
    "res2net": _timm("res2net50_26w_4s", onnx=False),
    "pvt": _timm("pvt_v2_b1", onnx=False),
}
MODELS = ZOO | HELD_OUT | {"minilm-onnx": ZooModel(_minilm, (128,), onnx=True, any_length=True)}


def source_of(folder, name):
    return folder / "models" / name / (f"{name}.onnx" if MODELS[name].onnx else "")


def _export(model, path):
    names = ["input_ids", "attention_mask"] if model.is_text else ["x"]
    axes = {0: "batch", 1: "sequence"} if model.any_length else {0: "batch"}
    example = tuple(map(torch.from_numpy, model.inputs(2)))
    module, shapes = model.module(), [axes] * len(names)
    if model.export_attention:
        module.upstream.set_attn_implementation(model.export_attention)
    torch.onnx.export(
        module, example, path, input_names=names, dynamic_shapes=shapes, verbose=False
    )


def _save_pretrained(module, path):
    if isinstance(module, FirstOutput):
        module.upstream.save_pretrained(path)
    else:
        from timm.models import save_for_hf

        save_for_hf(module, path, safe_serialization=True)


def save(folder, name):
    """It ends with a load, since a file that tunebench refuses would stop the tune of them all."""
    model, path, done = MODELS[name], source_of(folder, name), folder / "models" / f"{name}.saved"
    if done.exists():
        return
    (folder / "models" / name).mkdir(parents=True, exist_ok=True)
    if model.onnx:
        _export(model, path)
    else:
        _save_pretrained(model.module(), path)
    tunebench.load(path, backend="cpu")
    done.touch()
