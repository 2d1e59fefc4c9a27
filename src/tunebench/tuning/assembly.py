"""From the finalists' times to whole plans, with close calls settled inside the whole model.

A kernel of a few microseconds overlaps with its neighbours, so two that tie alone can differ by a
tenth of the model's time once they run in place.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tunebench.graph.precision import Math
from tunebench.tuning.confirmation import DEFAULT, DRIVER_ONLY, TUNED, Shortlist
from tunebench.tuning.plan import Step
from tunebench.tuning.selection import MARGIN_OVER_DEFAULT, Interval, Name, Result, default_of, pick

NEIGHBOUR_EFFECT_MS = 0.003
"""The most that its neighbours change a kernel's cost."""
WORTH_A_TRIAL = 0.005
MARGIN_IN_PLACE = 0.003
PASSES = 2

Picks = dict[str, Step]
"""By the first boundary of each group of equal work."""
Contest = Callable[[Sequence[Picks]], Sequence[Interval | None]]
"""Times whole models side by side. None stands for one that is wrong."""


def names_of(picks: Picks) -> dict[str, Name]:
    return {first: (step.backend, step.candidate) for first, step in picks.items()}


@dataclass(frozen=True)
class Assembly:
    results: Mapping[str, Sequence[Result]]
    uses: Mapping[str, int]
    """How many boundaries each group has."""
    math: Math
    contest: Contest

    def plans(self, shortlist: Shortlist) -> dict[str, Picks]:
        """There is a driver-only plan only where our own kernels were measured throughout."""
        plans = {
            DEFAULT: {
                first: self._step(default_of(each), "the default")
                for first, each in self.results.items()
            }
        }
        own = {
            first: [r for r in each if r.backend == "cuda"] for first, each in self.results.items()
        }
        tuned = self._pick_each(self.results, shortlist.last_picks)
        if not all(own.values()):
            return plans | {
                TUNED: self._hold_on(shortlist.last_picks, self._settle(tuned, self.results))
            }

        alone = self._pick_each(own, shortlist.last_driver_only_picks)
        driver_only = self._settle(alone, own)
        # Our kernels are settled among themselves, which leaves their best against the library's.
        tuned |= {
            first: driver_only[first]
            for first, step in tuned.items()
            if step.backend == "cuda" and driver_only[first] is not alone[first]
        }
        rivals = {
            first: [
                *(r for r in own[first] if r.candidate == driver_only[first].candidate),
                *sorted((r for r in each if r.backend != "cuda"), key=lambda r: r.median_ms)[:1],
            ]
            for first, each in self.results.items()
        }
        tuned = self._settle(tuned, rivals)
        if self._beats(driver_only, tuned, MARGIN_IN_PLACE):
            tuned = driver_only
        return plans | {
            TUNED: self._hold_on(shortlist.last_picks, tuned),
            DRIVER_ONLY: self._hold_on(shortlist.last_driver_only_picks, driver_only),
        }

    def _step(self, result: Result, why: str, tie: bool = False) -> Step:
        return Step((), result.backend, result.candidate, self.math, result.median_ms, tie, why)

    def _pick_each(
        self, results: Mapping[str, Sequence[Result]], last: Mapping[str, Name]
    ) -> Picks:
        picks = {first: pick(each, last.get(first)) for first, each in results.items()}
        return {first: self._step(each.result, each.why, each.tie) for first, each in picks.items()}

    def _settle(self, picks: Picks, rivals: Mapping[str, Sequence[Result]]) -> Picks:
        total = sum((step.median_ms or 0) * self.uses[first] for first, step in picks.items())
        close = [
            first
            for first in picks
            if NEIGHBOUR_EFFECT_MS * self.uses[first] >= WORTH_A_TRIAL * total
        ]
        for _ in range(PASSES):
            before = picks
            for first in close:
                picks = self._try_in_place(picks, first, rivals[first])
            if picks is before:
                break
        return picks

    def _try_in_place(self, picks: Picks, first: str, rivals: Sequence[Result]) -> Picks:
        held = picks[first]
        reach = (held.median_ms or 0) + NEIGHBOUR_EFFECT_MS
        rivals = [
            r for r in rivals if r.median_ms <= reach and r.name != (held.backend, held.candidate)
        ]
        if not rivals:
            return picks
        current, *trials = self.contest(
            [picks, *(picks | {first: self._step(r, "")} for r in rivals)]
        )
        better = [
            (t, r)
            for t, r in zip(trials, rivals, strict=True)
            if t and current and t.beats(current, MARGIN_IN_PLACE)
        ]
        if not better or not current:
            return picks
        timing, winner = min(better, key=lambda pair: pair[0].median_ms)
        why = (
            f"with it the whole model takes {timing.gain_over(current)} less time than with "
            f"{held.candidate}"
        )
        return picks | {first: self._step(winner, why)}

    def _beats(self, challenger: Picks, incumbent: Picks, margin: float) -> bool:
        if names_of(challenger) == names_of(incumbent):
            return False
        new, old = self.contest([challenger, incumbent])
        return new is not None and (old is None or new.beats(old, margin))

    def _hold_on(self, last: Mapping[str, Name], picks: Picks) -> Picks:
        """The last plan stays as a whole, unless the new picks together clearly beat it."""
        why = (
            "the last plan's pick; as a whole, no new plan beats that one by more than the "
            f"noise and {MARGIN_OVER_DEFAULT:.0%}"
        )
        held = {
            first: self._step(r, why)
            for first, each in self.results.items()
            for r in each
            if r.name == last.get(first)
        }
        if len(held) < len(picks) or self._beats(picks, held, MARGIN_OVER_DEFAULT):
            return picks
        same = {first for first, name in names_of(picks).items() if name == last[first]}
        return {first: picks[first] if first in same else held[first] for first in picks}


def steps_of(picks: Picks, first_of: Mapping[str, str]) -> list[Step]:
    """A step for each boundary. `first_of` gives its group, in the model's order."""
    return [replace(picks[first], boundaries=(name,)) for name, first in first_of.items()]
