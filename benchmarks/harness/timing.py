"""The timers and the error that both sides are judged by.

A result is held until the next one is made, as in a caller's loop, so its address changes. A shared
host slows down for a second at a time, so a benchmark goes over all its cases `ROUNDS` times, and
gives the median of each figure.
"""

import time
from statistics import median

import numpy as np

from harness import card

SECONDS, WARM_CALLS, FEWEST_CALLS, ROUNDS = 0.05, 2, 3, 3
LOADED_S = 0.2
"""A card lowers its clock to meet its power limit only once a load has lasted."""


def once_ms(call):
    wait = card.synchronizer()
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1e3 * (time.perf_counter() - start)


def call_ms(call):
    """The median wall clock of a synchronised call."""
    wait, samples, end = card.synchronizer(), [], time.perf_counter() + SECONDS
    while len(samples) < WARM_CALLS + FEWEST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        _held = call()
        wait()
        samples.append(time.perf_counter() - start)
    return 1e3 * median(samples[WARM_CALLS:])


def sustained_ms(call):
    """The time of each call, when they are queued back to back."""

    def each_ms(count):
        def queue():
            for _ in range(count):
                _held = call()

        return once_ms(queue) / count

    each_ms(WARM_CALLS)
    a_second = 1e3 / each_ms(FEWEST_CALLS)
    each_ms(max(FEWEST_CALLS, round(LOADED_S * a_second)))
    return each_ms(max(FEWEST_CALLS, round(SECONDS * a_second)))


def sentences_per_s(call, batches):
    def one_pass():
        for batch in batches:
            _held = call(*batch)

    return 1e3 * sum(len(ids) for ids, _ in batches) / once_ms(one_pass)


def in_rounds(timers):
    """Each of these gives a dict of figures, or None once it has failed. So does this, by key."""
    rounds = {key: [] for key in timers}
    for _ in range(ROUNDS):
        for key, timer in timers.items():
            rounds[key].append(timer())
    return {key: _medians(rows) if all(rows) else None for key, rows in rounds.items()}


def _medians(rows):
    return {
        name: median(row[name] for row in rows) if isinstance(first, float) else first
        for name, first in rows[0].items()
    }


def relative_error(found, wanted):
    if (found.shape, found.dtype) != (wanted.shape, np.float32):
        raise ValueError(f"Got {found.dtype} {found.shape}, expected float32 {wanted.shape}.")
    # Without BLAS, whose threads would go on spinning while the next call is timed.
    return float(np.sqrt(np.square(found - wanted).sum() / np.square(wanted).sum()))
