"""Settles close calls inside the whole model. It only chooses plans; a contest times them.

A kernel of a few microseconds overlaps with its neighbours, so two that tie alone can differ by a
tenth of the model's time once they run in place, and some pay only together.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tunebench.files import digest
from tunebench.tuning.plan import Step
from tunebench.tuning.selection import Interval, Name

NEIGHBOUR_EFFECT_MS, NEIGHBOUR_REACH = 0.003, 2
"""The most that its neighbours change a kernel's cost, and how many steps away they can be."""
WORTH_A_TRIAL, WORTH_A_RESTART = 0.005, 0.05
"""The share of the model's time that this effect must be, over all of a group's uses."""
MARGIN_IN_PLACE = 0.003
RESTARTS, MOST_VISITS, DUELLISTS = 3, 3, 2

Picks = dict[str, Step]
"""By the first boundary of each group of equal work."""
Options = Mapping[str, Sequence[Step]]


class Contest(Protocol):
    def __call__(self, plans: Sequence[Picks], careful: bool) -> Sequence[Interval | None]:
        """Times whole models side by side. None stands for one that is wrong."""


def name_of(step: Step) -> Name:
    return step.backend, step.candidate


def names_of(picks: Picks) -> dict[str, Name]:
    return {first: name_of(step) for first, step in picks.items()}


@dataclass(frozen=True)
class Descent:
    order: Sequence[str]
    """The group of each boundary, as the model runs them."""
    contest: Contest
    out_of_time: Callable[[], bool] = lambda: False

    def total_ms(self, picks: Picks) -> float:
        return sum(picks[first].median_ms or 0 for first in self.order)

    def gain(self, challenger: Picks, incumbent: Picks, margin: float) -> str | None:
        """What `challenger` saves, if that is more than the noise and the margin."""
        if names_of(challenger) == names_of(incumbent):
            return None
        new, old = self.contest([challenger, incumbent], careful=True)
        if new and old:
            return new.gain_over(old) if new.beats(old, margin) else None
        return "100%" if new else None

    def settle(self, picks: Picks, options: Options, restarts: int = RESTARTS) -> Picks:
        """A step that is not replaced stays the same object."""
        close = {
            first: [s for s in options[first] if _ms(s) <= _ms(held) + NEIGHBOUR_EFFECT_MS]
            for first, held in picks.items()
        }

        def worth(share: float) -> list[str]:
            least_uses = share * self.total_ms(picks) / NEIGHBOUR_EFFECT_MS
            return [f for f in picks if self.order.count(f) >= least_uses and close[f][1:]]

        heavy, tried = worth(WORTH_A_RESTART), worth(WORTH_A_TRIAL)
        if restarts and len(heavy) > 1:
            picks = self._descend(picks, heavy, close)
            for seed in range(restarts):
                start = picks | {first: _drawn(close[first], seed, first) for first in heavy}
                picks = self._better(picks, self._descend(start, heavy, close))
        return self._descend(picks, tried, close)

    def _better(self, held: Picks, other: Picks) -> Picks:
        gain = None if self.out_of_time() else self.gain(other, held, MARGIN_IN_PLACE)
        if gain is None:
            return held
        changed = [first for first in held if name_of(held[first]) != name_of(other[first])]
        why = f"one of {len(changed)} changes with which the whole model takes {gain} less time"
        return held | {first: replace(other[first], why=why) for first in changed}

    def _descend(self, picks: Picks, groups: Sequence[str], options: Options) -> Picks:
        """Improve one group at a time. A change calls for another look at its neighbours."""
        pending = deque(groups)
        for _ in range(MOST_VISITS * len(groups)):
            if not pending or self.out_of_time():
                break
            first = pending.popleft()
            if step := self._improve(picks, first, options[first]):
                picks, near = picks | {first: step}, self._near(first)
                pending += [each for each in groups if each in near and each not in pending]
        return picks

    def _near(self, first: str) -> set[str]:
        places = [place for place, each in enumerate(self.order) if each == first]
        spans = (self.order[max(0, p - NEIGHBOUR_REACH) : p + NEIGHBOUR_REACH + 1] for p in places)
        return {each for span in spans for each in span} - {first}

    def _improve(self, picks: Picks, first: str, options: Sequence[Step]) -> Step | None:
        """A glance at every rival, and then a careful look at the most promising."""
        held = picks[first]
        rivals = [step for step in options if name_of(step) != name_of(held)]
        for careful in (False, True):
            plans = [picks, *(picks | {first: step} for step in rivals)]
            current, *times = self.contest(plans, careful)
            if current is None:
                return None
            ahead = sorted(
                ((t, step) for t, step in zip(times, rivals, strict=True) if t),
                key=lambda pair: pair[0].median_ms,
            )
            bar = (1 - MARGIN_IN_PLACE / 2) * current.median_ms
            rivals = [step for timing, step in ahead[:DUELLISTS] if timing.median_ms < bar]
            if not rivals:
                return None
            if careful and (best := ahead[0][0]).beats(current, MARGIN_IN_PLACE):
                why = f"with it the whole model takes {best.gain_over(current)} less time than with"
                return replace(rivals[0], why=f"{why} {held.candidate}")
        return None


def _ms(step: Step) -> float:
    return step.median_ms or 0


def _drawn(options: Sequence[Step], seed: int, first: str) -> Step:
    """At random, but by name, so that every tune starts from the same places."""
    return min(options, key=lambda step: digest([f"{seed} {first} {step.candidate}".encode()]))
