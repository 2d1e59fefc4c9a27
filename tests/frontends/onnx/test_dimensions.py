"""Sizes for dynamic dimensions, on their way from a flag to a plan's label."""

import re

import pytest
from typer.testing import CliRunner

from tunebench.cli.app import app
from tunebench.config.reader import settings_from
from tunebench.errors import ConfigError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload, dimensions_from


def configured(monkeypatch, *arguments):
    configs = []
    monkeypatch.setattr(
        "tunebench.pipeline.launch.launcher.run_workflow", lambda c, *_: configs.append(c)
    )
    CliRunner().invoke(app, ["tune", *arguments], catch_exceptions=False)
    return settings_from(*configs)


def test_flags_mean_what_the_config_key_does(monkeypatch):
    flagged = configured(monkeypatch, "a.onnx", "--dimension", "w=9", "--dimension", "h=8")
    assert flagged.models[0].dimensions == ((("h", 8), ("w", 9)),)
    assert flagged == settings_from(
        {"models": {"source": "a.onnx", "dimensions": {"h": "8", "w": 9}}}
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.onnx --dimension 8", "takes NAME=SIZE"),
        ("a.onnx --dimension h=-1", "takes NAME=SIZE"),
        ("a.onnx --sequence-length 0", "0 is not a whole number from 1"),
        ("a.onnx --dimension h=8 --dimension h=9", "gives h two sizes"),
        ("--dimension h=8", "--dimension goes with a SOURCE"),
    ],
)
def test_a_bad_flag_says_what_to_write(monkeypatch, arguments, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        configured(monkeypatch, *arguments.split())


def test_a_label_keeps_any_name():
    workload = Workload(dimensions=dimensions_from({"past + 1": 2, "a=b,c&d": 3, "é%": 0}))
    assert Workload.from_label(workload.label) == workload
    assert Workload(dimensions=dimensions_from({"w": 9, "h": 8})).label == "h=8,w=9"


@pytest.mark.parametrize("label", ["h=", "=8", "h=x", "h=8,w", "h=-1", "pp0", "0x0"])
def test_a_damaged_label_asks_for_nothing(label):
    assert Workload.from_label(label) == Workload.from_label(label + "x" + "9" * 5000) == Workload()


def test_a_model_with_no_dimensions_refuses_them():
    with pytest.raises(ConfigError, match="no dimensions to choose"):
        open_network("builtin://resnet18").graph(Workload(dimensions=(("h", 8),)))
