"""Where a source leads: on the disk, and through the Hub's real client to a Hub of our own."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils._http import default_client_factory
from safetensors.numpy import save
from support.doubles.hub import COMMIT, Hub
from support.gguf_twin import write_gguf
from support.saved import onnx_with_external_data, save_shards
from support.tiny import RESNET_CONFIG, images, plan_run, tiny_config, tiny_tensors, write_tiny
from support.tiny_decoder import write_decoder

import tunebench
from tunebench import errors
from tunebench.files import write_json
from tunebench.frontends.gguf_file import read_gguf
from tunebench.frontends.sources import locate, refresh, short_name, source_format
from tunebench.frontends.sources.companions import parts_of
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.model_jobs import read_model_jobs
from tunebench.pipeline.steps import fetch as fetch_rule

REPOSITORY = "hf://some/model"
ONNX = {"onnx/model.onnx": onnx_with_external_data("w.data"), "onnx/w.data": bytes(16)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path / "cache"))
    hub = Hub()
    huggingface_hub.set_client_factory(hub.client)
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["net.onnx", "README.md"], "net.onnx"),
        (["NET.GGUF", "pytorch_model.bin"], "NET.GGUF"),
        (["onnx/model.onnx", "onnx/model_quantized.onnx"], "onnx/model.onnx"),
        (["a.safetensors", "model.onnx"], "a.safetensors"),
        (["a-00002-of-00002.gguf", "a-00001-of-00002.gguf"], "a-00001-of-00002.gguf"),
    ],
)
def test_a_folder_gives_its_model(tmp_path, names, chosen):
    (tmp_path / "onnx").mkdir()
    for name in names:
        (tmp_path / name).touch()
    assert locate(str(tmp_path), download=False) == tmp_path / chosen


def test_a_file_with_no_suffix_is_known_by_its_content(tmp_path):
    contents = {"gguf": b"GGUF", "onnx": ONNX["onnx/model.onnx"], "safetensors": save({})}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert [source_format(tmp_path / name) for name in contents] == list(contents)


@pytest.mark.parametrize(
    "source",
    [
        "hf://o/net.v1",
        "hf://o/net.v1@refs/pr/3",
        "hf://o/net.v1/onnx/model.onnx@v2",
        "hf://o/r@v2/q/net.v1.gguf",
        "/a/net.v1/model.safetensors.index.json",
        "/a/net.v1/model-00002-of-00003.safetensors",
        "/a/net.v1.ONNX",
    ],
)
def test_a_model_is_named_after_its_file_or_what_holds_it(source):
    assert short_name(source) == "net.v1"


@pytest.mark.parametrize(
    ("spelling", "others", "fetched"),
    [
        ("", {}, list(ONNX)),
        (
            "",
            {"model.safetensors": b"x", "config.json": b"{}"},
            ["model.safetensors", "config.json"],
        ),
        ("/onnx/model.onnx", {"model.safetensors": b"x"}, list(ONNX)),
        ("@v2/onnx/model.onnx", {}, list(ONNX)),
        (f"/onnx/model.onnx@{COMMIT}", {}, list(ONNX)),
        ("/q4.gguf", {"q4.gguf": b"4", "q8.gguf": b"8"}, ["q4.gguf"]),
    ],
)
def test_just_the_models_files_are_fetched_and_only_once(hub, spelling, others, fetched):
    hub.files = ONNX | {"onnx/model_fp16.onnx": b"x", "pytorch_model.bin": b"x"} | others
    with pytest.raises(errors.SourceMissingError, match="not been downloaded"):
        locate(REPOSITORY + spelling, download=False)
    path = locate(REPOSITORY + spelling, download=True)
    assert (hub.downloads, path.read_bytes()) == (fetched, hub.files[fetched[0]])
    hub.requests = 0
    assert (locate(REPOSITORY + spelling, download=True), hub.requests) == (path, 0)


ADAPTED = (
    *("model.safetensors", "config.json", "generation_config.json"),
    *("adapter_config.json", "adapter_model.safetensors"),
)


@pytest.mark.parametrize("fetch", [lambda source: locate(source, download=True), refresh])
def test_the_adapter_and_the_generation_config_join_what_another_tool_fetched(hub, fetch):
    hub.files = {name: name.encode() for name in ADAPTED}
    for name in ADAPTED[:2]:
        huggingface_hub.hf_hub_download("some/model", name)
    fetch(REPOSITORY)
    assert hub.downloads == list(ADAPTED)


@pytest.mark.parametrize("first", ["", "0_Transformer/"])
def test_the_modules_of_a_sentence_model_are_fetched(hub, first):
    modules = [{"type": "any", "path": path} for path in (first.rstrip("/"), "pool", "2_Dense")]
    names = f"{first}model.safetensors", f"{first}sentence_bert_config.json", "pool/config.json"
    names += "2_Dense/config.json", "2_Dense/model.safetensors", "config_sentence_transformers.json"
    wanted = {name: name.encode() for name in names}
    wanted["modules.json"] = json.dumps(modules).encode()
    hub.files = wanted | {"2_Dense/pytorch_model.bin": b"x", "other/config.json": b"x"}
    weights = locate(REPOSITORY, download=True)
    assert (hub.downloads[0], sorted(hub.downloads)) == (names[0], sorted(wanted))

    pool = weights.parents[first.count("/")] / "pool/config.json"
    pool.unlink()
    hub.reachable = False  # Other tasks do without it.
    assert locate(REPOSITORY, download=True) == weights
    hub.reachable = True
    assert locate(REPOSITORY, download=True) == weights
    assert pool.exists()


def test_a_model_that_is_known_to_lack_its_adapter_is_not_run_without_it(hub):
    hub.files = {name: name.encode() for name in ADAPTED}
    locate(REPOSITORY, download=True).with_name("adapter_config.json").unlink()
    hub.reachable = False
    with pytest.raises(errors.SourceMissingError, match="Cannot download"):
        locate(REPOSITORY, download=True)


@pytest.mark.parametrize("revision", ["", "@main", "@v2"])
def test_a_refresh_follows_the_branch_once_its_new_commit_is_whole(hub, revision):
    def cached():
        return locate(REPOSITORY + revision, download=False).read_bytes()

    hub.files = {"model.safetensors": b"old"}
    refresh(REPOSITORY + revision)
    assert hub.requests == 0
    locate(REPOSITORY + revision, download=True)
    refresh(REPOSITORY + revision)
    assert hub.downloads == ["model.safetensors"]

    hub.commit, hub.files = "d" * 40, {"model.safetensors": b"new", "config.json": b"{}"}
    for hub.reachable, hub.withheld in ((False, None), (True, "config.json")):
        refresh(REPOSITORY + revision)
        assert cached() == b"old"
    hub.withheld = None
    refresh(REPOSITORY + revision)
    assert cached() == b"new"


def test_a_commit_or_a_path_is_never_refreshed(hub, tmp_path):
    hub.files = {"model.safetensors": b"x"}
    locate(f"{REPOSITORY}@{COMMIT}", download=True)
    hub.requests = 0
    for source in (f"{REPOSITORY}@{COMMIT}", str(tmp_path), "builtin://minilm"):
        refresh(source)
    assert hub.requests == 0


def test_a_big_endian_gguf_file_is_named(tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + (3).to_bytes(4, "big") + bytes(16))
    with pytest.raises(errors.WeightsFileError, match=r"big-endian GGUF file.*little-endian one"):
        read_gguf(tmp_path / "a.gguf")


def test_a_cached_onnx_file_does_not_stand_in_for_the_repositorys_safetensors(hub):
    hub.files = ONNX | {"model.safetensors": b"x"}
    huggingface_hub.hf_hub_download("some/model", "onnx/model.onnx")
    assert locate(REPOSITORY, download=True).name == "model.safetensors"


def test_a_hub_cache_carried_to_a_machine_with_no_network_is_used(hub, tmp_path):
    hub.files = ONNX
    path = locate(REPOSITORY, download=True)
    shutil.rmtree(tmp_path / "cache")
    hub.reachable = False
    assert locate(REPOSITORY, download=True) == path
    path.with_name("w.data").unlink()
    with pytest.raises(errors.SourceMissingError, match=r"Cannot download .* a local copy"):
        locate(REPOSITORY, download=True)


def test_shards_from_the_hub_load_and_an_interrupted_download_goes_on(hub, tmp_path):
    _, second = save_shards(tmp_path / "saved", tiny_tensors())
    hub.files = {path.name: path.read_bytes() for path in second.parent.iterdir()}
    hub.files["config.json"] = json.dumps(RESNET_CONFIG).encode()
    index = locate(REPOSITORY, download=True)
    index.with_name(second.name).resolve().unlink()
    clean = tunebench.load(write_tiny(tmp_path / "tiny.safetensors"), backend="cpu")(images(1))
    (tmp_path / "link").symlink_to(index.parent)
    for source in (REPOSITORY, index.parent, index.parents[2], tmp_path / "link"):
        assert np.array_equal(tunebench.load(source, backend="cpu")(images(1)), clean)
    assert hub.downloads.count(second.name) == 2


@pytest.mark.parametrize(
    ("source", "files", "message"),
    [
        (REPOSITORY, {"pytorch_model.bin": b"x"}, "holds only pytorch_model.bin, a PyTorch pickle"),
        (f"{REPOSITORY}/pytorch_model.bin", {}, "is a PyTorch pickle"),
        (REPOSITORY, {"a.gguf": b"a", "b.gguf": b"b"}, f"as in {REPOSITORY}/a.gguf"),
        (f"{REPOSITORY}/c.gguf", {"a.gguf": b"a"}, "has no c.gguf. Its weights files are: a.gguf"),
        (f"{REPOSITORY}@v3", {}, "The Hub has no hf://some/model@v3"),
        ("hf://some/other", {}, "a private model needs `hf auth login`"),
        (f"{REPOSITORY}/../x.onnx", {}, "not a Hub name"),
    ],
)
def test_a_repository_that_cannot_be_used_says_why_and_nothing_is_fetched(
    hub, source, files, message
):
    hub.files = files
    with pytest.raises(errors.SourceError, match=message):
        locate(source, download=True)
    assert hub.downloads == []


def test_a_gated_repository_says_how_to_get_in(hub):
    hub.files, hub.gated = {"model.safetensors": b"x"}, True
    with pytest.raises(errors.SourceMissingError, match=r"is gated. Accept its terms .*hf auth"):
        locate(REPOSITORY, download=True)


@pytest.mark.parametrize("location", ["../w.data", "/w.data", "a/../../w.data", "C:\\w", "", "a\0"])
def test_external_data_cannot_lie_outside_the_models_folder(tmp_path, location):
    (tmp_path / "model.onnx").write_bytes(onnx_with_external_data(location))
    with pytest.raises(errors.WeightsFileError, match="not inside the model's folder"):
        parts_of(tmp_path / "model.onnx")


def test_a_tune_sees_a_new_revision(hub, tmp_path):
    def weights_when_planned(seed):
        hub.commit = str(seed) * 40
        hub.files = {"model.safetensors": save(tiny_tensors(seed)), "config.json": config}
        locate(REPOSITORY, download=True)
        run = plan_run(tiny_config(tmp_path, models=[REPOSITORY]), None).run
        return run.models[0].source.path.read_bytes()

    config = json.dumps(RESNET_CONFIG).encode()
    assert [weights_when_planned(seed) for seed in (1, 2)] == [
        save(tiny_tensors(n)) for n in (1, 2)
    ]


def test_a_tune_and_a_load_each_locate_a_source_once(tmp_path, monkeypatch):
    located = []

    def counting(source, **options):
        located.append(source)
        return locate(source, **options)

    monkeypatch.setattr("tunebench.frontends.sources.locate", counting)
    decoder = str(write_decoder(tmp_path / "llm"))
    assert len(plan_run(tiny_config(tmp_path, models=[decoder]), None).run.models) == 2
    assert located == [decoder]
    tunebench.load(decoder, backend="cpu")
    assert located == [decoder] * 2


def fetched(folder, model):
    """What the `fetch` rule finds of a model that the schedule could not see."""
    planned, here = plan_run(tiny_config(folder, models=[model]), None), RunFolder(folder / "run")
    assert set(planned.due.values()) == {"not downloaded yet"}
    write_json(here.root / "run.json", planned.run)
    fetch_rule.main(here, "model")
    return read_model_jobs(here, "model")


def test_the_jobs_of_a_hub_model_are_given_the_file_that_was_fetched(hub, tmp_path):
    config = json.dumps(RESNET_CONFIG).encode()
    hub.files = {"model.safetensors": save(tiny_tensors()), "config.json": config}
    found = fetched(tmp_path, {"source": REPOSITORY, "image_size": 32})
    assert found.resolved.source.path == locate(REPOSITORY, download=False)
    assert (found.model.source, found.model.seeded) == (REPOSITORY, False)


def test_a_repository_that_turns_out_to_hold_a_gguf_file_needs_a_second_run(hub, tmp_path):
    hub.files = {"q.gguf": write_gguf(write_decoder(tmp_path), tmp_path / "q.gguf").read_bytes()}
    with pytest.raises(errors.ConfigError, match=r"to be a decoder\. Run again"):
        fetched(tmp_path, REPOSITORY)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "distilbert"},
        {"architecture": "convnext_tiny"},
        {"architecture": "seresnet50"},
        {"model_type": "bert", "hidden_act": "relu", "max_position_embeddings": 9},
    ],
)
@pytest.mark.usefixtures("without_torch")
def test_the_torch_extra_is_asked_for_before_any_weights_are_downloaded(hub, config):
    hub.files = {"config.json": json.dumps(config).encode(), "model.safetensors": save({})}
    with pytest.raises(errors.UnknownArchitectureError, match=r'pip install "\.\[torch\]"'):
        tunebench.load(REPOSITORY, backend="cpu")
    assert hub.downloads == ["config.json"]
