"""ResNets with basic or bottleneck blocks, as timm, torchvision and transformers store them."""

import re
from dataclasses import dataclass
from itertools import count, takewhile

from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.layers import Layers, channels_first, named, relu
from tunebench.frontends.architectures.resnet_config import read_resnet_config
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.indexing import concatenated
from tunebench.ir.values import PlainGraph, Value, computed, operation

STAGE_WIDTHS = (64, 128, 256, 512)
TRUNK = re.compile(r"(conv1|bn1|layer\d+|embedder|encoder)\.")


@dataclass(frozen=True)
class Naming:
    """Where a library keeps each (convolution, batch norm) pair."""

    stem: tuple[str, str]
    layer: tuple[str, str]
    shortcut: tuple[str, str]
    head: str

    @staticmethod
    def at(pair: tuple[str, str], stage: int, block: int, layer: int = 0) -> tuple[str, str]:
        places = {"s0": stage, "s1": stage + 1, "b": block, "l0": layer, "l1": layer + 1}
        return pair[0].format(**places), pair[1].format(**places)


def _transformers_pair(module: str) -> tuple[str, str]:
    return f"{module}.convolution", f"{module}.normalization"


TORCHVISION = Naming(
    stem=("conv1", "bn1"),
    layer=("layer{s1}.{b}.conv{l1}", "layer{s1}.{b}.bn{l1}"),
    shortcut=("layer{s1}.{b}.downsample.0", "layer{s1}.{b}.downsample.1"),
    head="fc",
)
TRANSFORMERS = Naming(
    stem=_transformers_pair("embedder.embedder"),
    layer=_transformers_pair("encoder.stages.{s0}.layers.{b}.layer.{l0}"),
    shortcut=_transformers_pair("encoder.stages.{s0}.layers.{b}.shortcut"),
    head="classifier.1",
)


def _naming(checkpoint: Checkpoint) -> Naming:
    return TRANSFORMERS if f"{TRANSFORMERS.stem[0]}.weight" in checkpoint else TORCHVISION


def _recognises(checkpoint: Checkpoint) -> bool:
    if checkpoint.seeded:  # There is only its config to go by.
        names = (checkpoint.config.get(key) for key in ("architecture", "model_type"))
        return any("resnet" in str(name) for name in names)
    if _naming(checkpoint) == TRANSFORMERS:  # RegNet and others have these names too.
        return checkpoint.config.get("model_type") in ("resnet", None)
    return any(name.startswith("layer1.0.") for name in checkpoint.names)


class _ResNet:
    """Reads widths off the tensors, and whatever else the config leaves to them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.layers = checkpoint, Layers(checkpoint)
        self.naming = _naming(checkpoint)
        trunk_only = not checkpoint.seeded and all(map(TRUNK.match, checkpoint.names))
        # Without its head, transformers' model ends in the feature map, and the others in the pool.
        unpooled = trunk_only and self.naming == TRANSFORMERS
        usual_head = heads.NO_HEAD if unpooled else heads.IMAGE_CLASSIFIER
        self.config = read_resnet_config(checkpoint, usual_head)
        head_named = self.config.classes is not None or checkpoint.listed("architectures")
        head_removed = trunk_only and not head_named
        self.classes = 0 if head_removed else self.config.classes
        self.bottleneck = self.config.bottleneck
        if self.bottleneck is None:
            self.bottleneck = self._stores(0, 0, layer=2)
        stored = list(takewhile(bool, map(self._depth, count())))
        named = self.config.depths or stored
        # A network may keep the name of the one that it was cut from. Its head shows a lost stage.
        cut_short = self.naming == TORCHVISION and 0 < len(stored) < len(named)
        self.depths = stored if cut_short and not head_removed else named

    def _stores(self, stage: int, block: int, layer: int) -> bool:
        conv, norm = Naming.at(self.naming.layer, stage, block, layer)
        return f"{conv}.weight" in self.checkpoint or f"{norm}.weight" in self.checkpoint

    def _depth(self, stage: int) -> int:
        return next(block for block in count() if not self._stores(stage, block, layer=0))

    def _size(self, module: str, rank: int, axis: int, seeded: int) -> int:
        if self.checkpoint.seeded:
            return seeded
        return self.checkpoint.shape(f"{module}.weight", rank)[axis]

    def _conv_norm(self, name: str, pair: tuple[str, str], op: ops.Conv, x: Value) -> Value:
        conv, norm = pair
        y = named(name, self.layers.conv(conv, op, x, biased=False))
        return self.layers.batch_norm(norm, y)

    def _block(self, x: Value, stage: int, block: int) -> Value:
        name, config = f"layer{stage + 1}.{block}", self.config
        halves = block == 0 and (stage > 0 or config.downsample_in_first_stage)
        stride = (2, 2) if halves else (1, 1)
        windows, growth = ((1, 3, 1), (1, 1, 4)) if self.bottleneck else ((3, 3), (1, 1))
        strided = 1 if self.bottleneck and not config.downsample_in_bottleneck else 0
        pairs = [Naming.at(self.naming.layer, stage, block, i) for i in range(len(windows))]
        usual = STAGE_WIDTHS[min(stage, 3)]
        widths = [self._size(p[0], 4, 0, usual * g) for p, g in zip(pairs, growth, strict=True)]

        shortcut = x
        if halves or widths[-1] != x.shape[-1]:
            pair = Naming.at(self.naming.shortcut, stage, block)
            project = ops.Conv(widths[-1], (1, 1), stride)
            shortcut = self._conv_norm(f"{name}.downsample", pair, project, x)
        for index, (pair, width, size) in enumerate(zip(pairs, widths, windows, strict=True)):
            step = stride if index == strided else (1, 1)
            op = ops.Conv(width, (size, size), step, (size // 2, size // 2))
            x = self._conv_norm(f"{name}.conv{index + 1}", pair, op, relu(x) if index else x)
        return relu(x + shortcut)

    def _pool(self, x: Value) -> Value:
        mean = operation("avgpool", ops.MeanPool(), x)
        rows = 1, x.size // x.shape[-1], x.shape[-1]
        peak = named("global_pool.max", computed(ops.Reduce("maximum"), x, rows))
        if self.config.pool in ("avg", "max"):
            return mean if self.config.pool == "avg" else peak
        if self.config.pool == "avgmax":
            return named("global_pool", (mean + peak) * 0.5)
        return named("global_pool", concatenated([mean, peak], 1))

    def forward(self, image_size: tuple[int, int]) -> Value:
        stem, head = self.naming.stem, self.naming.head
        x = self.layers.pixels(self._size(stem[0], 4, 1, seeded=3), image_size)
        width = self._size(stem[0], 4, 0, seeded=STAGE_WIDTHS[0])
        x = relu(self._conv_norm("conv1", stem, ops.Conv(width, (7, 7), (2, 2), (3, 3)), x))
        x = operation("maxpool", ops.MaxPool((3, 3), (2, 2), (1, 1)), x)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = self._block(x, stage, block)
        if not self.config.pool:
            return channels_first("features", x)
        if self.classes == 0:
            return self._pool(x)
        classes = self.classes or heads.label_count(self.checkpoint, head)
        return named("fc", self.layers.linear(head, classes, self._pool(x)))


def _build(checkpoint: Checkpoint, workload: Workload) -> PlainGraph:
    assert workload.image_size
    model = _ResNet(checkpoint)
    bare = model.classes == 0 or not model.config.pool
    return model.layers.finish(model.forward(workload.image_size), gives_features=bare)


ARCHITECTURE = Architecture(
    name="resnet",
    recognises=_recognises,
    build=_build,
    builtins={name: {"architecture": name} for name in ("resnet18", "resnet34", "resnet50")},
    usual_workload=lambda _: Workload(image_size=(224, 224)),
    workload_of=lambda x: Workload(image_size=(x[2], x[3]) if len(x) == 4 else None),
    has_features=True,
)
