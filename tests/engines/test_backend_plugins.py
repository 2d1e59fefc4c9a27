"""Whole-model backends from plugins. test_onnxruntime.py runs the example through the DAG."""

import pytest
from support.plugged import EXAMPLES, edit
from support.tiny import cli, full_report, plan_run, timings, tiny_config, tune

from tunebench.errors import ConfigError, LibraryMissingError, PluginError

PLUGIN = """
import os
from dataclasses import replace

from tunebench.ir.reference import exact_model
from tunebench.plugins import ArrayPeer


class Engine(ArrayPeer):
    name = "engine"
    variant_names = ("right", "scaled", "short", "stale", "raises", "dies", "elsewhere")

    def build(self, commission, variant):
        def right(*inputs):
            return exact_model(commission.graph, inputs)

        kept = []

        def stale(*inputs):
            return kept or kept.append(right(*inputs)) or kept

        return {
            "scaled": lambda x: 1.01 * right(x),
            "short": lambda x: right(x)[:, 1:],
            "stale": stale,
            "raises": lambda x: 1 / 0,
            "dies": lambda x: os._exit(7),
        }.get(variant, right)

    def variants(self, commission):
        made = super().variants(commission)
        return made | {"elsewhere": lambda: replace(made["right"](), device_active="cuda")}
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "engine.py").write_text(PLUGIN)
    return tmp_path / "engine.py"


def due(plugin, backends):
    config = tiny_config(plugin.parent, plugins=[str(plugin)], backends=backends)
    return {job.backend for job in plan_run(config, None).due}


def test_it_runs_under_auto_and_when_named(plugin, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert due(plugin, "auto") == {"cpu", "plan", "engine"}
    assert due(plugin, ["cpu"]) == {"cpu", "plan"}
    assert due(plugin, ["engine"]) == {"engine"}
    with pytest.raises(ConfigError, match="Did you mean 'engine'"):
        due(plugin, ["engin"])


def test_a_package_that_it_lacks_is_named(plugin, capsys):
    edit(plugin, '"engine"\n', '"engine"\n    packages = ("absent-package",)\n')
    with pytest.raises(LibraryMissingError, match="engine backend needs absent-package"):
        due(plugin, ["engine"])
    assert "engine" not in due(plugin, "auto")
    assert "Leaving out engine." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def build", "def make", "engine lacks build"),
        ('"engine"', '"torch"', "which is taken"),
        ('"engine"\n', '"engine"\n    reads = ".onnx"\n', "needs a tuple of strings for `reads`"),
        ('"engine"\n', '"engine"\n    declines = classmethod(lambda *_: 1 / 0)\n', "engine.py:11"),
        ('"engine"\n', '"engine"\n    devices = classmethod(lambda *_: ["tpu"])\n', "in devices"),
        ('"engine"\n', '"engine"\n    conditions = classmethod(lambda *_: {"v": 1})\n', "`str"),
    ],
)
def test_a_broken_one_is_named_before_any_job(plugin, old, new, message):
    edit(plugin, old, new)
    with pytest.raises(PluginError, match=message):
        due(plugin, ["engine"])


@pytest.mark.slow
def test_each_variant_is_checked_alone_and_an_edit_remeasures_only_the_plugin(plugin, tmp_path):
    settings = {"backends": ["cpu", "engine"], "plugins": "engine.py"}
    tune(tmp_path, **settings)
    assert "Against the peers" in full_report(tmp_path)
    rows = timings(tmp_path).filter(backend="engine")
    assert dict(rows["candidate", "status"].rows()) == {
        "right": "ok",
        **dict.fromkeys(("scaled", "stale"), "wrong"),
        **dict.fromkeys(("short", "raises", "dies", "elsewhere"), "crashed"),
    }
    assert "it gave [1, 9], and not 10 numbers" in rows["reason"]

    assert due(plugin, ["cpu", "engine"]) == set()
    edit(plugin, "1.01", "1.02")
    assert due(plugin, ["cpu", "engine"]) == {"engine"}

    plugin.unlink()  # Its results are read and merged without it.
    assert cli("merge", "results", "--results", "merged", cwd=tmp_path).returncode == 0
    assert "engine right" in next(tmp_path.glob("merged/*/report.md")).read_text()


@pytest.mark.parametrize("name", ["kernel_plugin/warp_linear", "backend_plugin/onnx_reference"])
def test_the_manual_shows_the_examples_as_they_are(name):
    _, code = (EXAMPLES / f"{name}.py").read_text().split("\n\n", 1)
    assert code in (EXAMPLES.parent / "docs/plugins.md").read_text()
