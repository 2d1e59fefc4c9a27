"""Decides how long to time each of several contenders. It sees only numbers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from statistics import median
from typing import Literal

from tunebench.measure.statistics import Summary

Draw = Callable[[], Sequence[float]]
"""Runs a contender for a moment, and gives a few samples in milliseconds."""
Clock = Callable[[], float]
Stop = Literal["precise", "slower", "time cap", "count"]

SETTLED_WITHIN, SETTLED_WINDOW_S = 0.005, 0.001
FULL_CLOCK = 0.8


@dataclass(frozen=True)
class StoppingRule:
    precision: float
    """The half-width of the median's confidence interval to aim for, as a share of the median."""
    cap_s: float
    """The time that one contender may take, once it has `fewest` samples."""
    fewest: int = 6
    behind: float = 1.05
    """With `fewest` samples, a contender this far above the best is dropped."""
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
    """Sample the contenders in turns, so that drift hits all alike, and drop clear losers early."""
    lanes = [SampleSeries(draw) for draw in draws]
    running = list(lanes)
    while running:
        for lane in running:
            start = now()
            lane.samples += lane.draw()
            lane.spent_s += now() - start
        running = _review(running[::-1], rule)
    if rule.counted:
        return [
            SampleSeries(each.draw, each.samples[: rule.fewest], each.spent_s, "count")
            for each in lanes
        ]
    return lanes


def _review(running: list[SampleSeries], rule: StoppingRule) -> list[SampleSeries]:
    """Who goes on. The finalists stop together, so that their samples span the same time."""
    summaries = [Summary.of(lane.samples) for lane in running]
    best = min(summary.ci_high_ms for summary in summaries)
    finalists = []
    for lane, summary in zip(running, summaries, strict=True):
        lead = rule.behind if len(lane.samples) >= rule.fewest else rule.outclassed
        if len(lane.samples) >= 3 and summary.ci_low_ms > lead * best > 0:
            lane.stop = "slower"
        else:
            finalists.append((lane, summary))
    if all(
        len(lane.samples) >= rule.fewest and (rule.satisfied(summary) or lane.spent_s >= rule.cap_s)
        for lane, summary in finalists
    ):
        for lane, summary in finalists:
            lane.stop = "precise" if rule.satisfied(summary) else "time cap"
    return [lane for lane in running if lane.stop is None]
