"""The real `Gpu`, over a driver that runs nothing."""

import pytest
from support.doubles.machine import FakeMachine
from support.tiny import images, write_tiny

import tunebench

pytest.importorskip("cuda.bindings.driver")
from cuda.bindings import driver
from support.doubles.idle_driver import SUCCESS, IdleDriver


@pytest.fixture
def source(tmp_path, monkeypatch):
    FakeMachine().install(monkeypatch)
    IdleDriver().install(monkeypatch)
    monkeypatch.setattr("tunebench.devices.gpu.compile_kernel", lambda *_: b"code")
    monkeypatch.setattr("tunebench.devices.gpu.nvrtc_version", lambda: "13.0")
    return write_tiny(tmp_path / "tiny.safetensors")


def test_a_new_size_binds_while_the_interpreter_waits_for_its_pools(source, monkeypatch):
    model = tunebench.load(source, backend="cuda")
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # The main thread still lives.
    assert model(images(3)).shape == (3, 10)


def test_a_sink_runs_on_the_callers_own_gpu(source, monkeypatch):
    contexts, heard = [theirs := 10**6], []
    model = tunebench.load(source, backend="cuda", telemetry=lambda _: heard.append(contexts[-1]))
    monkeypatch.setattr(driver, "cuCtxGetCurrent", lambda: (SUCCESS, contexts[-1]))
    monkeypatch.setattr(driver, "cuCtxSetCurrent", contexts.append)
    model(images(1))
    assert heard == [theirs] and len(contexts) == 3
