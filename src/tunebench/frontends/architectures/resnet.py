"""ResNets with basic or bottleneck blocks, as timm, torchvision and transformers store them."""

from dataclasses import dataclass
from itertools import count, takewhile

from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.layers import Layers
from tunebench.frontends.architectures.resnet_config import read_resnet_config
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.ops import Access, Call, Load, Map

STAGE_WIDTHS = (64, 128, 256, 512)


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
    if _naming(checkpoint) == TRANSFORMERS:  # RegNet and others have these names too.
        return checkpoint.config.get("model_type") in ("resnet", None)
    return any(name.startswith("layer1.0.") for name in checkpoint.names)


class _ResNet:
    """Reads widths off the tensors, and whatever else the config leaves to them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.layers = checkpoint, Layers(checkpoint)
        self.naming, self.config = _naming(checkpoint), read_resnet_config(checkpoint)
        self.bottleneck = self.config.bottleneck
        if self.bottleneck is None:
            self.bottleneck = self._stores(0, 0, layer=2)
        stored = list(takewhile(bool, map(self._depth, count())))
        named = self.config.depths or stored
        # A network may keep the name of the one that it was cut from. Its head shows a lost stage.
        cut_short = self.naming == TORCHVISION and 0 < len(stored) < len(named)
        self.depths = stored if cut_short else named

    def _stores(self, stage: int, block: int, layer: int) -> bool:
        conv, norm = Naming.at(self.naming.layer, stage, block, layer)
        return f"{conv}.weight" in self.checkpoint or f"{norm}.weight" in self.checkpoint

    def _depth(self, stage: int) -> int:
        return next(block for block in count() if not self._stores(stage, block, layer=0))

    def _size(self, module: str, rank: int, axis: int, seeded: int) -> int:
        if self.checkpoint.seeded:
            return seeded
        return self.checkpoint.shape(f"{module}.weight", rank)[axis]

    def _conv(self, name: str, pair: tuple[str, str], op: ops.Conv, *inputs: Tensor) -> Tensor:
        stem = pair == self.naming.stem
        channels = self.layers.graph.inputs[0].shape[0] if stem else inputs[0].shape[-1]
        return self.layers.conv(name, op, self.layers.filters(*pair, op, channels), *inputs)

    def _block(self, x: Tensor, stage: int, block: int) -> Tensor:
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
            shortcut = self._conv(
                f"{name}.downsample", pair, ops.Conv(widths[-1], (1, 1), stride), x
            )
        for index, (pair, width, size) in enumerate(zip(pairs, widths, windows, strict=True)):
            step = stride if index == strided else (1, 1)
            op = ops.Conv(width, (size, size), step, (size // 2, size // 2), "relu")
            residual = [shortcut] if pair == pairs[-1] else []
            x = self._conv(f"{name}.conv{index + 1}", pair, op, x, *residual)
        return x

    def _pool(self, x: Tensor) -> Tensor:
        graph, kind = self.layers.graph, self.config.pool
        if kind == "avg":
            return graph.add("avgpool", ops.MeanPool(), x)
        height, width, channels = x.shape
        peak = graph.add("global_pool.max", ops.MaxPool((height, width), (1, 1)), x)
        if kind == "max":
            return graph.add("global_pool", Map((channels,), (Load(0, Access((1,))),)), peak)
        mean = graph.add("avgpool", ops.MeanPool(), x)
        if kind == "avgmax":
            loads = Load(0, Access((1,))), Load(1, Access((1,)))
            op = Map((channels,), (*loads, Call("add", (0, 1)), 0.5, Call("multiply", (2, 3))))
        else:  # One after the other: each is zero outside its half.
            halves = (
                Load(n, Access((1,), box=((n * channels, (n + 1) * channels),))) for n in (0, 1)
            )
            op = Map((2 * channels,), (*halves, Call("add", (0, 1))))
        return graph.add("global_pool", op, mean, peak)

    def _classify(self, x: Tensor) -> None:
        head = self.naming.head
        classes = self.config.classes or heads.label_count(self.checkpoint, head)
        weights = {
            "weight": self.checkpoint.take(f"{head}.weight", classes, x.shape[-1]),
            "bias": self.checkpoint.take(f"{head}.bias", classes),
        }
        self.layers.graph.add("fc", ops.Linear(classes), x, weights=weights)

    def build(self, image_size: tuple[int, int]) -> Graph:
        graph, stem = self.layers.graph, self.naming.stem
        x = self.layers.pixels(self._size(stem[0], 4, 1, seeded=3), image_size)
        width = self._size(stem[0], 4, 0, seeded=STAGE_WIDTHS[0])
        x = self._conv("conv1", stem, ops.Conv(width, (7, 7), (2, 2), (3, 3), "relu"), x)
        x = graph.add("maxpool", ops.MaxPool((3, 3), (2, 2), (1, 1)), x)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = self._block(x, stage, block)
        if not self.config.pool:
            self.layers.channels_first("features", x)
        elif self.config.classes == 0:
            self._pool(x)
        else:
            self._classify(self._pool(x))
        return graph.finish()


def _build(checkpoint: Checkpoint, workload: Workload) -> Graph:
    assert workload.image_size
    return _ResNet(checkpoint).build(workload.image_size)


ARCHITECTURE = Architecture(
    name="resnet",
    recognises=_recognises,
    build=_build,
    builtins={name: {"architecture": name} for name in ("resnet18", "resnet34", "resnet50")},
    usual_workload=lambda _: Workload(image_size=(224, 224)),
    workload_of=lambda x: Workload(image_size=(x[2], x[3]) if len(x) == 4 else None),
    has_features=True,
)
