"""Settles close calls inside the whole model. It only chooses plans; the caller times them.

A kernel of a few microseconds overlaps with its neighbours, so two that tie alone can differ by a
tenth of the model's time once they run in place, and some pay only together.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Protocol

from tunebench.files import digest
from tunebench.plan.file import Step
from tunebench.tuning.selection import Interval

NEIGHBOUR_EFFECT_MS, NEIGHBOUR_REACH = 0.003, 2
"""The most that its neighbours change a kernel's cost, and how many steps away they can be."""
WORTH_A_TRIAL, WORTH_PAIRS, WORTH_A_RESTART = 0.005, 0.02, 0.1
"""The share of the model's time that this effect must be, over all the places where it acts."""
MARGIN_IN_PLACE = 0.003
WORTH_A_HUNT = 0.03
"""The share of the model's time by which some changes must fall short, to look for the cause."""
RESTARTS, MOST_VISITS, FOLLOWED_PAIRS, LOOKED_AT_CAREFULLY = 3, 3, 2, 2
MOST_TRIED_STEPS = 50_000
"""Over all the plans that were timed, after which pairs are left out. That is a few seconds."""

Picks = dict[str, Step]
"""By the first boundary of each group of equal work."""
Options = Mapping[str, Sequence[Step]]
Spot = tuple[str, ...]
"""Groups that are changed together."""


class PlanTimer(Protocol):
    def __call__(self, plans: Sequence[Picks], careful: bool) -> Sequence[Interval | None]:
        """Times whole models side by side. None stands for one that is wrong."""


@dataclass(frozen=True)
class _Trial:
    move: Picks
    timing: Interval
    before: Interval


@dataclass
class InPlaceSearch:
    order: Sequence[str]
    """The group of each boundary, as the model runs them."""
    time_plans: PlanTimer
    out_of_time: Callable[[], bool] = lambda: False
    _tried_steps: int = 0

    def total_ms(self, picks: Picks) -> float:
        return sum(picks[first].median_ms or 0 for first in self.order)

    def gain(self, challenger: Picks, incumbent: Picks, margin: float) -> str | None:
        """What `challenger` saves, if that is more than the noise and the margin."""
        if all(step.name == incumbent[first].name for first, step in challenger.items()):
            return None
        new, old = self.time_plans([challenger, incumbent], careful=True)
        if new and old:
            return new.gain_over(old) if new.beats(old, margin) else None
        return "100%" if new else None

    def holding_together(self, picks: Picks, default: Picks) -> Picks:
        """Without the changes from the default that win alone and lose in the whole model.

        They are tried all at once, and in halves wherever they save much less than they promised.
        """
        changed = [first for first, step in picks.items() if step.name != default[first].name]
        held, pending = picks | {first: default[first] for first in changed}, [changed]
        while pending:
            firsts = pending.pop()
            trial = held | {first: picks[first] for first in firsts}
            if not firsts or self.out_of_time():
                held = trial
                continue
            new, old = self.time_plans([trial, held], careful=True)
            promised = self.total_ms(held) - self.total_ms(trial)
            if not old or (new and _holds(new, old, promised)):
                held = trial
            elif half := len(firsts) // 2:
                pending += [firsts[half:], firsts[:half]]
            elif new and new.median_ms < old.median_ms:
                held = trial
            else:
                (first,) = firsts
                why = f"the default; {picks[first].candidate} is faster alone, but not in the model"
                held[first] = replace(default[first], why=why)
        return held

    def settle(self, picks: Picks, options: Options, thorough: bool = True) -> Picks:
        """A step that is not replaced stays the same object."""
        close = {
            first: [s for s in options[first] if _ms(s) <= _ms(held) + NEIGHBOUR_EFFECT_MS]
            for first, held in picks.items()
        }

        singles = Counter[Spot]((first,) for first in self.order)
        pairs = Counter[Spot](pair for pair in pairwise(self.order) if pair[0] != pair[1])

        def worth(share: float, spots: Counter[Spot]) -> list[Spot]:
            fewest = share * self.total_ms(picks) / NEIGHBOUR_EFFECT_MS
            return [
                s for s, uses in spots.items() if uses >= fewest and all(close[f][1:] for f in s)
            ]

        spots, heavy = worth(WORTH_A_TRIAL, singles), worth(WORTH_A_RESTART, singles)
        if thorough:
            spots += worth(WORTH_PAIRS, pairs)
        if thorough and len(heavy) > 1:
            picks = self._descend(picks, heavy, close)
            for seed in range(RESTARTS):
                start = picks | {first: _drawn(close[first], seed, first) for (first,) in heavy}
                picks = self._better(picks, self._descend(start, heavy, close))
        return self._descend(picks, spots, close)

    def _better(self, held: Picks, other: Picks) -> Picks:
        gain = None if self.out_of_time() else self.gain(other, held, MARGIN_IN_PLACE)
        if gain is None:
            return held
        changes = {f: step for f, step in other.items() if step.name != held[f].name}
        return held | _explained(changes, held, gain)

    def _descend(self, picks: Picks, spots: Sequence[Spot], options: Options) -> Picks:
        """Improve one spot at a time. A change calls for another look at its neighbours."""
        pending = set(spots)
        for _ in range(MOST_VISITS * len(spots)):
            if not pending or self.out_of_time():
                break
            spot = min(pending, key=spots.index)
            is_affordable = len(spot) == 1 or self._tried_steps < MOST_TRIED_STEPS
            if is_affordable and (changes := self._improve(picks, spot, options)):
                picks, near = picks | changes, self._near(changes, NEIGHBOUR_REACH)
                pending |= {each for each in spots if near.intersection(each)}
            pending.remove(spot)
        return picks

    def _near(self, spot: Collection[str], reach: int) -> set[str]:
        places = [place for place, each in enumerate(self.order) if each in spot]
        spans = (self.order[max(0, p - reach) : p + reach + 1] for p in places)
        return {each for span in spans for each in span}

    def _improve(self, picks: Picks, spot: Spot, options: Options) -> Picks | None:
        """Times every way to change all of `spot` quickly, and then the best ones carefully."""
        rough = self._rank(picks, _moves(picks, spot, options), careful=False)
        if len(spot) > 1:  # The best pairs may lose alone, and gain once a neighbour follows.
            followers = [(first,) for first in picks if first in self._near(spot, 1) - set(spot)]
            longer = [
                trial.move | step
                for trial in rough[:FOLLOWED_PAIRS]
                for follower in followers
                for step in _moves(picks, follower, options)
            ]
            rough = sorted(rough + self._rank(picks, longer, careful=False), key=_share)
        promising = [
            t.move for t in rough[:LOOKED_AT_CAREFULLY] if _share(t) < 1 - MARGIN_IN_PLACE / 2
        ]
        for best in self._rank(picks, promising, careful=True)[:1]:
            if best.timing.beats(best.before, MARGIN_IN_PLACE):
                return _explained(best.move, picks, best.timing.gain_over(best.before))
        return None

    def _rank(self, picks: Picks, moves: Sequence[Picks], careful: bool) -> list[_Trial]:
        if not moves:
            return []
        self._tried_steps += (1 + len(moves)) * len(self.order)
        before, *times = self.time_plans([picks, *(picks | move for move in moves)], careful)
        pairs = zip(moves, times, strict=True)
        return sorted((_Trial(move, t, before) for move, t in pairs if t and before), key=_share)


def _holds(new: Interval, old: Interval, promised_ms: float) -> bool:
    """Whether changes save about what they promised, and no promised gain is a loss."""
    if promised_ms > 0 and old.beats(new, MARGIN_IN_PLACE):
        return False
    return new.median_ms < (1 + WORTH_A_HUNT) * old.median_ms - promised_ms


def _moves(picks: Picks, spot: Spot, options: Options) -> list[Picks]:
    rivals = ([s for s in options[f] if s.name != picks[f].name] for f in spot)
    return [dict(zip(spot, steps, strict=True)) for steps in product(*rivals)]


def _share(trial: _Trial) -> float:
    return trial.timing.median_ms / trial.before.median_ms


def _explained(changes: Picks, before: Picks, gain: str) -> Picks:
    others = len(changes) - 1
    company = f" and {others} other change{'s' * (others > 1)}" * bool(others)
    why = f"with it{company} the whole model takes {gain} less time than with"
    return {f: replace(step, why=f"{why} {before[f].candidate}") for f, step in changes.items()}


def _ms(step: Step) -> float:
    return step.median_ms or 0


def _drawn(options: Sequence[Step], seed: int, first: str) -> Step:
    """At random, but by name, so that every tune starts from the same places."""
    return min(options, key=lambda step: digest([f"{seed} {first} {step.candidate}".encode()]))
