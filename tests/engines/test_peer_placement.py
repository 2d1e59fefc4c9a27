"""Peers that take only some models and devices, and models that have no plan."""

from dataclasses import replace

import pytest
from support.doubles.machine import FakeMachine
from support.doubles.records import JOB, shard, timed
from support.tiny import plan_run, tiny_config

from tunebench.cli.recommend import print_recommendations
from tunebench.devices.identity import identify
from tunebench.engines.pytorch import Eager
from tunebench.errors import ConfigError, LibraryMissingError, NoUsableGpuError
from tunebench.pipeline.scheduling.model_jobs import model_jobs
from tunebench.pipeline.scheduling.recording import record_requests
from tunebench.report.publish import publish
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.records import write_host


@pytest.fixture
def peer(monkeypatch):
    """Changes what the `torch` peer says of itself."""
    monkeypatch.setattr(Eager, "conditions", lambda _: {"torch": "2.11"})

    def change(devices=("cuda", "cpu"), reads=()):
        monkeypatch.setattr(Eager, "devices", lambda _: devices)
        monkeypatch.setattr(Eager, "reads", reads)

    return change


def schedule(folder, backends):
    return plan_run(tiny_config(folder, backends=backends), None)


def placed(planned):
    return {("gpu" if "h100" in job.host else "cpu", job.backend) for job in planned.due}


def test_a_peer_for_the_cpu_alone_is_filed_under_the_cpu(tmp_path, monkeypatch, peer):
    FakeMachine().install(monkeypatch)
    peer(devices=["cpu"])
    both = schedule(tmp_path, ["cuda", "torch"])
    assert placed(both) == {("gpu", "cuda"), ("gpu", "plan"), ("cpu", "torch")}
    assert both.run.hosts_at_most == 1  # So `output` still names the one plan's file.
    assert [local.cards for local in schedule(tmp_path, ["torch"]).run.local_hosts] == [()]


def test_a_peer_for_gpus_alone_needs_one(tmp_path, monkeypatch, peer):
    FakeMachine().install(monkeypatch)
    peer(devices=["cuda"])
    due = placed(schedule(tmp_path, ["cpu", "torch"]))
    assert due == {("cpu", "cpu"), ("cpu", "plan"), ("gpu", "torch")}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(NoUsableGpuError):
        schedule(tmp_path, ["torch"])


def test_auto_adds_an_installed_peer_only_for_its_own_files(tmp_path, monkeypatch, peer):
    FakeMachine().install(monkeypatch)
    peer(devices=["cpu"], reads=(".safetensors",))
    assert ("cpu", "torch") in placed(schedule(tmp_path, "auto"))
    peer(devices=["cpu"], reads=(".other",))
    assert len(schedule(tmp_path, "auto").run.local_hosts) == 1

    def absent(_):
        raise LibraryMissingError("It is not installed.")

    peer(devices=["cpu"], reads=(".safetensors",))
    monkeypatch.setattr(Eager, "conditions", absent)
    assert len(schedule(tmp_path, "auto").run.local_hosts) == 1


def test_a_declined_job_has_a_skipped_row_and_is_never_due(tmp_path, peer, capsys):
    peer(reads=(".other",))
    first = schedule(tmp_path, ["cpu", "torch"])
    assert (placed(first), first.declined) == ({("cpu", "cpu"), ("cpu", "plan")}, ["tiny"])
    assert "torch skips tiny: torch runs only .other files." in capsys.readouterr().out

    run = first.run
    record_requests(run, model_jobs(run.model("tiny"), run))
    rows = CurrentView(run.store, run.local_hosts[0].host.name).rows()
    assert rows["backend", "status", "reason"].rows() == [
        ("torch", "skipped", "torch runs only .other files")
    ]
    second = schedule(tmp_path, ["cpu", "torch"])
    assert (placed(second), second.declined) == (placed(first), [])
    with pytest.raises(ConfigError, match=r"Nothing can run\. torch skips tiny"):
        schedule(tmp_path, ["torch"])


def test_a_model_with_no_plan_is_reported_and_recommended(tmp_path, capsys):
    store, host = Store(tmp_path), identify(None)
    write_host(store, host)
    for batch, times in {1: (3.0, 2.0), 8: (9.0, 8.0)}.items():
        rows = [
            timed("model", "engine", f"way{ms:g}", ms, device_active="cpu", p95_ms=ms)
            for ms in times
        ]
        job = replace(JOB, host=host.name, backend="engine", batch=batch)
        store.add(shard(rows, job, why_no_plan="tunebench does not implement Det"))

    publish(store, [host.name])
    for name in ("report.md", "report.html"):
        report = (tmp_path / host.name / name).read_text()
        assert "Deploy engine way8 at batch 8 in fp32" in report
        assert "tunebench does not implement Det" in report
    assert not store.plan_path(host.name, "tiny").exists()
    print_recommendations(tmp_path, [], {"max_latency_ms": 5})
    assert "engine way2 at batch 1 in fp32" in capsys.readouterr().out
