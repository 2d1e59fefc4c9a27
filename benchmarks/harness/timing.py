"""The timers and the error that both sides are judged by.

A result is held until the next one is made, as in a caller's loop, so its address changes.
"""

import time
from statistics import median

import numpy as np

from harness import card

SECONDS, WARM_CALLS, FEWEST_CALLS, ROUNDS = 0.1, 2, 7, 3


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
    count = max(FEWEST_CALLS, round(1e3 * SECONDS / 2 / each_ms(FEWEST_CALLS)))
    return median(each_ms(count) for _ in range(ROUNDS))


def sentences_per_s(call, batches):
    def one_pass():
        for batch in batches:
            _held = call(*batch)

    sentences = sum(len(ids) for ids, _ in batches)
    return 1e3 * sentences / median(once_ms(one_pass) for _ in range(ROUNDS))


def relative_error(found, wanted):
    if (found.shape, found.dtype) != (wanted.shape, np.float32):
        raise ValueError(f"Got {found.dtype} {found.shape}, expected float32 {wanted.shape}.")
    # Without BLAS, whose threads would go on spinning while the next call is timed.
    return float(np.sqrt(np.square(found - wanted).sum() / np.square(wanted).sum()))
