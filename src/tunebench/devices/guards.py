"""Keeps timings off a host that is busy, hot or too small."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tunebench.cores import CGROUP
from tunebench.devices.cards import Card
from tunebench.devices.lease import is_leased
from tunebench.devices.sensors import Sensors
from tunebench.errors import DoesNotFitError, HostBusyError

LOOK_S, PAUSE_S = 0.1, 0.5
GRAPHICS_SHARE = 0.25
"""Of the card, the most that a desktop or a browser may use."""
ADVICE = (
    "Wait for it to calm down, or measure anyway: pass --max-load 0 to `tunebench tune`, or "
    "--config max_load=0 to `./run tune` and Snakemake."
)
CGROUP_MEMORY = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def _cpu_seconds(root_pid: int) -> dict[int, float]:
    """Of a process and its descendants."""
    seconds = {}
    with suppress(psutil.Error):
        root = psutil.Process(root_pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def foreign_load(run_pid: int) -> float:
    """The share of our cores that is busy right now with anything but this run.

    The load average would not do: for a minute it remembers the run's own compiling.
    """
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    before, start = _cpu_seconds(run_pid), time.monotonic()
    shares = psutil.cpu_percent(LOOK_S, percpu=True)
    own = sum(now - before.get(pid, 0) for pid, now in _cpu_seconds(run_pid).items())
    ours = [share / 100 for core, share in enumerate(shares) if cores is None or core in cores] or [
        0
    ]
    return max(0.0, sum(ours) - own / (time.monotonic() - start)) / len(ours)


@dataclass(frozen=True)
class QuietGuard:
    """Finds what would disturb a timing, and waits for it to end."""

    max_load: float
    """Zero turns the whole guard off."""
    max_wait_s: float
    load: Callable[[], float]

    def intruders(self, sensors: Sensors, own: int) -> str | None:
        """A program that computes always counts, and one that draws when it keeps the card busy."""
        if not self.max_load:
            return None
        if (others := sensors.processes() - own) > 0:
            return f"{others} other process{'es' * (others > 1)} on the GPU"
        share = sensors.graphics_share(has_work_of_ours=own > 0)
        if share > GRAPHICS_SHARE:
            return f"graphics programs that keep {share:.0%} of the GPU busy"
        return None

    def require_no_intruder(self, sensors: Sensors) -> None:
        """For a job that holds a context, after it has timed something."""
        if intruders := self.intruders(sensors, own=1):
            raise HostBusyError(f"While measuring, there came {intruders}. {ADVICE}")

    def disturbance(self, sensors: Sensors) -> str | None:
        return self.on_the_card(sensors) or self.on_the_cores()

    def on_the_card(self, sensors: Sensors) -> str | None:
        """Call this before opening a context, while every process on the GPU is someone else's."""
        if intruders := self.intruders(sensors, own=0):
            return intruders
        hot = self.max_load and any("thermal" in reason for reason in sensors.slowdowns() or ())
        return "the GPU is throttled by heat" if hot else None

    def on_the_cores(self) -> str | None:
        load = self.load() if self.max_load else 0
        return (
            f"others keep {load:.0%} of the cores busy, over max_load {self.max_load:g}"
            if load > self.max_load
            else None
        )

    def wait(
        self, look: Callable[[], str | None], on_wait: Callable[[str], None] = lambda _: None
    ) -> None:
        patience, began = Patience(self.max_wait_s, on_wait), time.monotonic()
        while disturbance := look():
            patience.endure(disturbance, began)
            began = time.monotonic()


@dataclass
class Patience:
    """One wait for a quiet host. Time spent waiting for a lease in between does not count."""

    seconds: float
    on_wait: Callable[[str], None]
    waited_s: float = 0

    def endure(self, disturbance: str, look_began: float) -> None:
        """Pauses before the next look, or gives up."""
        if self.waited_s >= self.seconds:
            raise HostBusyError(
                f"The host is not quiet after {self.seconds:g} s: {disturbance}. {ADVICE}"
            )
        if not self.waited_s:
            self.on_wait(f"Waiting up to {self.seconds:g} s for a quiet host: {disturbance}.")
        time.sleep(PAUSE_S)
        self.waited_s += time.monotonic() - look_began


class CardChooser:
    """Takes the first quiet one of like cards. `max_wait_s` runs while all are disturbed."""

    def __init__(
        self, guard: QuietGuard, cards: Sequence[Card], on_wait: Callable[[str], None]
    ) -> None:
        self._guard, self._sensors = guard, {card: Sensors(card) for card in cards}
        self._patience = Patience(guard.max_wait_s, on_wait)

    def accept(self, card: Card | None) -> bool:
        """Asked under the card's lock."""
        if card is None or not (disturbance := self._guard.on_the_card(self._sensors[card])):
            return True
        others = [other for other in self._sensors if other != card]
        # What another job of ours holds will come free.
        if all(self._guard.on_the_card(self._sensors[c]) and not is_leased(c) for c in others):
            self._patience.endure(disturbance, time.monotonic())
        return False


def _container_room(cgroup: Path) -> int | None:
    """What a container may still take. Its page cache does not count, since that gives way."""
    for limit, statistics, key in CGROUP_MEMORY:
        with suppress(OSError, ValueError, KeyError):
            used = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            return int((cgroup / limit).read_text()) - int(used[key])
    return None


def memory_limits(cgroup: Path = CGROUP) -> dict[str, int | None]:
    memory = psutil.virtual_memory()
    return {
        "total RAM": memory.total,
        "the container's limit": _container_room(cgroup),
        "free RAM": memory.available,
    }


def check_fit(needed: int, limits: dict[str, int | None]) -> None:
    for name, limit in limits.items():
        if limit is not None and needed > limit:
            raise DoesNotFitError(
                f"It needs about {needed / 2**30:.1f} GiB, and {name} allows {limit / 2**30:.1f} "
                "GiB. "
                "Use a smaller batch."
            )
