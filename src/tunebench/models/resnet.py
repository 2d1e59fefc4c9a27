"""ResNets with basic or bottleneck blocks, as timm, torchvision and transformers store them."""

import re
from dataclasses import dataclass
from itertools import count, takewhile

from tunebench.graph import ops
from tunebench.graph.graph import Graph, Tensor
from tunebench.models.checkpoint import Checkpoint
from tunebench.models.layers import Layers
from tunebench.models.network import Architecture, Workload

STAGE_WIDTHS = (64, 128, 256, 512)
# Other timm variants can share these tensor names and yet pool or activate differently.
PLAIN_TIMM_NAME = re.compile(r"(\w+_)?resnet\d+(_2)?")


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
    return f"resnet.{module}.convolution", f"resnet.{module}.normalization"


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
    hugging = any(name.startswith("resnet.encoder.stages.") for name in checkpoint.names)
    return TRANSFORMERS if hugging else TORCHVISION


def _recognises(checkpoint: Checkpoint) -> bool:
    return any(
        name.startswith(("layer1.0.", "resnet.encoder.stages.")) for name in checkpoint.names
    )


class _ResNet:
    """Reads depths and widths off the tensors; a seeded model has them in its config."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.layers = checkpoint, Layers(checkpoint)
        self.naming = _naming(checkpoint)
        self.unread = {name for name in checkpoint.names if not name.endswith("_tracked")}
        if checkpoint.seeded:
            self.depths, self.bottleneck = checkpoint.config["depths"], checkpoint.config["deep"]
        else:
            self.bottleneck = self._stores(0, 0, layer=2)
            self.depths = list(takewhile(bool, map(self._depth, count())))

    def _stores(self, stage: int, block: int, layer: int) -> bool:
        conv, norm = Naming.at(self.naming.layer, stage, block, layer)
        return f"{conv}.weight" in self.checkpoint or f"{norm}.weight" in self.checkpoint

    def _depth(self, stage: int) -> int:
        return next(block for block in count() if not self._stores(stage, block, layer=0))

    def _size(self, module: str, rank: int, axis: int, seeded: int) -> int:
        if self.checkpoint.seeded:
            return seeded
        return self.checkpoint.shape(f"{module}.weight", rank)[axis]

    def _mark_read(self, *modules: str) -> None:
        self.unread -= {name for name in self.unread if name.rpartition(".")[0] in modules}

    def _conv(self, name: str, pair: tuple[str, str], op: ops.Conv, *inputs: Tensor) -> Tensor:
        stem = pair == self.naming.stem
        channels = self.layers.graph.inputs[0].shape[0] if stem else inputs[0].shape[-1]
        self._mark_read(*pair)
        return self.layers.conv(name, op, self.layers.filters(*pair, op, channels), *inputs)

    def _block(self, x: Tensor, stage: int, block: int) -> Tensor:
        name, config = f"layer{stage + 1}.{block}", self.checkpoint.config
        halves = block == 0 and (stage > 0 or config.get("downsample_in_first_stage", False))
        stride = (2, 2) if halves else (1, 1)
        windows, growth = ((1, 3, 1), (1, 1, 4)) if self.bottleneck else ((3, 3), (1, 1))
        strided = int(self.bottleneck and not config.get("downsample_in_bottleneck", False))
        pairs = [Naming.at(self.naming.layer, stage, block, i) for i in range(len(windows))]
        usual = STAGE_WIDTHS[min(stage, 3)]
        widths = [self._size(p[0], 4, 0, usual * g) for p, g in zip(pairs, growth, strict=True)]

        shortcut = x
        if halves or widths[-1] != x.shape[-1]:
            pair = Naming.at(self.naming.shortcut, stage, block)
            shortcut = self._conv(
                f"{name}.downsample", pair, ops.Conv(widths[-1], (1, 1), stride), x
            )
        for index, (pair, width, size) in enumerate(zip(pairs, widths, windows, strict=True)):
            step = stride if index == strided else (1, 1)
            op = ops.Conv(width, (size, size), step, (size // 2, size // 2), "relu")
            residual = [shortcut] if pair == pairs[-1] else []
            x = self._conv(f"{name}.conv{index + 1}", pair, op, x, *residual)
        return x

    def build(self, image_size: tuple[int, int]) -> Graph:
        graph, stem, head = self.layers.graph, self.naming.stem, self.naming.head
        x = self.layers.pixels(self._size(stem[0], 4, 1, seeded=3), image_size)
        width = self._size(stem[0], 4, 0, seeded=STAGE_WIDTHS[0])
        x = self._conv("conv1", stem, ops.Conv(width, (7, 7), (2, 2), (3, 3), "relu"), x)
        x = graph.add("maxpool", ops.MaxPool((3, 3), (2, 2), (1, 1)), x)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = self._block(x, stage, block)
        x = graph.add("avgpool", ops.MeanPool(), x)
        classes = self._size(head, 2, 0, seeded=1000)
        weights = {
            "weight": self.checkpoint.take(f"{head}.weight", classes, x.shape[-1]),
            "bias": self.checkpoint.take(f"{head}.bias", classes),
        }
        graph.add("fc", ops.Linear(classes), x, weights=weights)
        # Ignoring, say, a squeeze-and-excitation layer would silently compute another network.
        if inner := sorted(n for n in self.unread if n.startswith(("layer", "resnet.encoder."))):
            raise self.checkpoint.unimplemented(f"a layer beyond a plain ResNet's ({inner[0]})")
        return graph.finish()


def _build(checkpoint: Checkpoint, workload: Workload) -> Graph:
    assert workload.image_size
    checkpoint.require("hidden_act", "relu")
    variant = checkpoint.setting("architecture", str, "resnet18")
    if not PLAIN_TIMM_NAME.fullmatch(variant):
        raise checkpoint.unimplemented(f"the ResNet variant {variant}")
    return _ResNet(checkpoint).build(workload.image_size)


ARCHITECTURE = Architecture(
    name="resnet",
    recognises=_recognises,
    build=_build,
    builtins={
        "resnet18": {"depths": (2, 2, 2, 2), "deep": False},
        "resnet34": {"depths": (3, 4, 6, 3), "deep": False},
        "resnet50": {"depths": (3, 4, 6, 3), "deep": True},
    },
    usual_workload=lambda _: Workload(image_size=(224, 224)),
    workload_of=lambda x: Workload(image_size=(x[2], x[3]) if len(x) == 4 else None),
)
