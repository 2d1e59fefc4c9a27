"""Waits until a host is quiet, and records the hosts and the run."""

from tunebench.devices.lease import is_leased
from tunebench.devices.sensors import Sensors
from tunebench.files import write_json
from tunebench.output import say
from tunebench.pipeline.failure import prune_runs
from tunebench.pipeline.run import Run, RunFolder
from tunebench.pipeline.scheduling.schedule import Schedule
from tunebench.store.records import write_host


def _wait_for_a_quiet_host(run: Run, hosts: list[str]) -> None:
    cards = [card for host in hosts for card in run.local_host(host).cards or [None]]
    guard, sensors = run.guard, [Sensors(card) for card in cards]

    def look() -> str | None:
        # Another run's job is no disturbance: ours will wait for its lease.
        found = [
            None if is_leased(card) else guard.disturbance(s)
            for card, s in zip(cards, sensors, strict=True)
        ]
        return found[0] if found and all(found) else None

    guard.wait(look, say)


def main(folder: RunFolder) -> None:
    schedule = folder.read(folder.root / "schedule.json", Schedule)
    prune_runs(folder.root.parents[1])
    if not (run := schedule.run).on_a_cluster:
        _wait_for_a_quiet_host(run, schedule.hosts)
    for local in run.local_hosts:
        write_host(run.store, local.host)
    write_json(folder.root / "run.json", run)
