"""Which drivers, versions of NVRTC and cards go together."""

import pytest
from support.doubles.machine import FakeCard, FakeDriver, FakeMachine
from support.tiny import plan_run, tiny_config

from tunebench.cli import doctor
from tunebench.devices.cards import usable_cards
from tunebench.devices.compiler import nvrtc_capabilities
from tunebench.devices.launches import Geometry
from tunebench.errors import DriverMissingError, LibraryMissingError

THOR = [FakeCard("NVIDIA Thor", 110)]
MISFITS = [
    (FakeMachine(cuda=11040, nvrtc="12.9"), "CUDA 11.4, and CUDA 12 needs driver 525 or later"),
    (FakeMachine(cuda=12020), "CUDA 13 needs driver 580 or later.*install the cuda12 extra"),
    (FakeMachine(THOR, nvrtc="12.9"), "sm110, which NVRTC 12.9 cannot.*Install the cuda13 extra"),
    (FakeMachine([FakeCard(capability=140)]), "sm140, which NVRTC 13.0 cannot.*--upgrade"),
]


@pytest.mark.parametrize(("machine", "message"), MISFITS)
def test_a_misfit_stops_a_tune_before_any_work(monkeypatch, tmp_path, machine, message):
    machine.install(monkeypatch)
    with pytest.raises(LibraryMissingError, match=message):
        plan_run(tiny_config(tmp_path, backends="auto"), None)


@pytest.mark.parametrize("machine", [FakeMachine(cuda=12000, nvrtc="12.9"), FakeMachine(THOR)])
def test_the_least_that_fits_is_taken(monkeypatch, tmp_path, machine):
    machine.install(monkeypatch)
    assert plan_run(tiny_config(tmp_path, backends="auto"), None).run.local_hosts[0].cards


def test_doctor_names_the_least_driver(monkeypatch):
    FakeMachine(cuda=12020).install(monkeypatch)
    found = next(each for each in doctor.findings() if each.subject.startswith("driver and NVRTC"))
    assert found.state == "broken"
    assert "needs driver 580" in found.detail


def test_a_driver_that_lacks_a_call_is_called_too_old(monkeypatch):
    FakeMachine().install(monkeypatch)
    monkeypatch.delattr(FakeDriver, "cuDeviceGetUuid_v2")
    with pytest.raises(DriverMissingError, match=r"too old.*525"):
        usable_cards()


def test_the_real_nvrtc_knows_every_tier():
    pytest.importorskip("cuda.bindings")
    assert {75, 80, 90, 120} <= set(nvrtc_capabilities())


@pytest.mark.parametrize(("cuda", "attributes"), [(12020, 0), (12030, 1), (13000, 1)])
def test_launches_overlap_only_where_a_graph_can_hold_that(monkeypatch, cuda, attributes):
    pytest.importorskip("cuda.bindings")
    from tunebench.devices.gpu import Gpu

    FakeMachine(cuda=cuda).install(monkeypatch)
    gpu, (card,) = Gpu.__new__(Gpu), usable_cards()
    gpu.card, gpu.target, gpu.stream = card, card.target(), 0
    assert gpu._launch_config(Geometry((1,), 32), None).numAttrs == attributes
