"""The Vision Transformer, as transformers stores it."""

from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.layers import Layers
from tunebench.frontends.checkpoints.accounting import Implemented
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph, Tensor

IMPLEMENTED: Implemented = {"hidden_act": ("gelu", "gelu_python"), "is_causal": (False,)}


def _embed(layers: Layers) -> Tensor:
    setting = layers.checkpoint.setting
    size, patch = setting("image_size", int), setting("patch_size", int)
    channels, width = setting("num_channels", int, 3), setting("hidden_size", int)
    name = "embeddings.patch_embeddings.projection"
    op = ops.Conv(width, (patch, patch), (patch, patch))
    pixels = layers.pixels(channels, (size, size))
    patches = layers.conv(name, op, layers.filters(name, None, op, channels), pixels)

    tokens = 1 + (size // patch) ** 2
    positions = layers.take("embeddings.position_embeddings", 1, tokens, width)[0].copy()
    positions[0] += layers.take("embeddings.cls_token", 1, 1, width)[0, 0]
    return layers.graph.add(
        "embeddings", ops.ClassToken(), patches, weights={"positions": positions}
    )


def _build(checkpoint: Checkpoint, workload: Workload) -> Graph:
    classifies = checkpoint.seeded or any(n.startswith("classifier.") for n in checkpoint.names)
    head = heads.head_of(checkpoint, "ViT", heads.IMAGE_CLASSIFIER if classifies else heads.NO_HEAD)
    checkpoint.require(IMPLEMENTED, *heads.other_head(head, heads.IMAGE_CLASSIFIER))
    layers, setting = Layers(checkpoint), checkpoint.setting
    biased = setting("qkv_bias", bool, True)
    norm = ops.LayerNorm(setting("layer_norm_eps", float, 1e-12))

    x = _embed(layers)
    project, expand = ops.Linear(x.shape[-1]), ops.Linear(setting("intermediate_size", int), "gelu")
    for index in range(setting("num_hidden_layers", int)):
        layer = f"encoder.layer.{index}"
        normal = layers.norm(f"{layer}.layernorm_before", norm, x)
        mixed = layers.self_attention(f"{layer}.attention.attention", normal, biased=biased)
        x = layers.linear(f"{layer}.attention.output.dense", project, mixed, x)
        normal = layers.norm(f"{layer}.layernorm_after", norm, x)
        wide = layers.linear(f"{layer}.intermediate.dense", expand, normal)
        x = layers.linear(f"{layer}.output.dense", project, wide, x)

    if head == heads.NO_HEAD:
        layers.norm("layernorm", norm, x)
        return layers.graph.finish()
    x = layers.norm("layernorm", norm, layers.graph.add("first_token", ops.FirstToken(), x))
    layers.linear("classifier", ops.Linear(heads.label_count(checkpoint, "classifier")), x)
    return layers.graph.finish()


ARCHITECTURE = Architecture(
    name="vit",
    recognises=lambda checkpoint: checkpoint.config.get("model_type") == "vit",
    build=_build,
    builtins={
        "vit-base": {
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
