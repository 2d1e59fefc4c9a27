"""WeSpeaker's speaker embedding: a filterbank, ResNet-34 and masked statistics pooling.

Three layouts load: pyannote's, WeSpeaker's own (no `resnet.` prefix) and speakrs's (batch norms
already folded). Upstream's image is frequency by time. Here it is time by frequency, as the
filterbank writes it, so the filters and the last linear are transposed to match.
"""

import numpy as np

from tunebench.frontends.architectures.layers import Layers, linear, named, relu
from tunebench.frontends.architectures.speaker_segmentation import SAMPLE_RATE, SAMPLES
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.graph import Tensor
from tunebench.ir.precision import Array
from tunebench.ir.values import PlainGraph, Value, operation

FILTERBANK = ops.Filterbank()
PCM_SCALE, LOWEST_HZ = 32768, 20
STAGES = ((32, 3), (64, 4), (128, 6), (256, 3))
SPEAKERS, MASK_FRAMES, EMBEDDING_SIZE = 3, 589, 256


def _mel_filters() -> Array:
    hertz = np.array([LOWEST_HZ, *np.fft.rfftfreq(FILTERBANK.fft, 1 / SAMPLE_RATE)])
    lowest, *mels = 1127 * np.log1p(hertz / 700)
    corners, spacing = np.linspace(lowest, mels[-1], FILTERBANK.bins + 2, retstep=True)
    triangles: Array = np.maximum(0, 1 - np.abs(mels - corners[1:-1, None]) / spacing)
    return triangles


def _trunk(layers: Layers, x: Value) -> Value:
    folded = any(name.endswith(".weight_bias") for name in layers.checkpoint.names)

    def conv_norm(conv: str, norm: str, op: ops.Conv, x: Value) -> Value:
        y = named(f"resnet.{conv}", layers.conv(conv, op, x, biased=folded, swap_axes=True))
        return y if folded else layers.batch_norm(norm, y)

    def three_by_three(width: int, stride: ops.Pair = (1, 1)) -> ops.Conv:
        return ops.Conv(width, (3, 3), stride, (1, 1))

    x = relu(conv_norm("conv1", "bn1", three_by_three(STAGES[0][0]), x))
    for stage, (width, depth) in enumerate(STAGES, 1):
        for index in range(depth):
            block, shortcut, stride = f"layer{stage}.{index}", x, (1, 1)
            if width != x.shape[-1]:
                stride = (2, 2)
                project = ops.Conv(width, (1, 1), stride)
                shortcut = conv_norm(f"{block}.shortcut.0", f"{block}.shortcut.1", project, x)
            x = relu(conv_norm(f"{block}.conv1", f"{block}.bn1", three_by_three(width, stride), x))
            x = conv_norm(f"{block}.conv2", f"{block}.bn2", three_by_three(width), x)
            x = relu(x + shortcut)
    return x


def _build(checkpoint: Checkpoint, workload: Workload) -> PlainGraph:
    layers = Layers(checkpoint)
    if any(f"layer{n}.{end}.conv1.weight" in checkpoint for n, (_, end) in enumerate(STAGES, 1)):
        raise checkpoint.unimplemented("a trunk deeper than ResNet-34")
    if "seg_2.weight" in checkpoint:
        raise checkpoint.unimplemented("a second embedding layer (seg_2)")
    waveform = layers.input(Tensor("waveform", (SAMPLES,), "float32", "waveform"), (1, SAMPLES))
    frame_weights = Tensor("masks", (SPEAKERS, MASK_FRAMES), "float32", "frame_weights")
    masks = layers.input(frame_weights, seen_as=(MASK_FRAMES,), rows=SPEAKERS)

    window = PCM_SCALE * np.hamming(FILTERBANK.frame)
    x = _trunk(layers, operation("fbank", FILTERBANK, waveform, window=window, mel=_mel_filters()))
    frequencies, channels = x.shape[2:]
    x = operation("resnet.pool", ops.StatsPool(SPEAKERS), x, masks)

    weight = layers.take("seg_1.weight", EMBEDDING_SIZE, x.shape[-1])
    weight = weight.reshape(-1, channels, frequencies).transpose(0, 2, 1).reshape(*weight.shape)
    x = linear("resnet.seg_1", x, weight, layers.take("seg_1.bias", EMBEDDING_SIZE))
    return layers.finish(x, seen_as=(EMBEDDING_SIZE,), rows=SPEAKERS, gives_features=True)


ARCHITECTURE = Architecture(
    name="embedding",
    recognises=lambda checkpoint: any(
        "seg_1." in name or "layer2.0.shortcut.0." in name for name in checkpoint.names
    ),
    build=_build,
    builtins={"embedding": {}},
    # The head that it was trained with, and the constants of an ONNX export.
    unused_tensors=r"projection\..*|[^.]+",
)
