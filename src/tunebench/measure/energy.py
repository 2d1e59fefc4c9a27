"""The energy of a launch, from a counter that moves only about ten times a second."""

import time
from collections.abc import Callable
from math import ceil

from tunebench.devices.base import Launch
from tunebench.measure.race import Clock

BURST_MS = 20
"""Enough to keep the card busy while the counter is read."""
LONGEST_TICK_S = 1


def joules_per_launch(
    launch: Launch,
    launch_ms: float,
    wait: Launch,
    counter: Callable[[], float | None],
    seconds: float,
    now: Clock = time.perf_counter,
) -> float | None:
    """Launch without a pause, from one tick to the first that comes `seconds` later.

    It is the whole card's energy, idle share included. None if the counter does not move.
    """
    repeats, launches = ceil(BURST_MS / launch_ms), 0
    latest, ticked, opening = counter(), now(), None
    while latest is not None and now() - ticked < LONGEST_TICK_S + 2e-3 * launch_ms:
        for _ in range(repeats):
            launch()
        joules, read = counter(), now()
        wait()
        if joules is not None and joules != latest:
            ticked = read
            if opening is None:
                opening, launches = (joules, read), 0
            elif read - opening[1] >= seconds:
                return (joules - opening[0]) / launches
        latest, launches = joules, launches + repeats
    return None
