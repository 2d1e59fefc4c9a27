"""Whether two timings from different processes differ. docs/compare.md gives the evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Literal

Judgement = Literal["slower", "faster", "same", "cannot tell"]

FALSE_ALARMS = 0.01
"""The chance, for each kind of row, that drift alone moves any of them past its margin."""
NEGLIGIBLE = 1.03
RULED_OUT_BY_SAME = 1.10
FEWEST_ROWS = 8
"""For their median or their scatter to mean something."""

REPLAY_MS = 0.004
"""What a graph's replay costs by itself. The launches of a sample share it."""
JITTER_MS = 0.0004
"""How far a kernel of a few microseconds moves between processes, whatever its length."""


@dataclass(frozen=True)
class Timing:
    median_ms: float
    low_ms: float
    high_ms: float
    launches: int | None = None
    """In each replay, where a CUDA graph was timed."""


@dataclass(frozen=True)
class Drift:
    """The mean size of the log ratio between two processes' timings of the same thing."""

    least: float
    per_scatter: float
    most: float
    """A real change that hits rows unevenly scatters them too, and must not pass for drift."""

    def given(self, scatter: float | None) -> float:
        if scatter is None:
            return self.most
        return min(max(self.least, self.per_scatter * scatter), self.most)


GPU_KERNEL = Drift(least=0.01, per_scatter=1, most=0.02)
GPU_MODEL = Drift(least=0.006, per_scatter=0.4, most=0.01)
GPU_GROUP = Drift(least=0.004, per_scatter=0.3, most=0.008)
# Other load comes in spells that can cover a whole run, so many rows are no surer than one.
WALL_CLOCK = Drift(least=0.008, per_scatter=3, most=0.18)


def scatter(groups: Iterable[Sequence[float]]) -> float | None:
    """The upper quartile of how far log ratios lie from the median of their own group.

    What a group has in common is left out, so that a general slowdown is not taken for noise.
    """
    distances: list[float] = []
    for group in groups:
        if len(group) >= FEWEST_ROWS:
            middle = median(group)
            distances += (abs(each - middle) for each in group)
    return quantiles(distances)[2] if distances else None


def margin(drift: float, rows: int, chance: float = FALSE_ALARMS) -> float:
    """The ratio that drift exceeds in any of `rows` with at most this chance.

    Drift has long tails, so they are taken to be exponential. The rows need not be independent.
    """
    return max(NEGLIGIBLE, (rows / chance) ** drift)


def _clearly_longer(long: Timing, short: Timing, ratio: float) -> bool:
    allowance_ms = 0.0
    if long.launches and short.launches:
        allowance_ms = JITTER_MS + REPLAY_MS * max(0, 1 / long.launches - 1 / short.launches)
    return long.low_ms - allowance_ms > short.high_ms * ratio


def worst(before: Timing, after: Timing, drift: float) -> float | None:
    """The largest ratio that cannot be ruled out, with 95% confidence."""
    if before.low_ms <= 0:
        return None
    return after.high_ms / before.low_ms * margin(drift, rows=1, chance=0.05)


def judge(before: Timing, after: Timing, drift: float, rows: int) -> Judgement:
    """For one of `rows` that are compared together."""
    if min(before.median_ms, after.median_ms) <= 0:
        return "cannot tell"
    needed = margin(drift, rows)
    if _clearly_longer(after, before, needed):
        return "slower"
    if _clearly_longer(before, after, needed):
        return "faster"
    bound = RULED_OUT_BY_SAME / margin(drift, rows=1, chance=0.05)
    same = all(
        one.median_ms <= other.median_ms * NEGLIGIBLE and one.high_ms <= other.low_ms * bound
        for one, other in ((before, after), (after, before))
    )
    return "same" if same else "cannot tell"


def judge_ratio(ratio: float, drift: float, rows: int) -> Judgement:
    """For a ratio that has no interval of its own, such as the median of many."""
    return judge(Timing(1, 1, 1), Timing(ratio, ratio, ratio), drift, rows)
