"""pyannote's speaker segmentation: SincNet, a bidirectional LSTM and three linears.

Two layouts load: pyannote's PyTorch state dict, and the ONNX initializers that speakrs keeps.
"""

import numpy as np

from tunebench.errors import TensorMissingError
from tunebench.frontends.architectures.layers import Layers, linear
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.graph import Tensor
from tunebench.ir.precision import Array
from tunebench.ir.values import PlainGraph, Value, apply, operation
from tunebench.ir.weights import AnyArray

SAMPLES, SAMPLE_RATE = 160_000, 16_000
BANDS, HALF_TAPS, MIN_HZ = 40, 125, 50
SINC = "sincnet.conv1d.0.filterbank"
LSTM = ops.Lstm(hidden=128, layers=4)
NORM_EPS = 1e-5
LEAKY_RELU = ops.Activate("leaky_relu")
LINEARS = {
    "linear.0": (128, LEAKY_RELU),
    "linear.1": (128, LEAKY_RELU),
    "classifier": (7, ops.Activate("log_softmax")),
}


def _sinc_filters(checkpoint: Checkpoint) -> Array:
    """The learned band-pass filters [80, 251]: 40 even ones, then 40 odd ones."""
    low, band, window, phase = (
        np.asarray(checkpoint.take(f"{SINC}.{name}", *shape), np.float64)
        for name, shape in (
            ("low_hz_", (BANDS, 1)),
            ("band_hz_", (BANDS, 1)),
            ("window_", (HALF_TAPS,)),
            ("n_", (1, HALF_TAPS)),
        )
    )
    if checkpoint.seeded:  # Frequencies and a window, in place of weights near zero.
        low, band = 4000 * low, 250 * band
        window = np.hamming(2 * HALF_TAPS + 1)[:HALF_TAPS]
        phase = 2 * np.pi * np.arange(-HALF_TAPS, 0)[None] / SAMPLE_RATE
    low = MIN_HZ + np.abs(low)
    high = np.clip(low + MIN_HZ + np.abs(band), MIN_HZ, SAMPLE_RATE / 2)
    with np.errstate(invalid="ignore", divide="ignore"):
        gain = window / (phase * (high - low))
    even = (np.sin(high * phase) - np.sin(low * phase)) * gain
    odd = (np.cos(low * phase) - np.cos(high * phase)) * gain
    centre = np.ones((BANDS, 1))
    filters = np.block([[even, centre, even[:, ::-1]], [odd, 0 * centre, -odd[:, ::-1]]])
    return checkpoint.finite(SINC, filters)


def _sincnet(layers: Layers, waveform: Value) -> Value:
    x = layers.norm("sincnet.wav_norm1d", ops.InstanceNorm(NORM_EPS), waveform)
    for index in range(3):
        name, module = f"sincnet.conv{index}", f"sincnet.conv1d.{index}"
        if index == 0:
            op = ops.Conv(2 * BANDS, (1, 2 * HALF_TAPS + 1), (1, 10))
            weight: AnyArray = _sinc_filters(layers.checkpoint)[:, None, :, None]
            x = apply("abs", operation(name, op, x, weight=weight, bias=np.zeros(op.channels)))
        else:
            op = ops.Conv(60, (1, 5))
            weight = layers.take(f"{module}.weight", op.channels, x.shape[-1], 5)
            bias = layers.take(f"{module}.bias", op.channels)
            x = operation(name, op, x, weight=weight.transpose(0, 2, 1)[:, None], bias=bias)
        x = operation("", ops.MaxPool((1, 3), (1, 3)), x)
        x = layers.norm(f"sincnet.norm1d.{index}", ops.InstanceNorm(NORM_EPS), x)
        x = operation("", LEAKY_RELU, x)
    return x


def _initializers(checkpoint: Checkpoint, operator: str, count: int) -> list[str]:
    """An export numbers its initializers in order of use, from an arbitrary start."""
    prefix = f"onnx::{operator}_"
    numbers = [name.removeprefix(prefix) for name in checkpoint.names if name.startswith(prefix)]
    names = [prefix + number for number in sorted(filter(str.isdecimal, numbers), key=int)]
    if len(names) != count:
        raise TensorMissingError(
            f"{checkpoint.origin} has {len(names)} tensors named {prefix}<n>, expected {count}. "
            "Check that the file is a whole segmentation model."
        )
    return names


def _pytorch_lstm_layer(checkpoint: Checkpoint, layer: int, width: int) -> list[Array]:
    def both(name: str, *shape: int) -> Array:
        names = (f"lstm.{name}_l{layer}{way}" for way in ("", "_reverse"))
        return np.stack([np.asarray(checkpoint.take(n, 4 * LSTM.hidden, *shape)) for n in names])

    bias = both("bias_ih") + both("bias_hh")
    return [both("weight_ih", width), bias, both("weight_hh", LSTM.hidden)]


def _onnx_lstm_layer(checkpoint: Checkpoint, layer: int, width: int) -> list[Array]:
    gates = 4 * LSTM.hidden
    b, w, r = _initializers(checkpoint, "LSTM", 3 * LSTM.layers)[3 * layer : 3 * layer + 3]
    stored = [
        checkpoint.take(w, 2, gates, width),
        np.asarray(checkpoint.take(b, 2, 2 * gates)).reshape(2, 2, gates).sum(1),
        checkpoint.take(r, 2, gates, LSTM.hidden),
    ]
    iofg_as_ifgo = np.arange(gates).reshape(4, -1)[[0, 2, 3, 1]].ravel()
    return [np.asarray(tensor)[:, iofg_as_ifgo] for tensor in stored]


def _build(checkpoint: Checkpoint, workload: Workload) -> PlainGraph:
    layers = Layers(checkpoint)
    exported = any(name.startswith("onnx::LSTM_") for name in checkpoint.names)
    waveform = Tensor("waveform", (1, SAMPLES, 1), "float32", "waveform")
    x = _sincnet(layers, layers.input(waveform, seen_as=(1, SAMPLES)))

    weights: dict[str, Array] = {}
    read_layer = _onnx_lstm_layer if exported else _pytorch_lstm_layer
    for layer in range(LSTM.layers):
        width = 2 * LSTM.hidden if layer else x.shape[-1]
        weight, bias, weights[f"{layer}.recurrent"] = read_layer(checkpoint, layer, width)
        weights |= {f"{layer}.weight": weight.reshape(-1, width), f"{layer}.bias": bias.ravel()}
    x = operation("lstm", LSTM, x, **weights)

    for index, (name, (channels, activation)) in enumerate(LINEARS.items()):
        if exported:
            stored = _initializers(checkpoint, "MatMul", len(LINEARS))[index]
            matrix = checkpoint.take(stored, x.shape[-1], channels).transpose(1, 0)
            x = linear(name, x, matrix, checkpoint.take(f"{name}.bias", channels))
        else:
            x = layers.linear(name, channels, x)
        x = operation("", activation, x)
    return layers.finish(x, seen_as=x.shape[2:])


ARCHITECTURE = Architecture(
    name="segmentation",
    recognises=lambda checkpoint: any(name.startswith("sincnet.") for name in checkpoint.names),
    build=_build,
    builtins={"segmentation": {}},
    unused_tensors=r"[^.]+",  # The constants of an ONNX export.
)
