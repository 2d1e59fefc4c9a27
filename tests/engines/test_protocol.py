"""The pipeline knows engines only through their protocol."""

import re
from importlib import metadata

import pytest
from support import ROOT

from tunebench.config.settings import Budget, Settings
from tunebench.engines import PEERS, engine_of, is_self_timed, readers_of
from tunebench.engines.base import NotInstalledError, Plans


def test_the_pipeline_the_store_and_the_tuner_name_no_peer():
    folders = (ROOT / "src/tunebench" / name for name in ("pipeline", "store", "tuning"))
    files = [*ROOT.glob("workflow/rules/*.smk"), *(f for x in folders for f in x.rglob("*.py"))]
    names = re.compile("|".join(name.replace("-", ".") for name in PEERS), re.IGNORECASE)
    assert files
    assert [file.name for file in files if names.search(file.read_text())] == []


def test_every_backend_has_an_engine():
    assert [engine_of(name).name for name in PEERS] == list(PEERS)
    assert {engine_of(name) for name in ("cpu", "library", "cuda.mine", "plan", "mixed")} == {Plans}
    assert [name for name in (*PEERS, "plan", "a-plugin") if is_self_timed(name)] == ["llama-cpp"]
    assert (readers_of(".onnx"), readers_of(".bin")) == (["onnxruntime"], [])


def test_the_default_self_test_names_the_version_or_what_to_install(monkeypatch):
    def absent(package):
        raise metadata.PackageNotFoundError(package)

    settings, engine = Settings((), 1, Budget()), engine_of("torch-compile")
    monkeypatch.setattr(metadata, "version", lambda _: "2.11")
    assert engine.self_test(settings, has_a_gpu=False) == "is installed, torch 2.11"
    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(NotInstalledError, match="pip install torch"):
        engine.self_test(settings, has_a_gpu=False)
