"""`tunebench pack`, and the file where nothing else is left: no source, no plan and no cache."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from support import ROOT
from support.encoders import onnx_encoder, padded_text
from support.packs import A100, pack, write_plan
from support.tiny import images, pasted, run, write_tiny
from typer.testing import CliRunner

import tunebench
from tunebench.cli.app import app
from tunebench.errors import ConfigError, PlanError, SourceError

IN_A_NEW_PROCESS = """
import json, sys
{before}
known = set(sys.modules)
import tunebench
result = tunebench.load(sys.argv[1])(**json.loads(sys.argv[2]))
new = (module for name, module in sys.modules.items() if name not in known)
files = [str(getattr(module, "__file__", "")).partition("-packages/")[2] for module in new]
print(json.dumps([result.tolist(), files, "cuda.bindings.nvrtc" in sys.modules]))
"""


def packing(*arguments):
    done = CliRunner().invoke(app, ["pack", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source").mkdir()
    write_plan(source := onnx_encoder(tmp_path / "source"), tmp_path / "results", ["T=8"])
    return source


def deployed(path, inputs, before=""):
    """The result and the packages that it took, with the source, the plans and the cache gone."""
    for name in ("source", "results"):
        shutil.rmtree(path.with_name(name))
    given = json.dumps({name: x.tolist() for name, x in inputs.items()})
    script, cache = IN_A_NEW_PROCESS.format(before=before), path.with_name("cache")
    done = run(sys.executable, "-c", script, path, given, TUNEBENCH_CACHE=str(cache))
    assert (done.returncode, done.stderr) == (0, "")
    result, files, has_loaded_nvrtc = json.loads(done.stdout)
    assert not has_loaded_nvrtc
    assert not cache.exists()
    packages = {re.split(r"[./]", each)[0] for each in files} - {"", "tunebench"}
    needs = (ROOT / "docs/deploying.md").read_text().partition("## What it needs")[2]
    listed = re.findall(r"`([\w-]+)`", needs.partition("\n## ")[0])
    # msgspec and the driver's binding bring these two.
    return result, packages - {*listed, "typing_extensions", "cuda"}


def test_the_command_prints_what_it_holds_and_a_line_that_loads_it(source):
    printed = packing(source, "--output", "out/m.tunebench", "--sequence-length", "16")
    assert "Packed encoder.onnx into out/m.tunebench" in printed
    assert "fp32, tuned for batches 2." in printed
    assert "Sizes: T=8 and shorter text; T=16 and shorter" in printed
    (model,) = pasted(printed)
    assert model(**padded_text(2, 12)).shape == (2, 12, 32)


def test_a_plan_of_other_weights_is_named_when_it_is_packed(source, tmp_path):
    (path,) = tmp_path.glob("results/*/tuned/m.json")
    path.write_text(re.sub(r'"weights": "\w+"', '"weights": "older"', path.read_text()))
    with pytest.raises(PlanError, match="weights changed from older"):
        packing(source, "--output", "m.tunebench", "--strict")
    assert not list(tmp_path.glob("*.tunebench"))
    printed = packing(source, "--output", "m.tunebench")
    assert "Warning: The plan for m is out of date: weights changed from older" in printed


def test_what_cannot_be_packed_is_named(source, tmp_path):
    with pytest.raises(ConfigError, match=r"End its name in \.tunebench"):
        packing(source, "--output", source)
    with pytest.raises(PlanError, match=r"no plan for the model builtin://resnet18"):
        packing("builtin://resnet18", "--output", "m.tunebench")
    with pytest.raises(PlanError, match="Cannot read the plan elsewhere"):
        packing(source, "--output", "m.tunebench", "--results", "elsewhere")
    with pytest.raises(SourceError, match=r"but a pack, which only `tunebench\.load` takes"):
        packing(pack(source, tmp_path / "results"), "--output", "m.tunebench")

    (tmp_path / "results/another-host/tuned").mkdir(parents=True)
    (tmp_path / "results/another-host/tuned/m.json").write_text("{")
    with pytest.raises(PlanError, match=r"another-host/tuned/m\.json is not a plan"):
        packing(source, "--output", "m.tunebench")


def test_it_runs_alone_with_only_the_packages_that_the_manual_lists(source, tmp_path):
    text = padded_text(2, 5)
    wanted = tunebench.load(source, "results")(**text)
    result, unlisted = deployed(pack(source, tmp_path / "results"), text)
    np.testing.assert_array_equal(np.float32(result), wanted)
    assert not unlisted


@pytest.mark.slow
def test_on_a_gpu_it_compiles_nothing_and_loads_no_nvrtc(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    (tmp_path / "source").mkdir()
    source = write_tiny(tmp_path / "source/tiny.safetensors")
    write_plan(source, tmp_path / "results", ["32x32"], A100, ["fp16"])
    before = f"""
sys.path.append({str(ROOT / "tests")!r})
from pytest import MonkeyPatch
from support.doubles import idle_driver, machine
machine.FakeMachine([machine.FakeCard("NVIDIA A100", 80)]).install(MonkeyPatch(), libraries=False)
idle_driver.IdleDriver().install(MonkeyPatch())
"""
    path = pack(source, tmp_path / "results")
    result, unlisted = deployed(path, {"pixels": images(1)}, before)
    assert (np.shape(result), unlisted) == ((1, 10), set())


def test_the_example_service_answers_and_outlasts_bad_requests(source, tmp_path):
    path, text = pack(source, tmp_path / "results"), padded_text(2, 8)
    command = [sys.executable, ROOT / "examples/service/serve.py", path, "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            port = int(service.stdout.readline().split()[-1])

            def ask(*request):
                with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
                    connection.request(*request)
                    return (answer := connection.getresponse()).status, json.load(answer)

            for bad in ("{", "[1]", '{"pixels": [1]}', '{"input_ids": [[1], [1, 2]]}'):
                assert ask("POST", "/predict", bad)[0] == 400
            assert ask("GET", "/health") == (200, {"device": "cpu", "math": "fp32"})
            body = json.dumps({name: x.tolist() for name, x in text.items()})
            _, answer = ask("POST", "/predict", body)
        finally:
            service.terminate()
    np.testing.assert_array_equal(np.float32(answer["output"]), tunebench.load(path)(**text))
