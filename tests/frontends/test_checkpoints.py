"""Weights as people have them give the clean file's output, or a message with the way out."""

import gzip
import json
import os
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file
from support.saved import BERT_CONFIG, INDEX, bert_tensors, prefixed, save_folder, save_shards
from support.tiny import cli, images, tiny_tensors

import tunebench
from tunebench import errors
from tunebench.frontends import open_network

IDS = np.array([[1, 5, 10, 3]])
WORDS = "embeddings.word_embeddings.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def logits(source):
    return tunebench.load(source, backend="cpu", architecture="resnet")(images(1))


def hidden_state(source):
    return tunebench.load(source, backend="cpu")(IDS)


@pytest.fixture(scope="module")
def clean_logits(tmp_path_factory):
    return logits(save_folder(tmp_path_factory.mktemp("resnet"), tiny_tensors()))


@pytest.fixture(scope="module")
def clean_state(tmp_path_factory):
    return hidden_state(save_folder(tmp_path_factory.mktemp("bert"), bert_tensors(), BERT_CONFIG))


@pytest.mark.parametrize(
    "tensors",
    [
        *(
            prefixed(prefix, tiny_tensors())
            for prefix in ("module.", "_orig_mod.", "model.", "module._orig_mod.model.", "my.cnn.")
        ),
        {name.replace("layer1.", "layer1._orig_mod."): x for name, x in tiny_tensors().items()},
        prefixed("model.", tiny_tensors()) | prefixed("model_ema.module.", tiny_tensors(seed=1)),
        prefixed("model.", tiny_tensors()) | {"fc.weight": np.ones((2, 10), np.float32)},
        tiny_tensors() | {"aux.weight": np.full(3, np.nan), "step": np.array(7)},
    ],
    ids=lambda tensors: list(tensors)[-1],
)
def test_wrappers_and_extra_heads_change_nothing(tmp_path, tensors, clean_logits):
    assert np.array_equal(logits(save_folder(tmp_path, tensors)), clean_logits)


def test_two_models_in_one_file_are_not_chosen_between(tmp_path):
    save_folder(tmp_path, prefixed("model.", tiny_tensors()) | tiny_tensors(seed=1))
    with pytest.raises(errors.SourceError, match=r"both conv1\.weight and model\.conv1\.weight"):
        logits(tmp_path)


def test_old_norm_names_under_a_task_head_and_a_wrapper(tmp_path, clean_state):
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in prefixed("bert.", bert_tensors()).items()
    }
    head = {"cls.predictions.bias": np.ones(11, np.float32)}
    save_folder(tmp_path, prefixed("module.", old | head), BERT_CONFIG)
    assert np.array_equal(hidden_state(tmp_path), clean_state)


@pytest.mark.parametrize(
    ("kept", "metadata"),
    [("head.weight", {WORDS: "head.weight", "format": "pt"}), ("lm_head.decoder.weight", None)],
)
def test_a_token_table_that_was_saved_only_as_its_tied_head(tmp_path, kept, metadata, clean_state):
    tensors = {kept if name == WORDS else name: x for name, x in bert_tensors().items()}
    save_folder(tmp_path, tensors, BERT_CONFIG, metadata)
    assert np.array_equal(hidden_state(tmp_path), clean_state)

    save_folder(tmp_path, tensors, BERT_CONFIG | {"tie_word_embeddings": False})
    with pytest.raises(errors.TensorMissingError, match=WORDS):
        hidden_state(tmp_path)


def test_bf16_shards_load_exactly_however_they_are_named(tmp_path):
    tensors = {name: x.astype(ml_dtypes.bfloat16) for name, x in tiny_tensors().items()}
    widened = {name: x.astype(np.float32) for name, x in tensors.items()}
    exact = logits(save_folder(tmp_path / "whole", widened))
    _, second = save_shards(tmp_path, tensors)
    for source in (tmp_path, tmp_path / INDEX, second):
        assert np.array_equal(logits(source), exact)


def test_a_change_to_any_shard_changes_the_identity_of_the_weights(tmp_path):
    identities = set()
    for changed in (None, *list(tiny_tensors())[:2]):
        save_shards(tmp_path, {k: x + (k == changed) for k, x in tiny_tensors().items()})
        identities.add(open_network(str(tmp_path)).checkpoint.identity)
    assert len(identities) == 3


def test_a_missing_shard_is_named_before_any_job_starts(tmp_path):
    _, second = save_shards(tmp_path / "net", tiny_tensors())
    second.unlink()
    done = cli("tune", "net", "--backend", "cpu", cwd=tmp_path)
    assert done.returncode == 2
    assert f"lacks {second.name}" in done.stderr
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (INDEX, None, "index.json does not exist, and the parts beside it need it"),
        (INDEX, b'{"weight_map": []}', "has no weight_map"),
        (INDEX, LFS_POINTER, "a Git LFS pointer"),
        ("config.json", LFS_POINTER, "config.json is not the real file but a Git LFS pointer"),
        ("model-00002-of-00002.safetensors", LFS_POINTER, "00002.safetensors is not safetensors"),
        ("model-00002-of-00002.safetensors", save({"x": np.ones(1)}), "from different saves"),
    ],
)
def test_the_damaged_file_of_a_sharded_model_is_named(tmp_path, name, content, message):
    save_shards(tmp_path, tiny_tensors())
    (tmp_path / name).write_bytes(content) if content else (tmp_path / name).unlink()
    with pytest.raises(errors.SourceError, match=message):
        open_network(str(tmp_path))


@pytest.mark.parametrize("way", ["../{name}", "..\\{name}", "{path}", "link", "folder/{name}"])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, way):
    outside, folder = save_folder(tmp_path, tiny_tensors()) / "model.safetensors", tmp_path / "net"
    folder.mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "folder").symlink_to(tmp_path)
    homes = dict.fromkeys(tiny_tensors(), way.format(name=outside.name, path=outside))
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(errors.WeightsFileError, match="not inside the model's folder"):
        open_network(str(folder))


def test_links_to_a_model_find_its_shards_and_its_config(tmp_path, clean_state):
    save_shards(save_folder(tmp_path / "real", bert_tensors(), BERT_CONFIG), bert_tensors())
    (tmp_path / "mine.safetensors").symlink_to("real/model.safetensors")
    assert np.array_equal(hidden_state(tmp_path / "mine.safetensors"), clean_state)

    (tmp_path / "real/model.safetensors").unlink()
    with pytest.raises(errors.SourceMissingError, match="is a link to real/model"):
        hidden_state(tmp_path / "mine.safetensors")

    (tmp_path / "links").mkdir()
    for path in (tmp_path / "real").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert np.array_equal(hidden_state(tmp_path / "links"), clean_state)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "net.pth", "model.safetensors"])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_is_named_and_never_read(tmp_path, name, protocol):
    (tmp_path / name).write_bytes(pickle.dumps(Trap(tmp_path / "ran"), protocol))
    named = protocol or not name.endswith("safetensors")  # Protocol 0 has no mark of its own.
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(errors.WeightsFileError, match="pickle.*save_model" if named else name):
            open_network(str(source))
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_code_is_never_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoModel": "modeling.Custom"}}
    save_folder(tmp_path, {"x": np.ones(1)}, config)
    (tmp_path / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(errors.UnknownArchitectureError, match="code of its own"):
        open_network(str(tmp_path))
    assert not (tmp_path / "ran").exists()


WHOLE = save(tiny_tensors())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (WHOLE[:-9], f"cut short: it has {len(WHOLE) - 9:,} bytes and needs {len(WHOLE):,}"),
        (WHOLE[:100], "cut short: it has 100 bytes"),
        (b"<!DOCTYPE html><html>", "a web page. Download the raw file"),
        (gzip.compress(WHOLE), "a gzip archive"),
        (b"GGUF\3\0\0\0", "but GGUF. Give it the suffix .gguf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_download_is_named(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(errors.WeightsFileError, match=re.escape(message)):
        open_network(str(tmp_path))


def test_a_header_whose_length_starts_like_a_pickle_still_loads(tmp_path):
    sized = (save(tiny_tensors(), {"note": "x" * n}) for n in range(0, 1 << 16, 8))
    (tmp_path / "model.safetensors").write_bytes(next(x for x in sized if x[:2] == b"\x80\x05"))
    assert open_network(str(tmp_path)).architecture.name == "resnet"


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(errors.WeightsFileError, match="not a regular file"):
        open_network(str(tmp_path))


def test_hidden_twins_and_a_lone_numbered_shard_do_not_confuse(tmp_path, clean_logits):
    save_file(tiny_tensors(), tmp_path / "net-00001-of-00001.safetensors")
    (tmp_path / "._net-00001-of-00001.safetensors").write_bytes(b"\0\5\x16\7")
    assert np.array_equal(logits(tmp_path), clean_logits)
