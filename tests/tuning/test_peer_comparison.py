"""Where peers run, when they are due, and what the report says of them. None needs PyTorch."""

from dataclasses import replace
from importlib import metadata

import pytest
from support.doubles.machine import FakeMachine
from support.doubles.records import JOB, shard, timed, whole
from support.tiny import plan_run, tiny_config

from tunebench.devices.identity import identify
from tunebench.errors import LibraryMissingError
from tunebench.report.markdown import host_report
from tunebench.report.outline import Outline
from tunebench.report.results import HostResults
from tunebench.report.whole_model import peers
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store


@pytest.fixture
def torch_installed(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "2.11")


def due(folder, *backends):
    schedule = plan_run(tiny_config(folder, backends=list(backends)), None)
    return {("gpu" if "h100" in job.host else "cpu", job.backend) for job in schedule.due}


@pytest.mark.usefixtures("torch_installed")
def test_peers_run_beside_our_backends_and_alone_prefer_the_gpu(tmp_path, monkeypatch):
    FakeMachine().install(monkeypatch)
    assert due(tmp_path, "cpu", "torch") == {("cpu", "cpu"), ("cpu", "plan"), ("cpu", "torch")}
    assert due(tmp_path, "cuda", "torch") == {("gpu", "cuda"), ("gpu", "plan"), ("gpu", "torch")}
    assert due(tmp_path, "torch-compile") == {("gpu", "torch-compile")}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert due(tmp_path, "torch") == {("cpu", "torch")}


def test_a_peer_that_is_not_installed_is_named_before_any_job(tmp_path, monkeypatch):
    def absent(package):
        raise metadata.PackageNotFoundError(package)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(
        LibraryMissingError, match=r"torch-compile backend needs torch.*pip install torch"
    ):
        due(tmp_path, "cpu", "torch-compile")


def results_with(folder, peer_ms, peer_weights="a"):
    store, work = Store(folder), {"model": "0123", "weights": "a"}
    plans = [whole("default", 2.0, "plain"), whole("tuned", 1.0, "fast")]
    store.add(shard(plans, replace(JOB, backend="plan"), work))
    for backend, ms in (("torch", 9.0), ("torch-compile", peer_ms)):
        row = timed("model", backend, "best", ms, device_active="cpu")
        store.add(shard([row], replace(JOB, backend=backend), work | {"weights": peer_weights}))
    return HostResults(identify(None), CurrentView(store, JOB.host))


@pytest.mark.parametrize(
    ("peer_ms", "gain", "winner"),
    [(1.5, "1.50x", "tunebench"), (0.8, "0.80x", "torch-compile"), (1.01, "1.01x", "a tie")],
)
def test_the_report_names_the_winner_against_the_fastest_peer(tmp_path, peer_ms, gain, winner):
    results = results_with(tmp_path, peer_ms)
    table = peers(results).table.keeping("fastest peer", "gain", "winner")
    assert table.rows == [("torch-compile best", gain, winner)]
    assert f"| {winner} |" in host_report(Outline(results))


def test_a_peer_that_ran_other_weights_is_not_compared(tmp_path):
    assert peers(results_with(tmp_path, 1.5, peer_weights="b")).table.rows == []
