"""Picks a boundary's candidate so that noise does not change the pick."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tunebench.backends import BACKENDS, DEFAULT_ORDER
from tunebench.store.rows import Row

TIE = 0.01
MARGIN_OVER_DEFAULT = 0.02
MARGIN_OVER_LAST_PICK = 0.05
"""Wider than the others, so that a pick made at the edge of those survives the next run."""
FINALISTS, FINALIST_WITHIN = 3, 0.15
ANY_NUMBER_WITHIN_MS = 0.001
"""Our kernels this close to their leader are all finalists: in place, any of them may win."""
STEP_WITHIN_MS = 0.006
"""The same in a decoder's step, where what overlaps best with its neighbours may be slow alone."""

Name = tuple[str, str]
"""A backend and one of its candidates."""


@dataclass(frozen=True)
class Interval:
    median_ms: float
    ci_low_ms: float
    ci_high_ms: float

    def beats(self, other: "Interval", margin: float) -> bool:
        """By more than the noise, and by more than the margin."""
        return self.ci_high_ms < other.ci_low_ms and self.median_ms < (1 - margin) * other.median_ms

    def gain_over(self, other: "Interval") -> str:
        return f"{1 - self.median_ms / other.median_ms:.1%}"


@dataclass(frozen=True)
class Result(Interval):
    backend: str
    candidate: str
    rank: int
    preferred: bool = False
    """Whether an untuned model takes its backend here, out of the usual order."""

    @classmethod
    def of(cls, rows: Sequence[Row], prefers_own: bool = False) -> list["Result"]:
        """Of the rows that were timed."""
        return [
            cls(
                *(
                    r.median_ms,
                    r.ci_low_ms,
                    r.ci_high_ms,
                    r.backend,
                    r.candidate or "",
                    r.rank or 0,
                ),
                preferred=prefers_own and r.backend == "cuda",
            )
            for r in rows
            if r.median_ms is not None and r.ci_low_ms is not None and r.ci_high_ms is not None
        ]

    @property
    def name(self) -> Name:
        return self.backend, self.candidate


@dataclass(frozen=True)
class Pick:
    result: Result
    tie: bool
    why: str


def _place(result: Result, order: Sequence[str]) -> int:
    """Plugins come last: they are never the default, and win no tie."""
    return order.index(result.backend) if result.backend in order else len(order)


def default_of(results: Sequence[Result]) -> Result:
    """What runs with no measurement: the first guess of the first backend that has one."""
    return min(results, key=lambda r: (not r.preferred, _place(r, DEFAULT_ORDER), r.rank))


def _fixed_order(result: Result) -> tuple[int, int, str]:
    return _place(result, list(BACKENDS)), result.rank, result.candidate


def pick(results: Sequence[Result], last: Name | None = None) -> Pick:
    """The incumbent (the last pick, or else the default) stays unless it is clearly beaten."""
    incumbent = next((result for result in results if result.name == last), None)
    title, margin = "the last plan's pick", MARGIN_OVER_LAST_PICK
    if incumbent is None:
        incumbent, title, margin = default_of(results), "the default", MARGIN_OVER_DEFAULT

    challengers = [result for result in results if result.beats(incumbent, margin)]
    if challengers:
        fastest = min(challengers, key=lambda result: result.median_ms)
        leaders = (each for each in challengers if not fastest.beats(each, TIE))
        winner = min(leaders, key=_fixed_order)
        why = f"takes {winner.gain_over(incumbent)} less time than {title}, {incumbent.candidate}"
    else:
        winner = incumbent
        why = f"{title}; nothing beats it by more than the noise and {margin:.0%}"

    ties = (each for each in results if each is not winner and not winner.beats(each, TIE))
    if level := sorted(ties, key=_fixed_order):
        why += f"; ties with {', '.join(each.candidate for each in level)}"
    return Pick(winner, bool(level), why)


def finalists(
    results: Sequence[Result], last: Collection[Name], is_step: bool = False
) -> list[Result]:
    """Who is timed again side by side: each backend's default and leaders, and the last picks."""
    chosen = {result for result in results if result.name in last}
    for backend in {result.backend for result in results}:
        own = sorted((r for r in results if r.backend == backend), key=lambda r: r.median_ms)
        close = (1 + FINALIST_WITHIN) * own[0].median_ms
        chosen |= {default_of(own), *(r for r in own[:FINALISTS] if r.median_ms <= close)}
        if backend == "cuda":
            limit = own[0].median_ms + (STEP_WITHIN_MS if is_step else ANY_NUMBER_WITHIN_MS)
            chosen |= {r for r in own if r.median_ms <= limit}
    return sorted(chosen, key=_fixed_order)
