"""Shows what is running, and roughly how long the run has left."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from statistics import fmean
from threading import Event, Thread

from tunebench.output import say
from tunebench.store.rows import Job

FIRST_LINE_S, NEXT_LINE_S = 3, 30
FEWEST_JOBS = 2
"""To estimate from."""
Advance = Callable[[], None]


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


@contextmanager
def _bar(title: str, total: int) -> Iterator[Advance]:
    from rich.markup import escape
    from rich.progress import Progress

    # No refresh thread, which would compete with what is being timed.
    with Progress(transient=True, auto_refresh=False, redirect_stderr=False) as bar:
        spec = bar.add_task(escape(title), total=total)
        yield lambda: bar.update(spec, advance=1, refresh=True)


@contextmanager
def _lines(title: str, total: int) -> Iterator[Advance]:
    """By the clock, since one unit of work can take minutes. Short work prints none."""
    done, began, finished = 0, time.monotonic(), Event()

    def advance() -> None:
        nonlocal done
        done += 1

    def report() -> None:
        pause = FIRST_LINE_S
        while not finished.wait(pause):
            share = f", {done} of {total} parts done" * (0 < done < total)
            say(f"{title}: running for {_duration(time.monotonic() - began)}{share}")
            pause = NEXT_LINE_S

    reporter = Thread(target=report)
    reporter.start()
    try:
        yield advance
    finally:
        finished.set()
        reporter.join()


def show_progress(title: str, total: int) -> AbstractContextManager[Advance]:
    """A bar on a terminal, and plain lines elsewhere. Call what it gives after each unit."""
    return (_bar if sys.stdout.isatty() else _lines)(title, total)


def time_left(held_s: Mapping[Job, float], waiting: Collection[Job], elapsed_s: float) -> str:
    """In words, from how long the finished jobs held their device. Empty if it is too early.

    A waiting job is taken to be like those of its model and backend, or else of its backend, or
    else like all. Scaling by the wall clock allows for start-up and for jobs that overlap.
    """
    if len(held_s) < FEWEST_JOBS or not waiting:
        return ""

    def kinds(job: Job) -> list[tuple[str, ...]]:
        return [(job.host, job.backend, job.model), (job.host, job.backend), ()]

    seen = defaultdict(list)
    for job, seconds in held_s.items():
        for kind in kinds(job):
            seen[kind].append(seconds)
    means = {kind: fmean(seconds) for kind, seconds in seen.items()}
    ahead = sum(next(means[kind] for kind in kinds(job) if kind in means) for job in waiting)
    return f"roughly {_duration(max(1, ahead * elapsed_s / sum(held_s.values())))} left"
