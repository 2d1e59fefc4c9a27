"""Task heads, against NumPy on the last hidden state. tests/upstream has transformers' own."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.boundaries import UNSCALED_MATHS, assert_all_right, faults, one_of_each_technique
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.heads import HEADS, IDS, POOLER, encoder
from support.saved import BERT_CONFIG, bert_tensors, linear, save_folder
from support.tiny import RESNET_CONFIG, images, timings, tiny_tensors, tune

import tunebench
from tunebench.backends.cuda import CudaBackend, own_candidates
from tunebench.errors import ConfigError, SourceError, UnknownArchitectureError
from tunebench.frontends import open_network


def pooled(x):
    return x.mean((2, 3)), x.max((2, 3))


FORMULAS = {
    "reranker": lambda x, f: f("classifier", np.tanh(f("bert.pooler.dense", x[:, 0]))),
    "classifier": lambda x, f: f("classifier.out_proj", np.tanh(f("classifier.dense", x[:, 0]))),
    "tagger": lambda x, f: f("classifier", x),
    "answers": lambda x, f: f("qa_outputs", x),
    "max pool": lambda x, f: pooled(x)[1],
    "avgmax pool": lambda x, f: f("fc", np.mean(pooled(x), 0)),
    "catavgmax pool": lambda x, f: f("fc", np.hstack(pooled(x))),
    "pooled vector": lambda x, f: pooled(x)[0],
    "feature map": lambda x, f: x,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_head_follows_the_features(tmp_path, name):
    folder, x = HEADS[name](tmp_path)
    tensors = load_file(folder / "model.safetensors")
    wanted = FORMULAS[name](
        tunebench.load(folder, backend="cpu", task="features")(x),
        lambda module, x: x @ tensors[f"{module}.weight"].T + tensors[f"{module}.bias"],
    )
    output = tunebench.load(folder, backend="cpu")(x)
    if name == "answers":
        output = np.stack([output["start_logits"], output["end_logits"]], -1)
    np.testing.assert_allclose(output, wanted, atol=1e-5, strict=True)


def head_boundaries(name, folder):
    source, x = HEADS[name](folder)
    network = open_network(str(source))
    return network.graph(network.workload_of([x.shape])).boundaries[-4:]


@pytest.mark.parametrize("name", HEADS)
def test_our_kernels_cover_every_head_in_every_math(tmp_path, name):
    for each in head_boundaries(name, tmp_path):
        for math in UNSCALED_MATHS:
            assert list(own_candidates(each.problem(1, math), EmulatedGpu().target)), (each, math)


@needs_the_emulator
@pytest.mark.parametrize(("name", "last"), [("reranker", 2), ("answers", 2), ("catavgmax pool", 4)])
def test_the_kernels_of_narrow_heads_match_the_reference(tmp_path, name, last):
    for each in head_boundaries(name, tmp_path)[-last:]:
        assert_all_right(faults(CudaBackend(EmulatedGpu()), each, 3, "fp16", one_of_each_technique))


@pytest.mark.slow
def test_models_with_heads_are_tuned_and_loaded(tmp_path):
    saved = {name: HEADS[name](tmp_path / name) for name in ("answers", "headless decoder")}
    tune(tmp_path, models=[{"id": name[:7], "source": str(saved[name][0])} for name in saved])
    assert set(timings(tmp_path)["status"]) == {"ok"}
    for folder, _ in saved.values():
        assert tunebench.load(folder, tmp_path / "results", strict=True).tuned_batches == (1,)


def test_a_pretraining_head_is_left_off(tmp_path):
    folder, _ = encoder(tmp_path, "BertForMaskedLM", POOLER | linear("cls.predictions.decoder", 11))
    assert tunebench.load(folder, backend="cpu")(IDS).shape == (*IDS.shape, 8)


@pytest.mark.parametrize(
    ("architectures", "message"),
    [
        (["BertForMultipleChoice"], "the head ForMultipleChoice"),
        (["HF_ColBERT"], "the head HF_ColBERT"),
        (["BertModel", "BertForTokenClassification"], "ForTokenClassification and Model"),
        (None, r"a task head \(classifier.bias\), and its config.json does not say which"),
    ],
)
def test_a_head_that_is_not_known_is_refused_and_can_be_left_off(tmp_path, architectures, message):
    tensors = bert_tensors() | linear("classifier", 2) | linear("linear", 4)
    save_folder(tmp_path, tensors, BERT_CONFIG | {"architectures": architectures})
    with pytest.raises(SourceError, match=f"{message}.*--task features") as refusal:
        tunebench.load(tmp_path, backend="cpu")
    assert refusal.type is (UnknownArchitectureError if architectures else SourceError)
    assert tunebench.load(tmp_path, backend="cpu", task="features")(IDS).shape == (*IDS.shape, 8)


def test_a_resnet_whose_head_was_removed_gives_its_pooled_vector(tmp_path):
    trunk = {name: x for name, x in tiny_tensors().items() if not name.startswith("fc.")}
    folder, x = HEADS["pooled vector"](tmp_path / "whole")
    model = tunebench.load(save_folder(tmp_path, trunk), backend="cpu", architecture="resnet")
    np.testing.assert_array_equal(model(x), tunebench.load(folder, backend="cpu")(x))
    for tensors, config, missing in (
        (trunk | linear("fc.1", 3), {}, "fc.weight"),
        (trunk, {"num_classes": 10}, "fc.weight"),
        (trunk, {"model_args": {"layers": [1, 1]}}, "layer2.0.conv1.weight"),
    ):
        with pytest.raises(SourceError, match=f"{missing} is missing"):
            tunebench.load(save_folder(tmp_path, tensors, RESNET_CONFIG | config), backend="cpu")


def test_a_resnet_with_no_config_needs_its_architecture(tmp_path):
    bare, described = (save_folder(tmp_path / n, tiny_tensors()) for n in ("bare", "described"))
    save_folder(described, tiny_tensors(), RESNET_CONFIG)
    with pytest.raises(SourceError, match=r"no config\.json says which.*--architecture"):
        tunebench.load(bare, backend="cpu")
    np.testing.assert_array_equal(
        tunebench.load(bare, backend="cpu", architecture="resnet")(images(1)),
        tunebench.load(described, backend="cpu")(images(1)),
    )
    for name, message in (("fcn_resnet50", "variant fcn_resnet50"), ("resnet50", "conv3")):
        with pytest.raises(SourceError, match=message):
            tunebench.load(bare, backend="cpu", architecture=name)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("builtin://minilm", {"task": "classify"}, "Choose from auto, features, embedding"),
        ("builtin://minilm", {"task": "embedding"}, "No modules.json says"),
        ("builtin://segmentation", {"task": "features"}, "has one task"),
        ("builtin://minilm", {"architecture": "resnet50"}, "a bert model, not resnet50"),
        ("builtin://resnet18", {"architecture": "resnet50"}, "a resnet18 model, not resnet50"),
        ("builtin://resnet18", {"architecture": 50}, "a name such as resnet50"),
        ("net.onnx", {"task": "features"}, "ONNX file.*Remove `task`"),
        ("net.onnx", {"architecture": "resnet50"}, "ONNX file.*Remove `architecture`"),
    ],
)
def test_a_task_or_an_architecture_that_makes_no_sense(tmp_path, source, settings, message):
    (tmp_path / "net.onnx").touch()
    with pytest.raises(ConfigError, match=message):
        open_network(source if "://" in source else str(tmp_path / source), **settings)
