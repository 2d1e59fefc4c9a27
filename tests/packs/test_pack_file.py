"""The pack's format, and files that are not whole packs."""

import hashlib
import json

import numpy as np
import pytest
from support.packs import pack, write_plan
from support.tiny import images, write_tiny

import tunebench
from tunebench.errors import (
    ConfigError,
    FormatVersionError,
    PlanError,
    SourceMissingError,
    TunebenchError,
    WeightsFileError,
)
from tunebench.packs.file import PackFile

WEIGHT, BIAS = np.float16([[1, 2, 3], [-4, 0.5, 6]]), np.float32([0.25, -1])


def tensor(name, size):
    return {"@": "Tensor", "name": name, "shape": [size], "element": "float32"}


def by_hand(path, op="Linear", version=1):
    """A pack of version 1, as docs/deploying.md describes it. This must never change."""
    weights = {
        "weight": {"@": "array", "at": ["float16", [2, 3], [0, 12]]},
        "bias": {"@": "array", "at": ["float32", [2], [12, 8]]},
    }
    boundary = {
        "@": "Boundary",
        "op": {"@": op, "channels": 2, "activation": "relu"},
        "inputs": [tensor("x", 3)],
        "output": tensor("y", 2),
        "weights": {"@": "weights", "items": weights},
    }
    graph = {
        "@": "Graph",
        "inputs": [{"@": "Port", "tensor": tensor("x", 3), "shape": [3]}],
        "boundaries": [boundary],
        "output": {"@": "Port", "tensor": tensor("y", 2), "shape": [2]},
    }
    step = {
        "boundaries": ["y"],
        "backend": "cpu",
        "candidate": "transposed_product",
        "math": "fp32",
    }
    entry = {"batch": 4, "math": "fp32", "choice": "tuned", "why": "", "median_ms": 1.0}
    entry |= {"default_ms": None, "rel_error": None, "run_id": "1", "fingerprint": {}}
    model = {"id": "m", "source": "m.onnx", "seeded": False, "architecture": "onnx"}
    plan = {
        "format_version": 1,
        "model": model | {"workload": None, "structure": "248f4012d559a40e"},
        "host": {"name": "any", "cpu": "Any"},
        "entries": [entry | {"steps": [step]}],
    }
    index = {"kernel_code": "", "source": "m.onnx", "architecture": "onnx", "task": "auto"}
    index |= {"weights": "0", "usual_workload": None, "plans": [plan]}
    sections = {
        "data": WEIGHT.tobytes() + BIAS.tobytes(),
        "index": json.dumps(index | {"graphs": [{"workload": None, "graph": graph}]}).encode(),
    }
    header = {"format_version": version} | {
        name: {"nbytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in sections.items()
    }
    start = "tunebench pack\n" + json.dumps(header, separators=(",", ":"))
    path.write_bytes(f"{start:511}\n".encode() + b"".join(sections.values()))
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tunebench"


def test_a_pack_of_version_1_runs_its_pick(path):
    model, x = tunebench.load(by_hand(path), strict=True), np.float32([[1, 1, 1], [2, 0, 0]])
    np.testing.assert_array_equal(model(x), [[6.25, 1.5], [2.25, 0]])
    assert model.candidates(4) == {"y": "cpu:transposed_product"}


def test_another_machine_or_other_kernels_are_named_where_it_is_loaded(
    source, tmp_path, monkeypatch
):
    (plan,) = tmp_path.glob("results/*/tuned/m.json")
    older = '"numpy": "older", "cpu_kernels": "older", "weights":'
    plan.write_text(plan.read_text().replace('"weights":', older))
    with pytest.warns(
        tunebench.PlanWarning, match=r"date: cpu_kernels changed from older to \w+\."
    ):
        path = pack(source, tmp_path / "results")
    with pytest.warns(tunebench.PlanWarning, match="date: numpy changed") as caught:
        tunebench.load(path)
    assert caught[0].filename == __file__
    monkeypatch.setattr("tunebench.runtime.pack_options.kernel_code", lambda: "later")
    with pytest.raises(PlanError, match=r"cpu_kernels changed .*; numpy changed"):
        tunebench.load(path, strict=True)


def test_a_newer_pack_is_refused_whatever_else_has_changed(path):
    path.write_bytes(by_hand(path, version=2).read_bytes()[:600].replace(b"sha256", b"blake3"))
    with pytest.raises(FormatVersionError, match="version 2, and this tunebench reads up to 1"):
        tunebench.load(path)


@pytest.mark.parametrize("name", ["Convolution", "Path", "os.system"])
def test_nothing_but_the_classes_of_a_graph_is_made(path, name):
    with pytest.raises(WeightsFileError, match=f"does not know \\('{name}'\\), and may be from"):
        tunebench.load(by_hand(path, op=name))


def test_a_change_to_any_byte_is_refused(path):
    whole = by_hand(path).read_bytes()
    for place in (*range(540), *range(540, len(whole), 50), len(whole) - 1):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(WeightsFileError, match=r"is damaged|is cut short"):
            PackFile(path)


@pytest.mark.parametrize("length", [0, 5, 100, 512, 520, -1])
def test_one_that_is_cut_short_says_so(path, length):
    path.write_bytes(by_hand(path).read_bytes()[:length])
    with pytest.raises(WeightsFileError, match=r"model\.tunebench is cut short"):
        tunebench.load(path)


def test_other_files_of_that_name_are_told_apart(path):
    with pytest.raises(SourceMissingError, match=r"Cannot read the pack .*No such file"):
        tunebench.load(path)
    path.write_bytes(by_hand(path).read_bytes() + b"\n")
    with pytest.raises(WeightsFileError, match="is damaged: it has"):
        tunebench.load(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(WeightsFileError, match="is not a pack"):
        tunebench.load(path)


@pytest.fixture
def source(tmp_path):
    write_plan(source := write_tiny(tmp_path / "m.safetensors"), tmp_path / "results", ["32x32"])
    return source


def test_only_a_pack_is_replaced_and_a_loaded_one_goes_on_running(source, path, tmp_path):
    path.write_text("my notes")
    with pytest.raises(ConfigError, match="is not a pack, so it will not be replaced"):
        pack(source, tmp_path / "results")
    assert path.read_text() == "my notes"

    path.write_bytes(by_hand(path).read_bytes()[:300])
    first = pack(source, tmp_path / "results").read_bytes()
    model = tunebench.load(path)
    assert pack(source, tmp_path / "results").read_bytes() == first
    by_hand(tmp_path / "other").replace(path)
    original = tunebench.load(source, tmp_path / "results")
    np.testing.assert_array_equal(model(images(1, 20)), original(images(1, 20)))


def test_a_failure_leaves_the_earlier_pack_and_nothing_else(source, path, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    earlier, files = by_hand(path).read_bytes(), set(tmp_path.iterdir())
    monkeypatch.setattr("tunebench.packs.file.PackWriter.finish", full)
    with pytest.raises(TunebenchError, match="No space left"):
        pack(source, tmp_path / "results")
    assert (path.read_bytes(), set(tmp_path.iterdir())) == (earlier, files)


@pytest.mark.parametrize(
    "asked",
    [{"plan": "results"}, {"task": "features"}, {"architecture": "x"}, {"backend": "onnxruntime"}],
)
def test_what_packing_settled_cannot_be_chosen_again(path, asked):
    with pytest.raises(ConfigError, match=f"is a pack, so its {next(iter(asked))} was settled"):
        tunebench.load(by_hand(path), **asked)
