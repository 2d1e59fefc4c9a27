"""The speaker models' own operations against PyTorch's, and transformers' Kaldi filterbank."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.saved import seeded_tensors

import tunebench
from tunebench.frontends import open_network
from tunebench.ir.reference import exact

torch = pytest.importorskip("torch", reason="needs the upstream extra")
audio = pytest.importorskip("transformers.audio_utils")
F = torch.nn.functional

WAVEFORM = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 1, 160000)).astype(np.float32)


def test_the_filterbank_is_kaldis():
    fbank = open_network("builtin://embedding").graph().boundaries[0]
    mel = audio.mel_filter_bank(
        257, 80, 20, 8000, 16000, mel_scale="kaldi", triangularize_in_mel_space=True
    )
    kaldi = {
        "power": 2.0,
        "center": False,
        "preemphasis": 0.97,
        "remove_dc_offset": True,
        "mel_floor": 2**-23,
    }
    theirs = audio.spectrogram(
        32768 * WAVEFORM[0, 0],
        np.hamming(400),
        400,
        160,
        512,
        mel_filters=mel,
        log_mel="log",
        **kaldi,
    ).T
    assert np.allclose(
        exact(fbank.op, fbank.weights, [WAVEFORM[:1, 0]])[0, :, :, 0],
        theirs - theirs.mean(0),
        atol=1e-4,
    )


def segmentation_tensors():
    sinc, taps = "sincnet.conv1d.0.filterbank.", np.arange(125)
    bands = {
        "low_hz_": np.linspace(30, 7000, 40)[:, None],
        "band_hz_": np.full((40, 1), 90),
        "window_": np.hamming(251)[:125],
        "n_": (taps[None] - 125) * 2 * np.pi / 16000,
    }
    tensors = {
        name: 1.5 * t if t.ndim > 1 else t for name, t in seeded_tensors("segmentation").items()
    }
    return tensors | {sinc + name: values.astype(np.float32) for name, values in bands.items()}


def pytorch_segmentation(tensors, sinc_filters):
    t, x = {name: torch.tensor(values) for name, values in tensors.items()}, torch.tensor(WAVEFORM)

    def of(module):
        return {"weight": t[f"{module}.weight"], "bias": t[f"{module}.bias"]}

    x = F.conv1d(
        F.instance_norm(x, **of("sincnet.wav_norm1d")), torch.tensor(sinc_filters), stride=10
    ).abs()
    for index in range(3):
        x = F.conv1d(x, **of(f"sincnet.conv1d.{index}")) if index else x
        x = F.leaky_relu(F.instance_norm(F.max_pool1d(x, 3), **of(f"sincnet.norm1d.{index}")))
    lstm = torch.nn.LSTM(60, 128, 4, batch_first=True, bidirectional=True)
    lstm.load_state_dict(
        {name[5:]: values for name, values in t.items() if name.startswith("lstm.")}
    )
    x = F.leaky_relu(F.linear(lstm(x.transpose(1, 2))[0], **of("linear.0")))
    return (
        F.linear(F.leaky_relu(F.linear(x, **of("linear.1"))), **of("classifier"))
        .log_softmax(-1)
        .numpy()
    )


def as_exported(tensors):
    """ONNX stacks the directions, orders the gates i, o, f, g and transposes the linears."""
    exported = {name: t for name, t in tensors.items() if not name.startswith("lstm.")}

    def stacked(name):
        return np.stack(
            [
                np.concatenate(
                    [np.split(tensors[f"lstm.{name}{way}"], 4)[gate] for gate in (0, 3, 1, 2)]
                )
                for way in ("", "_reverse")
            ]
        )

    for layer in range(4):
        biases = np.hstack([stacked(f"bias_ih_l{layer}"), stacked(f"bias_hh_l{layer}")])
        for offset, values in enumerate(
            [biases, stacked(f"weight_ih_l{layer}"), stacked(f"weight_hh_l{layer}")]
        ):
            exported[f"onnx::LSTM_{90 + 5 * layer + offset}"] = (
                values  # Passes 99, so text order is wrong.
            )
    for number, name in enumerate(["linear.0", "linear.1", "classifier"], 998):
        exported[f"onnx::MatMul_{number}"] = exported.pop(f"{name}.weight").T.copy()
    return exported


@pytest.mark.parametrize("layout", [dict, as_exported])
def test_segmentation_in_both_layouts(layout, backend, tmp_path):
    tensors = segmentation_tensors()
    save_file(layout(tensors), tmp_path / "model.safetensors")
    filters = open_network(str(tmp_path)).graph().boundaries[1].weights["weight"][..., 0]
    theirs, ours = (
        pytorch_segmentation(tensors, filters),
        tunebench.load(tmp_path, backend=backend)(WAVEFORM),
    )
    assert np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - theirs.mean()) < 1e-4


def pytorch_embedding(tensors, features, masks):
    t = {name: torch.tensor(values) for name, values in tensors.items()}

    def conv(x, name, norm, stride=1):
        x = F.conv2d(
            x, t[f"{name}.weight"], stride=stride, padding=t[f"{name}.weight"].shape[2] // 2
        )
        return F.batch_norm(
            x, *(t[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    x = conv(torch.tensor(features).permute(0, 3, 2, 1).float(), "conv1", "bn1").relu()
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        for block in (f"layer{stage}.{index}" for index in range(depth)):
            stride = 2 if f"{block}.shortcut.0.weight" in t else 1
            y = conv(
                conv(x, f"{block}.conv1", f"{block}.bn1", stride).relu(),
                f"{block}.conv2",
                f"{block}.bn2",
            )
            x = (
                y + (conv(x, f"{block}.shortcut.0", f"{block}.shortcut.1", 2) if stride == 2 else x)
            ).relu()
    rows, shares = (
        x.flatten(1, 2)[0].numpy(),
        F.interpolate(torch.tensor(masks)[None], 125)[0].numpy(),
    )
    pooled = [
        np.r_[np.average(rows, 1, m), [max(np.cov(row, aweights=m), 1e-10) ** 0.5 for row in rows]]
        for m in shares
    ]
    return np.array(pooled) @ tensors["seg_1.weight"].T + tensors["seg_1.bias"]


def test_embedding(backend):
    masks, fbank = (
        np.random.default_rng(1).random((3, 589)),
        open_network("builtin://embedding").graph().boundaries[0],
    )
    theirs = pytorch_embedding(
        seeded_tensors("embedding"), exact(fbank.op, fbank.weights, [WAVEFORM[:1, 0]]), masks
    )
    ours = tunebench.load("builtin://embedding", backend=backend)(WAVEFORM[:1], masks)
    assert np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 1e-4
