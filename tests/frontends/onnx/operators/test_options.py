"""Options and sizes that ONNX's own cases leave out, with ONNX Runtime as the judge."""

from itertools import product

import numpy as np
import pytest
from support.doubles.emulator import needs_the_emulator
from support.onnx_models import (
    check_boundaries,
    error_against_onnx_runtime,
    on_the_emulator,
    random_inputs,
    save,
)

import tunebench
from tunebench.frontends import open_network
from tunebench.ir.precision import PRECISIONS

IMAGE, VOLUME = "float[N, 4, 5, 7] x", "float[N, 4, 5, 6, 3] x"


def sampling(mode, padding, corners, axes=2):
    inputs = f"{IMAGE}, float[N, 3, 6, 2] g" if axes == 2 else f"{VOLUME}, float[N, 2, 3, 4, 3] g"
    options = f'mode="{mode}", padding_mode="{padding}", align_corners={corners}'
    return inputs, f"y = GridSample<{options}>(x, g)", {}


def recurrence(operator, direction, options="", lengths="", hidden=6):
    """Each state beside the last ones."""
    rows, ways = {"RNN": 1, "GRU": 3, "LSTM": 4}[operator] * hidden, 1 + ("bi" in direction)
    last = "h, c" if operator == "LSTM" else "h"
    body = f"""t = Transpose<perm=[1, 0, 2]>(x) s = Transpose<perm=[1, 0, 2]>(start)
        a, {last} = {operator}<hidden_size={hidden}, direction="{direction}" {options}>
            (t, w, r, b, {lengths or '""'}, s)
        both = Concat<axis=0>({last}) l = Transpose<perm=[1, 0, 2]>(both) f = Flatten(l)
        e = Transpose<perm=[2, 0, 1, 3]>(a) g = Flatten(e) y = Concat<axis=1>(f, g)"""
    inputs = f"float[N, 5, 3] x, float[N, {ways}, {hidden}] start, int32[N] lengths"
    weights = {"w": (ways, rows, 3), "b": (ways, 2 * rows)}
    r = np.random.default_rng(1).standard_normal((ways, rows, hidden), np.float32) / hidden
    return inputs, body, weights | {"r": r}


def fourier(options, parts, points):
    body = f"y = DFT<{options}>(x, points, axis)"
    return f"float[N, 9, 3, {parts}] x", body, {"points": points, "axis": 1}


def resizing(options, *scales):
    return IMAGE, f'y = Resize<{options}>(x, "", s)', {"s": np.float32([1, 1, *scales])}


PADDINGS = "zeros", "border", "reflection"
MODELS = {
    **{
        f"GridSample {each}": sampling(*each)
        for each in product(("nearest", "linear", "cubic"), PADDINGS, (0, 1))
    },
    **{f"GridSample of a volume, {each}": sampling("linear", each, 0, 3) for each in PADDINGS},
    "GRU": recurrence("GRU", "bidirectional", ", linear_before_reset=1"),
    "GRU that resets first": recurrence("GRU", "reverse", ', activations=["Sigmoid", "Relu"]'),
    "RNN": recurrence("RNN", "bidirectional", ', activations=["Relu", "Tanh"]'),
    **{
        f"{operator} with lengths, {direction}": recurrence(operator, direction, "", "lengths")
        for operator, direction in product(("GRU", "LSTM", "RNN"), ("forward", "bidirectional"))
    },
    "STFT": ("float[N, 200, 1] x", "y = STFT(x, step, w)", {"step": 24, "w": (64,)}),
    "STFT as PyTorch writes it": ("float[N, 99] x", 'y = STFT(x, n, "", n)', {"n": 16}),
    "STFT, complex": ("float[N, 50, 2] x", 'y = STFT<onesided=0>(x, n, "", n)', {"n": 16}),
    "DFT, padded": fourier("onesided=1", 1, 16),
    "DFT, cut and inverse": fourier("inverse=1", 2, 8),
    "Keras's upsampling": resizing(
        'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"', 3, 1.5
    ),
    "antialias": resizing('mode="linear", antialias=1', 0.4, 0.3),
    "antialias up and down": resizing('mode="cubic", antialias=1, exclude_outside=1', 2, 0.6),
    "Conv of a volume": (
        VOLUME,
        "y = Conv<group=2, strides=[2, 1, 1], dilations=[2, 1, 1], pads=[2, 1, 0, 1, 1, 0]>"
        "(x, w, b)",
        {"w": (6, 2, 2, 3, 2), "b": (6,)},
    ),
    "ConvTranspose of a volume": (
        VOLUME,
        "y = ConvTranspose<group=2, strides=[2, 1, 2], pads=[1, 1, 0, 0, 1, 0]>(x, w, b)",
        {"w": (4, 3, 3, 3, 2), "b": (6,)},
    ),
    "pools of a volume": (
        VOLUME,
        "a = MaxPool<kernel_shape=[2, 2, 2]>(x) y = LpPool<kernel_shape=[2, 3, 1], p=3>(a)",
        {},
    ),
    "Col2Im": (
        "float[N, 12, 8] x",
        "y = Col2Im<strides=[2, 3], dilations=[1, 2], pads=[1, 0, 0, 2]>(x, image, block)",
        {"image": [8, 8], "block": [2, 3]},
    ),
    "a spatial transformer": (
        f"{IMAGE}, float[N, 2, 3] theta",
        "size = Shape(x) g = AffineGrid(theta, size) y = GridSample(x, g)",
        {},
    ),
    "standardised and shrunk": (
        IMAGE,
        "a = MeanVarianceNormalization<axes=[2, 3]>(x) b = Shrink<bias=0.5>(a) "
        "y = CenterCropPad<axes=[2, 3]>(b, size)",
        {"size": [2, 10]},
    ),
    "LRN": (IMAGE, "y = LRN<size=3, alpha=0.5>(x)", {}),
    "inverse functions": (
        IMAGE,
        "t = Tanh(x) a = Asin(t) b = Atanh(t) c = Cosh(x) d = Add(c, c) e = Acosh(d) f = Atan(x) "
        "y = Sum(a, b, e, f)",
        {},
    ),
}
ON_KERNELS = (
    *("GridSample ('linear', 'zeros', 0)", "GridSample ('cubic', 'reflection', 1)", "GRU", "RNN"),
    *("LSTM with lengths, bidirectional", "STFT", "Conv of a volume", "LRN", "inverse functions"),
)


def model_and_inputs(name, folder):
    inputs, body, weights = MODELS[name]
    path = save(folder / "m.onnx", f"({inputs}) => (float[] y) {{ {body} }}", 20, **weights)
    graph, rng = open_network(str(path)).graph(), np.random.default_rng(0)
    assert graph.batched
    given = {p.tensor.name: rng.standard_normal((3, *p.shape), np.float32) for p in graph.inputs}
    return path, given | ({"lengths": np.int32([5, 2, 1])} if "lengths" in given else {})


@pytest.mark.parametrize("name", MODELS)
def test_it_keeps_rows_apart_matches_onnx_runtime_and_can_be_tuned(name, tmp_path):
    path, inputs = model_and_inputs(name, tmp_path)
    assert error_against_onnx_runtime(tunebench.load(path, backend="cpu"), path, inputs) < 1e-5
    check_boundaries(path)


def test_a_convolution_whose_weights_are_computed(tmp_path):
    text = """(float[2, 4, 5, 7] x, float[6, 2, 3, 2] w) => (float[] y) {
        y = Conv <group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]> (x, w, b)
    }"""
    path = save(tmp_path / "m.onnx", text, b=(6,))
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, random_inputs(path, 1)) < 1e-5


@pytest.mark.slow
@needs_the_emulator
@pytest.mark.parametrize("name", ON_KERNELS)
def test_it_is_right_on_our_kernels_in_fp16(name, tmp_path):
    path, inputs = model_and_inputs(name, tmp_path)
    error = error_against_onnx_runtime(on_the_emulator(path, "fp16"), path, inputs)
    assert error < PRECISIONS["fp16"].model_error
    check_boundaries(path, "fp16")
