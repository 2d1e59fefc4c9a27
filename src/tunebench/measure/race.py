"""Decides how long to time each of several candidates. It sees only numbers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from statistics import median
from typing import Literal

from tunebench.measure.statistics import Summary

Draw = Callable[[], Sequence[float]]
"""Runs a candidate for a moment, and gives a few samples in milliseconds."""
Clock = Callable[[], float]
Stop = Literal["precise", "slower", "time cap", "count"]

SETTLED_WITHIN, SETTLED_WINDOW_S = 0.005, 0.001
FULL_CLOCK = 0.8


@dataclass(frozen=True)
class StoppingRule:
    """When a candidate has been timed for long enough."""

    precision: float
    """The half-width of the median's confidence interval to aim for, as a share of the median."""
    cap_s: float
    """The time that one candidate may take, once it has `fewest` samples."""
    fewest: int = 6
    behind: float = 1.05
    """With `fewest` samples, a candidate this far above the best is dropped."""
    outclassed: float = 1.5
    """The same, with as few as three."""
    counted: bool = False
    """Whether `fewest` is also the most."""

    @classmethod
    def exactly(cls, count: int) -> "StoppingRule":
        return cls(precision=0, cap_s=0, fewest=count, behind=inf, outclassed=inf, counted=True)

    def satisfied(self, summary: Summary) -> bool:
        return summary.half_width_ms <= self.precision * summary.median_ms


@dataclass
class SampleSeries:
    """One candidate's samples so far, and why it stopped if it has."""

    draw: Draw
    samples: list[float] = field(default_factory=list)
    spent_s: float = 0
    stop: Stop | None = None


def warm_up(
    draw: Draw,
    clock_share: Callable[[], float | None],
    cap_s: float,
    now: Clock = time.perf_counter,
) -> None:
    """Run until the clock is up and two windows in a row agree, or for `cap_s`."""
    start, previous, window_s = now(), None, SETTLED_WINDOW_S
    while now() - start < cap_s:
        samples, opened = list(draw()), now()
        while now() - opened < window_s - SETTLED_WINDOW_S:
            samples += draw()
        current = median(samples)
        if previous is not None:
            share = clock_share()
            if abs(current - previous) <= SETTLED_WITHIN * current and (
                share is None or share >= FULL_CLOCK
            ):
                return
            window_s *= 2  # A slow ramp shows only over longer windows, and noise averages out.
        previous = current


def race(
    draws: Sequence[Draw], rule: StoppingRule, now: Clock = time.perf_counter
) -> list[SampleSeries]:
    """Sample the candidates in turns, so that drift hits all alike, and drop clear losers early."""
    everyone = [SampleSeries(draw) for draw in draws]
    running = list(everyone)
    while running:
        for series in running:
            start = now()
            series.samples += series.draw()
            series.spent_s += now() - start
        running = _review(running[::-1], rule)
    if rule.counted:
        return [
            SampleSeries(each.draw, each.samples[: rule.fewest], each.spent_s, "count")
            for each in everyone
        ]
    return everyone


def _review(running: list[SampleSeries], rule: StoppingRule) -> list[SampleSeries]:
    """Those that go on. The finalists stop together, so that their samples span the same time."""
    summaries = [Summary.of(series.samples) for series in running]
    best = min(summary.ci_high_ms for summary in summaries)
    finalists = []
    for series, summary in zip(running, summaries, strict=True):
        lead = rule.behind if len(series.samples) >= rule.fewest else rule.outclassed
        if len(series.samples) >= 3 and summary.ci_low_ms > lead * best > 0:
            series.stop = "slower"
        else:
            finalists.append((series, summary))
    if all(
        len(series.samples) >= rule.fewest
        and (rule.satisfied(summary) or series.spent_s >= rule.cap_s)
        for series, summary in finalists
    ):
        for series, summary in finalists:
            series.stop = "precise" if rule.satisfied(summary) else "time cap"
    return [series for series in running if series.stop is None]
