"""The Vision Transformer, as transformers stores it."""

from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.layers import Layers, gelu
from tunebench.frontends.checkpoints.accounting import Implemented
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.values import PlainGraph, Value, operation
from tunebench.ir.weights import stacked

IMPLEMENTED: Implemented = {"hidden_act": ("gelu", "gelu_python"), "is_causal": (False,)}


def _embed(layers: Layers) -> Value:
    setting = layers.checkpoint.setting
    size, patch = map(layers.checkpoint.pair, ("image_size", "patch_size"))
    channels, width = setting("num_channels", int, 3), setting("hidden_size", int)
    op, tokens = ops.Conv(width, patch, patch), 1 + (size[0] // patch[0]) * (size[1] // patch[1])
    pixels = layers.pixels(channels, size)
    patches = layers.conv("embeddings.patch_embeddings.projection", op, pixels)

    stored = layers.take("embeddings.position_embeddings", 1, tokens, width)[0]
    first = stored[:1] + layers.take("embeddings.cls_token", 1, 1, width)[0]
    positions = stacked([first, stored[1:]])
    return operation("embeddings", ops.ClassToken(), patches, positions=positions)


def _build(checkpoint: Checkpoint, workload: Workload) -> PlainGraph:
    classifies = checkpoint.seeded or any(n.startswith("classifier.") for n in checkpoint.names)
    head = heads.head_of(checkpoint, "ViT", heads.IMAGE_CLASSIFIER if classifies else heads.NO_HEAD)
    checkpoint.require(IMPLEMENTED, *heads.other_head(head, heads.IMAGE_CLASSIFIER))
    layers, setting = Layers(checkpoint), checkpoint.setting
    biased = setting("qkv_bias", bool, True)
    norm = ops.LayerNorm(setting("layer_norm_eps", float, 1e-12))

    x = _embed(layers)
    width, inner = x.shape[-1], setting("intermediate_size", int)
    for index in range(setting("num_hidden_layers", int)):
        layer = f"encoder.layer.{index}"
        normal = layers.norm(f"{layer}.layernorm_before", norm, x)
        mixed = layers.self_attention(f"{layer}.attention.attention", normal, biased=biased)
        x = layers.linear(f"{layer}.attention.output.dense", width, mixed) + x
        normal = layers.norm(f"{layer}.layernorm_after", norm, x)
        wide = gelu(layers.linear(f"{layer}.intermediate.dense", inner, normal))
        x = layers.linear(f"{layer}.output.dense", width, wide) + x

    if head == heads.NO_HEAD:
        return layers.finish(layers.norm("layernorm", norm, x), gives_features=True)
    x = layers.norm("layernorm", norm, operation("first_token", ops.FirstToken(), x))
    labels = heads.label_count(checkpoint, "classifier")
    return layers.finish(layers.linear("classifier", labels, x))


ARCHITECTURE = Architecture(
    name="vit",
    recognises=lambda checkpoint: checkpoint.config.get("model_type") == "vit",
    build=_build,
    builtins={
        "vit-base": {
            "model_type": "vit",
            "architectures": ["ViTForImageClassification"],
            "num_labels": 1000,
            "image_size": 224,
            "patch_size": 16,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_attention_heads": 12,
            "num_hidden_layers": 12,
        }
    },
    unused_tensors=r"embeddings\.mask_token|decoder\.0\.\w+",  # Of masked pretraining.
    has_features=True,
)
