"""The task embedding, against NumPy on the last hidden state. tests/upstream has the library."""

import json

import numpy as np
import pytest
from support.boundaries import UNSCALED_MATHS
from support.doubles.emulator import EmulatedGpu
from support.encoders import padded_text
from support.sentences import NORMALIZE, dense, every_module, pooling, sentence_folder
from support.tiny import timings, tune
from support.tiny_decoder import write_decoder

import tunebench
from tunebench import errors
from tunebench.backends.cuda import own_candidates
from tunebench.frontends import open_network

POOLS = {
    "cls": lambda x, places: x[0],
    "max": lambda x, places: x.max(0),
    "mean": lambda x, places: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, places: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, places: (w := 1 + places - places[0]) @ x / w.sum(),
    "lasttoken": lambda x, places: x[-1],
}
TEXT = padded_text(7, 5, "scattered")


def vectors(folder):
    return tunebench.load(folder, backend="cpu", task="embedding")(**TEXT)


def pooled(folder, *modes):
    hidden = tunebench.load(folder, backend="cpu", task="features")(**TEXT)
    rows = zip(hidden, map(np.flatnonzero, TEXT["attention_mask"]), strict=True)
    return np.array([np.hstack([POOLS[mode](x[at], at) for mode in modes]) for x, at in rows])


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLS), ["mean", "cls", "max"]])
def test_each_pooling_mode(tmp_path, modes):
    sentence_folder(tmp_path, pooling(*modes))
    np.testing.assert_allclose(vectors(tmp_path), pooled(tmp_path, *modes), atol=1e-6)


def test_the_layout_and_the_switches_of_early_versions(tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    config = {"word_embedding_dimension": 8, "pooling_mode_max_tokens": False} | switches
    sentence_folder(tmp_path, ("Pooling", config, None), first="0_Transformer")
    np.testing.assert_allclose(vectors(tmp_path), pooled(tmp_path, "cls", "mean"), atol=1e-6)


def test_the_modules_apply_in_turn_and_the_vector_is_then_cut(tmp_path):
    layer = dense(5, bias=False)
    sentence_folder(
        tmp_path, pooling("mean"), ("Dropout", {"dropout": 0.5}, None), layer, NORMALIZE
    )
    (tmp_path / "config_sentence_transformers.json").write_text('{"truncate_dim": 3}')
    wanted = np.tanh(pooled(tmp_path, "mean") @ layer[2]["linear.weight"].T)
    wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(tmp_path), wanted[:, :3], atol=1e-6)


def test_the_modules_count_in_the_identity_of_this_task_alone(tmp_path):
    found = {"embedding": set(), "auto": set()}
    kind, config, tensors = dense(4)
    for mode, gain in (("mean", 1), ("max", 1), ("max", 2)):
        scaled = {name: gain * x for name, x in tensors.items()}
        sentence_folder(tmp_path, pooling(mode), (kind, config, scaled))
        for task, identities in found.items():
            identities.add(open_network(str(tmp_path), task=task).checkpoint.identity)
    assert list(map(len, found.values())) == [3, 1]


MEAN = pooling("mean")


@pytest.mark.parametrize(
    ("modules", "files", "named"),
    [
        ([("CNN", None, None), MEAN], {}, "the module CNN"),
        ([("my_code.Pooling", None, None)], {}, "the module 'my_code.Pooling'"),
        ([pooling("median")], {}, "pooling_mode: 'median'"),
        ([pooling("mean", include_prompt=False)], {}, "include_prompt: false"),
        ([pooling("mean", pooling_mode_new=True)], {}, "pooling_mode_new"),
        ([MEAN, dense(4, activation="PReLU")], {}, "PReLU"),
        ([MEAN, dense(4, activation_function="mine.Tanh")], {}, "mine.Tanh"),
        ([MEAN], {"config_sentence_transformers": {"model_type": "SparseEncoder"}}, "Sparse"),
        ([MEAN], {"sentence_bert_config": {"config_args": {"is_causal": True}}}, "config_args"),
        ([MEAN], {"sentence_bert_config": {"transformer_task": "fill-mask"}}, "fill-mask"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, modules, files, named):
    sentence_folder(tmp_path, *modules)
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    with pytest.raises(errors.UnknownArchitectureError, match=named):
        vectors(tmp_path)


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        ([NORMALIZE], "no module that gives the sentence_embedding"),
        ([("Pooling", None, None)], "1_Pooling/config.json does not exist"),
        ([MEAN, dense(4, 16)], "in_features: 16, and its input has 8"),
        ([MEAN, ("Dense", dense(4, bias=False)[1], dense(4)[2])], "holds tensor linear.bias"),
        ([MEAN, ("Dense", dense(4)[1], None)], "2_Dense/model.safetensors does not exist"),
    ],
)
def test_a_fault_of_the_folder_is_named(tmp_path, modules, named):
    with pytest.raises(errors.SourceError, match=named) as refusal:
        vectors(sentence_folder(tmp_path, *modules))
    assert refusal.type is not errors.UnknownArchitectureError


def test_a_pickle_a_stray_path_and_a_damaged_list_are_refused(tmp_path):
    listed = sentence_folder(tmp_path, MEAN, dense(4)) / "modules.json"
    (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    for content, message in (
        (listed.read_text(), "a PyTorch pickle"),
        (listed.read_text().replace("2_Dense", "../2_Dense"), "not inside the model's folder"),
        ('[{"path": ""}]', "not a list of modules"),
    ):
        listed.write_text(content)
        with pytest.raises(errors.SourceError, match=message):
            vectors(tmp_path)


def test_a_model_with_no_mask_is_not_pooled(tmp_path):
    write_decoder(sentence_folder(tmp_path, MEAN))
    with pytest.raises(errors.UnknownArchitectureError, match="no attention_mask"):
        vectors(tmp_path)


@pytest.mark.parametrize("math", UNSCALED_MATHS)
def test_our_kernels_cover_every_module(tmp_path, math):
    for each in open_network(str(every_module(tmp_path)), task="embedding").graph().boundaries:
        assert list(own_candidates(each.problem(1, math), EmulatedGpu().target)), each.name


@pytest.mark.slow
def test_it_is_tuned_and_loaded(tmp_path):
    folder = every_module(tmp_path / "model")
    tune(tmp_path, models=[{"id": "sentences", "source": str(folder), "task": "embedding"}])
    assert set(timings(tmp_path)["status"]) == {"ok"}
    model = tunebench.load(folder, tmp_path / "results", task="embedding", strict=True)
    assert model.tuned_batches == (1,)
    np.testing.assert_allclose(model(**TEXT), vectors(folder), atol=1e-6)
