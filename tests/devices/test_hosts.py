import multiprocessing
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, nullcontext
from dataclasses import astuple
from functools import partial

import pytest
from support.doubles.machine import FakeCard, FakeMachine
from support.resources import busy_cores
from support.tiny import plan_run, tiny_config

from tunebench import errors
from tunebench.devices.cards import cards_in_use, usable_cards
from tunebench.devices.guards import QuietGuard, check_fit, foreign_load, memory_limits
from tunebench.devices.identity import identify
from tunebench.devices.lease import is_leased, lease
from tunebench.devices.sensors import CALLER_VARIABLE, Sensors
from tunebench.pipeline.jobs import device_slot
from tunebench.pipeline.run import Run
from tunebench.pipeline.scheduling.footprints import Footprint

A100 = {"name": "NVIDIA A100-SXM4-40GB", "capability": 80, "memory_gib": 40}
T4 = {"name": "Tesla T4", "capability": 75, "memory_gib": 15}
V100 = {"name": "Tesla V100", "capability": 70}


def local_hosts(folder, **settings):
    return plan_run(tiny_config(folder, **{"backends": "auto"} | settings), None).run.local_hosts


@pytest.mark.parametrize("visible", ["1", "1,0", "uuid"])
def test_identity_and_readings_belong_to_the_device_that_computes(monkeypatch, visible):
    second = FakeCard(**A100, clock_mhz=1410)
    FakeMachine([FakeCard(), second]).install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible.replace("uuid", f"GPU-{second.uuid}"))
    (card,) = usable_cards(0)
    assert identify(card).name.startswith("a100-sxm4-40gb_")
    assert Sensors(card).read().sm_clock_mhz == 1410


def test_unlike_cards_are_two_hosts_and_like_ones_are_one(monkeypatch, tmp_path):
    FakeMachine([FakeCard(), FakeCard(**T4), FakeCard(), FakeCard(**V100)]).install(monkeypatch)
    found = {
        s.host.name.partition("_")[0]: [card.ordinal for card in s.cards]
        for s in local_hosts(tmp_path)
    }
    assert found == {"h100-80gb-hbm3": [0, 2], "tesla-t4-15gib": [1]}


def test_a_host_does_not_depend_on_the_machines_name_but_does_on_its_label(monkeypatch):
    FakeMachine().install(monkeypatch)
    before = identify(usable_cards()[0])
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed")
    FakeMachine().install(monkeypatch)  # Another card of the same kind.
    assert identify(usable_cards()[0]) == before
    assert identify(usable_cards()[0], "rack2").name == f"{before.name}_rack2"


def test_cpu_rows_belong_to_the_cpu_alone(monkeypatch, tmp_path):
    FakeMachine().install(monkeypatch)
    on_gpu, on_cpu = local_hosts(tmp_path, backends=["cpu", "cuda"])
    assert (list(on_gpu.environments), list(on_cpu.environments)) == (["cuda"], ["cpu"])
    assert on_cpu.host == identify(None)


def test_a_mig_slice_is_its_own_host_and_its_missing_readings_are_null(monkeypatch, tmp_path):
    piece = FakeCard("NVIDIA H100 80GB HBM3 MIG 1g.10gb", memory_gib=10, readable=False)
    FakeMachine([FakeCard(), piece]).install(monkeypatch)
    _, local = local_hosts(tmp_path)
    sensors = Sensors(local.cards[0])

    assert local.host.name.startswith("h100-80gb-hbm3-mig-1g.10gb_")
    assert set(astuple(sensors.read())) == {None}
    assert (local.environments["cuda"]["power_limit"], sensors.clock_share()) == (None, None)
    assert QuietGuard(0.5, 0, lambda: 0).disturbance(sensors) is None


@pytest.mark.parametrize(
    ("card", "throttled"),
    [({}, False), ({"clock_mhz": 1129}, True), ({"slowdowns": 4}, True), ({"slowdowns": 1}, False)],
)
def test_a_slow_clock_or_a_slowdown_counts_as_throttled(monkeypatch, card, throttled):
    FakeMachine([FakeCard(**card)]).install(monkeypatch)
    assert Sensors(usable_cards()[0]).read().throttled is throttled


@pytest.mark.parametrize(
    "machine", [FakeMachine([]), FakeMachine([FakeCard(**V100)]), FakeMachine(init_error=34)]
)
def test_only_auto_falls_to_the_cpu_when_there_is_no_usable_gpu(
    monkeypatch, tmp_path, capsys, machine
):
    machine.install(monkeypatch)
    assert [list(local.environments) for local in local_hosts(tmp_path)] == [["cpu"]]
    assert "No usable GPU, so tuning the cpu backend" in capsys.readouterr().out
    with pytest.raises(errors.NoUsableGpuError):
        local_hosts(tmp_path, backends=["cuda"])


def test_an_empty_cuda_visible_devices_hides_the_gpu(monkeypatch, tmp_path):
    FakeMachine().install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert local_hosts(tmp_path)[0].host.gpu is None


def test_a_gpu_with_a_broken_driver_is_an_error(monkeypatch, tmp_path):
    FakeMachine(init_error=803).install(monkeypatch)
    with pytest.raises(
        errors.CallError, match=r"cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH \(803\)"
    ):
        local_hosts(tmp_path)


@pytest.mark.parametrize(
    ("card", "settings", "error", "message"),
    [
        ({}, {"device": 3}, errors.NoSuchDeviceError, "no device 3: 1 found"),
        (V100, {"device": 0}, errors.DeviceTooOldError, "Tesla V100 is sm70"),
        (
            A100,
            {"tier": "sm90"},
            errors.TierError,
            "Tier sm90 cannot run on NVIDIA A100.*sm75, sm80",
        ),
        ({}, {"tier": "sm120"}, errors.TierError, "Tier sm120 cannot run"),
        ({}, {"tier": "sm61"}, errors.TierError, "Unknown tier 'sm61'"),
        (T4, {"math": ["bf16"]}, errors.MathUnsupportedError, "no bf16 on tesla-t4.*need sm80"),
        (T4, {"math": ["fp8"]}, errors.MathUnsupportedError, "no fp8 on tesla-t4.*need sm89"),
        (
            {},
            {"backends": ["library"], "driver_only": True},
            errors.LibraryForbiddenError,
            "under driver-only",
        ),
    ],
)
def test_a_request_that_the_device_cannot_meet_names_the_cause(
    monkeypatch, tmp_path, card, settings, error, message
):
    FakeMachine([FakeCard(**card)]).install(monkeypatch)
    with pytest.raises(error, match=message):
        local_hosts(tmp_path, **settings)


@pytest.mark.parametrize(
    ("capability", "tier"), [(75, 75), (86, 80), (89, 80), (90, 90), (100, 80), (120, 120)]
)
def test_the_device_picks_its_tier(monkeypatch, capability, tier):
    FakeMachine([FakeCard(capability=capability)]).install(monkeypatch)
    assert usable_cards()[0].target().tier == tier


def test_a_math_that_the_card_lacks_is_skipped_with_its_reason(monkeypatch, tmp_path, capsys):
    FakeMachine([FakeCard(**T4)]).install(monkeypatch)
    schedule = plan_run(tiny_config(tmp_path, backends="auto"), None)
    assert {(job.batch, job.math) for job in schedule.due} == {
        (b, m) for b in (1, 8, 32) for m in ("fp32", "fp16")
    }
    assert "its tensor cores need sm80" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("card", "load", "complaint"),
    [
        ({"processes": 2}, 0, "2 other processes on the GPU"),
        ({"processes": 1, "desktop": ("G", "C+G")}, 0, "1 other process on the GPU"),
        ({"desktop": ("G",), "desktop_percent": 90}, 0, "keep 90% of the GPU busy"),
        (
            {"desktop": ("C+G",), "desktop_percent": 90, "tells_processes_apart": False},
            0,
            "keep 90% of the GPU busy",
        ),
        ({"slowdowns": 0x20}, 0, "throttled by heat"),
        ({}, 0.9, "90% of the cores"),
    ],
)
def test_a_busy_host_is_waited_for_and_then_refused_with_the_way_out(
    monkeypatch, card, load, complaint
):
    FakeMachine([FakeCard(**card)]).install(monkeypatch)
    sensors, guard, told = Sensors(usable_cards()[0]), QuietGuard(0.75, 0.1, lambda: load), []
    with pytest.raises(errors.HostBusyError, match=f"{complaint}.*--max-load 0"):
        guard.wait(lambda: guard.disturbance(sensors), told.append)
    assert len(told) == 1
    assert QuietGuard(0, 0, lambda: load).disturbance(sensors) is None


@pytest.mark.parametrize("apart", [True, False])
@pytest.mark.parametrize(("percent", "clock_mhz"), [(3, 1980), (35, 210)])
def test_an_idle_desktop_disturbs_nothing(monkeypatch, apart, percent, clock_mhz):
    card = FakeCard(clock_mhz=clock_mhz, desktop=("C+G", "G", "C+G"), desktop_percent=percent)
    card.tells_processes_apart = apart
    FakeMachine([card]).install(monkeypatch)
    sensors, guard = Sensors(usable_cards()[0]), QuietGuard(0.75, 0, lambda: 0)
    assert guard.disturbance(sensors) is None
    card.processes = 1  # The job itself, which keeps the card busy.
    assert guard.intruders(sensors, own=1) is None


def test_a_program_that_waits_for_its_tune_is_no_intruder_on_its_own_card(monkeypatch):
    FakeMachine([FakeCard(processes=1, opened_here=True), FakeCard(processes=1)]).install(
        monkeypatch
    )
    (own,) = cards_in_use()
    monkeypatch.setenv(CALLER_VARIABLE, own.uuid)
    guard = QuietGuard(0.75, 0, lambda: 0)
    disturbances = [guard.disturbance(Sensors(card)) for card in usable_cards()]
    assert disturbances == [None, "1 other process on the GPU"]


def turn_on(monkeypatch, folder, cards, max_wait_s=0):
    FakeMachine(cards).install(monkeypatch)
    run = plan_run(tiny_config(folder, backends=["cuda"]), None).run
    monkeypatch.setattr(Run, "guard", QuietGuard(0.75, max_wait_s, lambda: 0))
    return device_slot.DeviceSlot(
        run, run.local_hosts[0].host.name, "A job", 1, Footprint(0, 0)
    )._holding()


def test_a_job_takes_the_idle_one_of_like_cards(monkeypatch, tmp_path):
    with turn_on(monkeypatch, tmp_path, [FakeCard(processes=1), FakeCard()]) as hold:
        assert hold.card.ordinal == 1
        assert [is_leased(card) for card in usable_cards()] == [False, True]


def test_a_job_waits_for_the_card_of_another_job_rather_than_give_up(monkeypatch, tmp_path):
    cards = [FakeCard(processes=1), FakeCard(processes=1)]
    turn = turn_on(monkeypatch, tmp_path, cards)
    with ExitStack() as other_job:

        def finish(_):
            cards[1].processes = 0
            other_job.close()

        other_job.enter_context(lease(usable_cards(1)))
        monkeypatch.setattr(time, "sleep", finish)
        with turn as hold:
            assert hold.card.ordinal == 1


def test_a_job_gives_up_when_every_card_stays_busy(monkeypatch, tmp_path):
    turn = turn_on(monkeypatch, tmp_path, [FakeCard(processes=1), FakeCard(processes=1)], 0.1)
    with pytest.raises(errors.HostBusyError, match="1 other process"), turn:
        pass
    assert not any(map(is_leased, usable_cards()))


def test_the_wait_ends_when_the_host_calms_down():
    loads = iter([1.0, 0.1])
    guard = QuietGuard(0.75, 60, lambda: next(loads))
    guard.wait(lambda: guard.disturbance(Sensors(None)))
    assert next(loads, "all read") == "all read"


def open_and_time(folder, link):
    with link.awaiting_device():
        (folder / "opened").touch()
    (folder / "timed").touch()


@pytest.mark.parametrize("calms_down", [True, False])
def test_a_job_opens_its_device_during_the_look_at_the_cores_and_times_only_after(
    tmp_path, monkeypatch, calms_down
):
    def load():
        while not (tmp_path / "opened").exists():
            assert time.monotonic() < patience
            time.sleep(0.01)
        time.sleep(0.1)
        assert not (tmp_path / "timed").exists()
        return 0.1 if calms_down else 0.9

    patience, run = time.monotonic() + 60, plan_run(tiny_config(tmp_path), None).run
    monkeypatch.setattr(Run, "guard", QuietGuard(0.75, 0, load))
    turn = device_slot.DeviceSlot(run, run.local_hosts[0].host.name, "A job", 1, Footprint(0, 0))
    with nullcontext() if calms_down else pytest.raises(errors.HostBusyError, match="90%"):
        turn.take(partial(open_and_time, tmp_path), timeout_s=60)
    assert (tmp_path / "timed").exists() == calms_down


@pytest.mark.xdist_group("load")
def test_the_runs_own_load_does_not_count_but_anothers_does():
    with subprocess.Popen(["sleep", "60"]) as other_run, busy_cores():
        as_own, as_foreign = (
            sorted(foreign_load(pid) for _ in range(5))[2] for pid in (os.getpid(), other_run.pid)
        )
        other_run.kill()
    assert as_own < 0.75 < as_foreign


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": str(3 << 30), "memory.stat": f"anon {1 << 30}\nfile {2 << 30}"},
        {
            "memory/memory.limit_in_bytes": str(3 << 30),
            "memory/memory.stat": f"total_rss {1 << 30}",
        },
    ],
)
def test_a_containers_limit_counts_towards_the_fit(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    limits = {name: limit for name, limit in memory_limits(tmp_path).items() if "container" in name}
    check_fit(2 << 30, limits)
    with pytest.raises(
        errors.DoesNotFitError, match=r"needs about 2.5 GiB, and the container's limit allows 2.0"
    ):
        check_fit(5 << 29, limits)


def _hold(cards, folder, job):
    with lease(cards) as card:
        claim = folder / card.uuid
        claim.touch(exist_ok=False)  # Fails if another job is on this card.
        (folder / f"{job}.on").write_text(card.uuid)
        time.sleep(0.2)
        claim.unlink()
        if job == 0:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.xdist_group("load")
def test_eight_jobs_never_share_one_of_two_cards_and_a_killed_job_frees_its_own(
    monkeypatch, tmp_path
):
    FakeMachine([FakeCard(), FakeCard()]).install(monkeypatch)
    cards, spawn = usable_cards(), multiprocessing.get_context("spawn")
    jobs = [spawn.Process(target=_hold, args=(cards, tmp_path, job)) for job in range(8)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(60)

    assert [job.exitcode for job in jobs] == [-signal.SIGKILL] + [0] * 7
    assert {path.read_text() for path in tmp_path.glob("*.on")} == {card.uuid for card in cards}
    assert not any(map(is_leased, cards))
