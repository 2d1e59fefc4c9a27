"""Targets, what is asked of a scheduler, and use as a module. test_slurm.py has a real Slurm."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import ROOT
from support.doubles.machine import FakeCard, FakeMachine
from support.tiny import plan_target, run, tiny_config

from tunebench.config.reader import settings_from
from tunebench.config.settings import NodeKind
from tunebench.errors import ConfigError, TunebenchError, WrongHostError
from tunebench.pipeline.cluster.submissions import needs_a_gpu, resources
from tunebench.pipeline.launch.start import Start
from tunebench.pipeline.scheduling.footprints import Footprint
from tunebench.pipeline.scheduling.local_hosts import cards_here


def begin(folder, *targets):
    return Start("1", settings_from(tiny_config(folder, backends="auto", targets=list(targets))))


def test_two_targets_that_are_one_host_are_measured_once_unless_labelled(
    tmp_path, monkeypatch, capsys
):
    FakeMachine().install(monkeypatch)
    begun = begin(tmp_path, {"name": "a"}, {"name": "b"}, {"name": "c", "label": "rack2"})
    a, b, c, again = (plan_target(tmp_path, begun, name) for name in "abca")
    assert (len(a.due), len(b.due), len(c.due), len(again.due)) == (27, 0, 27, 27)
    assert c.hosts == [f"{a.hosts[0]}_rack2"]
    assert "Targets b and a are both NVIDIA H100" in capsys.readouterr().out


def test_a_gpu_target_never_falls_to_the_cpu(tmp_path, monkeypatch):
    FakeMachine([]).install(monkeypatch)
    begun = begin(tmp_path, {"name": "a"}, {"name": "b", "backends": "CPU", "cpus": "2"})
    with pytest.raises(TunebenchError, match="On target a: The NVIDIA driver sees no device"):
        plan_target(tmp_path, begun, "a")
    assert [needs_a_gpu(begun.run_of(name)) for name in "ab"] == [True, False]
    assert plan_target(tmp_path, begun, "b").run.settings.threads == 2


def test_a_job_takes_any_like_node_and_refuses_every_other(tmp_path, monkeypatch):
    FakeMachine().install(monkeypatch)
    meant = plan_target(tmp_path, begin(tmp_path, {"name": "a"}), "a").run
    alike = FakeMachine().install(monkeypatch)
    assert [card.uuid for card in cards_here(*meant.local_hosts, meant)] == [alike.cards[0].uuid]

    for node, message in (
        (FakeMachine([FakeCard("NVIDIA H200")]), "meant for NVIDIA H100.*landed on NVIDIA H200"),
        (FakeMachine(driver="590.2"), "unlike the one that was probed: driver changed from 580"),
        (FakeMachine([]), "meant for NVIDIA H100.*sees no device"),
    ):
        node.install(monkeypatch)
        with pytest.raises(WrongHostError, match=message):
            cards_here(*meant.local_hosts, meant)


def test_resources_follow_the_estimate_and_double_with_each_attempt_up_to_the_limits():
    kind, jobs = NodeKind("a", gpu_type="h100"), [Footprint(2 << 30, 0, 60), Footprint(1, 0, 300)]
    asked = [resources(kind, True, jobs, attempt) for attempt in (1, 2)]
    assert [(each["mem_mb"], each["runtime"]) for each in asked] == [(3072, 10), (6144, 20)]
    assert (asked[0]["gres"], resources(kind, False, jobs, 1)["gres"]) == ("gpu:h100:1", None)
    capped = resources(replace(kind, max_memory_mb=4000, max_minutes=15), True, jobs, 3)
    assert (capped["mem_mb"], capped["runtime"]) == (4000, 15)


@pytest.mark.parametrize(
    ("gpu_type", "flag"),
    [
        (None, "--gres=gpu:1"),
        ("h100", "--gres=gpu:h100:1"),
        ("a100-80g", "--gpus-per-node=a100-80g:1"),
    ],
)
def test_the_slurm_plugin_takes_any_gpu_type(gpu_type, flag):
    plugin = pytest.importorskip("snakemake_executor_plugin_slurm")
    from snakemake.iocontainers import ResourceList

    asked = resources(NodeKind("a", gpu_type=gpu_type), True, [], 1)
    given = ResourceList(
        fromdict={name: value for name, value in asked.items() if value is not None}
    )
    job = SimpleNamespace(resources=given, threads=1)
    names = "run_uuid", "slurm_logfile", "comment_str", "account", "partition", "workdir"
    plugin.validate_slurm_extra(job)
    command = plugin.get_submit_command(job, dict.fromkeys(names, "")) + plugin.set_gres_string(job)
    assert [word for word in command.split() if "gpu" in word] == [flag]


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([{"name": "a"}, {"name": "A"}], "Two targets have the name 'a'"),
        ([{"name": "a", "partiton": "gpu"}], "Did you mean 'partition'"),
        ([{"name": "../a"}], r"targets\[0\].name"),
    ],
)
def test_a_bad_target_is_named(tmp_path, targets, message):
    with pytest.raises(ConfigError, match=message):
        begin(tmp_path, *targets)


@pytest.mark.slow
def test_another_workflow_imports_this_one_as_a_module(tmp_path):
    (tmp_path / "Snakefile").write_text(f"""
module tunebench:
    snakefile: {str(ROOT / "Snakefile")!r}
    config: config["tuning"]

use rule * from tunebench as tunebench_*

rule deploy:
    input: rules.tunebench_tune.input
    output: "plan.json"
    shell: "cp results/*/tuned/tiny.json {{output}}"
""")
    settings = tiny_config(tmp_path, targets=[{"name": "a", "cpus": 1}])
    (tmp_path / "theirs.json").write_text(json.dumps({"tuning": settings, "their_key": 1}))
    command = (
        sys.executable,
        "-m",
        "snakemake",
        "deploy",
        "--cores",
        1,
        "--configfile",
        "theirs.json",
    )
    done = run(*command, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "plan.json").read_text())["model"]["id"] == "tiny"
