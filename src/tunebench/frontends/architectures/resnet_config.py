"""What a ResNet's tensors do not show, from the config.json of timm or of transformers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunebench.errors import ConfigError, SourceError
from tunebench.frontends.architectures import heads
from tunebench.frontends.checkpoints.accounting import Implemented, other_keys, other_values
from tunebench.frontends.checkpoints.checkpoint import Checkpoint

Blocks = tuple[bool | None, Sequence[int] | None]
"""Whether they are bottlenecks, and how many each stage has. None leaves it to the tensors."""

# Other variants can have the same tensors, and yet stride, pool or activate differently.
PLAIN_RESNETS: dict[str, Blocks] = {
    "resnet": (None, None),
    "resnet18": (False, [2, 2, 2, 2]),
    "resnet34": (False, [3, 4, 6, 3]),
    "resnet26": (True, [2, 2, 2, 2]),
    "resnet50": (True, [3, 4, 6, 3]),
    "resnet101": (True, [3, 4, 23, 3]),
    "resnet152": (True, [3, 8, 36, 3]),
    "resnet200": (True, [3, 24, 36, 3]),
    "wide_resnet50_2": (True, [3, 4, 6, 3]),
    "wide_resnet101_2": (True, [3, 4, 23, 3]),
}
_TRAINING_TAG = re.compile(r"^(tv|ssl|swsl|gluon)_|_v1b$|\..*")
POOLS = ("avg", "max", "avgmax", "catavgmax")

IMPLEMENTED: Implemented = {"hidden_act": ("relu",), "layer_type": ("basic", "bottleneck")}
# timm hands every key of `model_args` to the network's constructor.
IMPLEMENTED_ARGS: Implemented = {
    "output_stride": (32,),
    "cardinality": (1,),
    "down_kernel_size": (1,),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
}
KNOWN_ARGS = (
    *IMPLEMENTED_ARGS,
    *("layers", "global_pool", "num_classes"),
    *("in_chans", "channels", "base_width", "stem_width", "block_reduce_first"),  # In the shapes.
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),  # For training.
)


@dataclass(frozen=True)
class ResNetConfig:
    """None leaves a field to the tensors."""

    bottleneck: bool | None
    depths: Sequence[int] | None
    pool: str
    """One of `POOLS`. With none, the output is the last feature map."""
    classes: int | None
    """With 0, the output is the pooled vector."""
    downsample_in_first_stage: bool
    downsample_in_bottleneck: bool


def read_resnet_config(checkpoint: Checkpoint, usual_head: str) -> ResNetConfig:
    config = checkpoint.config
    head = heads.head_of(checkpoint, "ResNet|TimmWrapper", usual_head)
    checkpoint.require(IMPLEMENTED, *heads.other_head(head, heads.IMAGE_CLASSIFIER))
    of_transformers = config.get("model_type") == "resnet"
    own, timm = (config, {}) if of_transformers else ({}, _timm_settings(checkpoint))
    bottleneck, depths = _described(checkpoint) if of_transformers else _named(checkpoint)
    depths = timm.get("layers") or depths
    classes = timm.get("num_classes")
    if not (depths is None or (isinstance(depths, Sequence) and all(map(_is_count, depths)))):
        raise _senseless(checkpoint, "the stages' depths", depths)
    if not (classes is None or _is_count(classes)):
        raise _senseless(checkpoint, "num_classes", classes)
    return ResNetConfig(
        bottleneck,
        depths,
        "" if head == heads.NO_HEAD else _pool(checkpoint, timm.get("global_pool", "avg"), classes),
        classes,
        bool(own.get("downsample_in_first_stage")),
        bool(own.get("downsample_in_bottleneck")),
    )


def _described(checkpoint: Checkpoint) -> Blocks:
    """By transformers' keys, which default to a ResNet-50."""
    config = checkpoint.config
    blocks = config.get("layer_type") != "basic", config.get("depths") or [3, 4, 6, 3]
    if config.get("architecture") and _named(checkpoint) not in (blocks, (None, None)):
        raise ConfigError(
            f"The config.json of {checkpoint.origin} describes another network than "
            f"{config['architecture']}. Remove `architecture` (--architecture)."
        )
    return blocks


def _named(checkpoint: Checkpoint) -> Blocks:
    name = checkpoint.config.get("architecture")
    if not name:
        raise SourceError(
            f"{checkpoint.origin} holds a ResNet, and no config.json says which: dilated and "
            "anti-aliased ones have the same tensors. If it is a plain one, say so with "
            "`architecture` (--architecture), such as resnet50. Export any other to ONNX."
        )
    if plain := PLAIN_RESNETS.get(_TRAINING_TAG.sub("", str(name))):
        return plain
    names = ", ".join(PLAIN_RESNETS)
    raise checkpoint.unimplemented(f"the ResNet variant {name} (not one of {names})")


def _timm_settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Its three places for them, of which the later ones win."""
    pretrained, arguments = (_section(checkpoint, key) for key in ("pretrained_cfg", "model_args"))
    settings = {
        key: value
        for place in (pretrained, checkpoint.config, arguments)
        for key, value in place.items()
        if value is not None and (key != "layers" or place is arguments)
    }
    others = *other_values(arguments, IMPLEMENTED_ARGS), *other_keys(arguments, KNOWN_ARGS)
    lacking = (f"model_args with {each}" for each in others)
    checkpoint.require({}, *lacking, *other_values(settings, {"label_offset": (0,)}))
    return settings


def _pool(checkpoint: Checkpoint, name: object, classes: int | None) -> str:
    pool = str(name).lower()
    if pool.startswith("fast"):  # The same pool, computed another way.
        pool = pool.removeprefix("fast").lstrip("_") or "avg"
    if pool not in POOLS and (pool or classes != 0):
        raise checkpoint.unimplemented(f"global_pool: {name!r}")
    return pool


def _section(checkpoint: Checkpoint, key: str) -> Mapping[str, Any]:
    section = checkpoint.config.get(key) or {}
    if not isinstance(section, Mapping):
        raise _senseless(checkpoint, key, section)
    return section


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _senseless(checkpoint: Checkpoint, what: str, value: object) -> SourceError:
    return checkpoint.inconsistent(f"gives {value!r} for {what}")
