import json
import re

import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import save_file
from support import ROOT
from support.saved import save_folder
from support.tiny import RESNET_CONFIG, images, tiny_tensors

import tunebench
from tunebench import errors
from tunebench.files import write_atomically
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.frontends.sources import locate
from tunebench.ir import ops, reference

CONV = "layer1.0.conv1.weight"


def with_value(name, index, value):
    tensors = tiny_tensors()
    tensors[name][index] = value
    return tensors


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        (
            {k: v for k, v in tiny_tensors().items() if k != CONV},
            errors.TensorMissingError,
            f"tensor {CONV} is missing",
        ),
        (
            {k: v for k, v in tiny_tensors().items() if k != "bn1.running_var"},
            errors.TensorMissingError,
            "bn1.running_var is missing",
        ),
        (
            tiny_tensors() | {CONV: np.ones((8, 8, 3, 3), np.int8)},
            errors.TensorTypeError,
            "has type I8, expected one of F32",
        ),
        (
            tiny_tensors() | {CONV: np.ones((8, 4, 3, 3), np.float32)},
            errors.TensorShapeError,
            "shape [8, 4, 3, 3], expected [8, 8, 3, 3]",
        ),
        (
            tiny_tensors() | {"fc.weight": np.ones(8, np.float32)},
            errors.TensorShapeError,
            "fc.weight has shape [8], expected 2 axes",
        ),
        (
            with_value(CONV, (1, 2, 0, 1), np.nan),
            errors.NonFiniteError,
            f"{CONV} holds nan at index [1, 2, 0, 1]",
        ),
        (
            with_value("bn1.running_var", 3, -1),
            errors.NonFiniteError,
            "sqrt(running_var) holds nan at index [3]",
        ),
        (
            tiny_tensors() | {"layer1.0.se.fc1.weight": np.ones(1, np.float32)},
            errors.SourceError,
            "layer1.0.se.fc1.weight",
        ),
        (
            {"wte.weight": np.ones(1, np.float32)},
            errors.UnknownArchitectureError,
            "tensors such as ['wte.weight']",
        ),
        (
            {"encoder.layer.0.x": np.ones(1, np.float32)},
            errors.SourceError,
            "needs its config.json",
        ),
        (
            {"sincnet.x": np.ones(1, np.float32)},
            errors.TensorMissingError,
            "sincnet.wav_norm1d.weight",
        ),
    ],
)
def test_bad_tensors_are_named_with_their_file(tmp_path, tensors, error, message):
    save_file(tensors, tmp_path / "bad.safetensors")
    architecture = "resnet" if "conv1.weight" in tensors else None
    with pytest.raises(error, match=f"bad.safetensors.*{re.escape(message)}"):
        tunebench.load(tmp_path, architecture=architecture, backend="cpu")


def test_a_weight_outside_fp16s_range_is_refused_for_fp16_alone(tmp_path):
    save_folder(tmp_path, with_value("fc.weight", (2, 5), -1e5), RESNET_CONFIG)
    with pytest.raises(
        errors.Fp16RangeError, match=r"fc.weight .* holds -100000 at index \[2, 5\]"
    ):
        open_network(str(tmp_path)).graph().check_weights(["fp16"])
    assert np.isfinite(tunebench.load(tmp_path, backend="cpu")(images(1))).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not safetensors"),
        (b"<html>Not found</html>", "not safetensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"PK\x03\x04rest", "a PyTorch pickle"),
        (None, "cut short"),
    ],
)
def test_a_file_that_is_not_safetensors_is_named(tmp_path, content, message):
    path = tmp_path / "model.safetensors"
    save_file(tiny_tensors(), path)
    path.write_bytes(path.read_bytes()[:-9] if content is None else content)
    with pytest.raises(errors.WeightsFileError, match=f"model.safetensors.*{message}"):
        open_network(str(path))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur18"}, "the ResNet variant resnetblur18"),
        ({"hidden_act": "silu"}, "hidden_act: 'silu'"),
        (
            {
                "model_type": "bert",
                "max_position_embeddings": 9,
                "position_embedding_type": "relative_key",
            },
            "relative_key",
        ),
    ],
)
def test_a_config_feature_that_is_not_implemented_is_named_not_ignored(tmp_path, config, message):
    save_file(tiny_tensors(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(errors.UnknownArchitectureError, match=message):
        open_network(str(tmp_path)).graph()


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_types_load_exactly(tmp_path, stored):
    tensors = {name: values.astype(stored) for name, values in tiny_tensors().items()}
    save_file(tensors, tmp_path / "a.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(RESNET_CONFIG))
    save_file(
        {name: values.astype(np.float32) for name, values in tensors.items()},
        tmp_path / "b.safetensors",
    )
    a, b = (
        tunebench.load(tmp_path / f"{name}.safetensors", backend="cpu")(images(2)) for name in "ab"
    )
    assert np.array_equal(a, b)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("builtin://resnet19", "built-in models are .*resnet18"),
        ("timm/resnet18", "write hf://timm/resnet18"),
        ("/timm/resnet18", "write hf://timm/resnet18"),  # A config has made it absolute.
        ("https://huggingface.co/timm/resnet18/tree/main", r"write hf://timm/resnet18\.$"),
        ("models/resnet18.onnx", r"Check the path\.$"),
        (str(ROOT / "config/config.yaml"), "with --config"),
        ("", "The source is empty"),
        ("s3://x/y", "A source is a path"),
        ("hf://a/b/c", "not a Hub name"),
    ],
)
def test_a_bad_source_says_what_to_write(source, message):
    with pytest.raises(tunebench.TunebenchError, match=message):
        open_network(source)


def test_sizes_that_a_model_does_not_have_are_refused():
    with pytest.raises(errors.ConfigError, match="positions for 512 tokens"):
        open_network("builtin://minilm").graph(Workload(513))
    with pytest.raises(errors.ConfigError, match="no sequence_length to choose"):
        open_network("builtin://resnet18").graph(Workload(8))


def test_the_embedding_trunk_has_the_published_shapes_and_work():
    convs = [
        b
        for b in open_network("builtin://embedding").graph().boundaries
        if isinstance(b.op, ops.Conv)
    ]
    assert len(convs) == 36
    assert len({(b.inputs[0].shape, b.op.window, b.output.shape) for b in convs}) == 11
    assert sum(b.problem(1, "fp32").flops for b in convs) / 2e9 == pytest.approx(22.6, abs=0.05)


def test_an_empty_mask_or_one_of_a_single_frame_pools_without_nan():
    x, masks = np.random.default_rng(0).normal(size=(1, 5, 1, 2)), np.zeros((1, 2, 5))
    masks[0, 1, 3] = 0.7
    pooled = reference.exact(ops.StatsPool(2), {}, [x, masks])[0]
    assert pooled == pytest.approx(np.array([[0, 0, 1e-5, 1e-5], [*x[0, 3, 0], 1e-5, 1e-5]]))


@pytest.mark.parametrize("revision", ["", "@v2", f"@{'b' * 40}"])
def test_a_cached_hub_model_is_found_where_the_hubs_own_client_finds_it(
    tmp_path, monkeypatch, revision
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for ref, commit in (("main", "a" * 40), ("v2", "b" * 40)):
        files = {
            f"snapshots/{commit}/{name}": "{}" for name in ("model.safetensors", "config.json")
        }
        for name, text in (files | {f"refs/{ref}": commit}).items():
            write_atomically(tmp_path / "models--some--model" / name, text.encode())
    theirs = try_to_load_from_cache(
        "some/model", "model.safetensors", tmp_path, revision[1:] or None
    )
    assert str(locate(f"hf://some/model{revision}", download=False)) == theirs
