"""From the finalists' times to whole plans: the default, the tuned and the driver-only one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from tunebench.ir.precision import Math
from tunebench.plan.file import Step
from tunebench.tuning.confirmation import DEFAULT, DRIVER_ONLY, TUNED, Shortlist
from tunebench.tuning.in_place_search import MARGIN_IN_PLACE, InPlaceSearch, Options, Picks
from tunebench.tuning.selection import MARGIN_OVER_DEFAULT, Name, Result, default_of, pick

WORTH_A_SLOW_LOAD = 0.02
"""The share of the model's time that a candidate must save if it compiles at every load."""

Results = Mapping[str, Sequence[Result]]


@dataclass(frozen=True)
class PlanBuilder:
    results: Results
    math: Math
    search: InPlaceSearch
    slow_to_load: Collection[tuple[str, Name]] = ()
    """The candidates that compile at every load, each with its group's first boundary."""

    def plans(self, shortlist: Shortlist) -> dict[str, Picks]:
        """There is a driver-only plan only where our own kernels were measured throughout."""
        default, results = self._defaults(self.results), self._worth_loading()
        settle, together = self.search.settle, self.search.holding_together
        own = {first: [r for r in each if r.backend == "cuda"] for first, each in results.items()}
        tuned = self._pick_each(results, shortlist.last_picks)
        if not all(own.values()):
            tuned = settle(together(tuned, default), self._options(results))
            return {DEFAULT: default, TUNED: self._keep_last_plan(shortlist.last_picks, tuned)}

        alone = self._pick_each(own, shortlist.last_driver_only_picks)
        driver_only = settle(together(alone, self._defaults(own)), self._options(own))
        # Our kernels are settled among themselves, which leaves their best against the library's.
        tuned |= {
            first: driver_only[first]
            for first, step in tuned.items()
            if step.backend == "cuda"
            and (step.candidate != alone[first].candidate or driver_only[first] is not alone[first])
        }
        rivals = {
            first: [
                *(r for r in own[first] if r.candidate == driver_only[first].candidate),
                *sorted((r for r in each if r.backend != "cuda"), key=lambda r: r.median_ms)[:1],
            ]
            for first, each in results.items()
        }
        tuned = settle(together(tuned, default), self._options(rivals), thorough=False)
        # A library must earn its place: it takes time to load, and can slow a graph's launch.
        if not self.search.gain(tuned, driver_only, MARGIN_IN_PLACE):
            tuned = driver_only
        return {
            DEFAULT: default,
            TUNED: self._keep_last_plan(shortlist.last_picks, tuned),
            DRIVER_ONLY: self._keep_last_plan(shortlist.last_driver_only_picks, driver_only),
        }

    def _defaults(self, results: Results) -> Picks:
        return {f: self._step(default_of(each), "the default") for f, each in results.items()}

    def _worth_loading(self) -> Results:
        order, results = self.search.order, {}
        total_ms = sum(min(r.median_ms for r in self.results[first]) for first in order)
        for first, each in self.results.items():
            quick = [r for r in each if (first, r.name) not in self.slow_to_load]
            bar = min((r.median_ms for r in quick), default=inf)
            bar -= WORTH_A_SLOW_LOAD * total_ms / order.count(first)
            results[first] = [r for r in each if r in quick or r.median_ms < bar]
        return results

    def _options(self, results: Results) -> Options:
        return {first: [self._step(r, "") for r in each] for first, each in results.items()}

    def _step(self, result: Result, why: str, tie: bool = False) -> Step:
        return Step((), result.backend, result.candidate, self.math, result.median_ms, tie, why)

    def _pick_each(self, results: Results, last: Mapping[str, Name]) -> Picks:
        picks = {first: pick(each, last.get(first)) for first, each in results.items()}
        return {first: self._step(each.result, each.why, each.tie) for first, each in picks.items()}

    def _keep_last_plan(self, last: Mapping[str, Name], picks: Picks) -> Picks:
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
        if len(held) < len(picks) or self.search.gain(picks, held, MARGIN_OVER_DEFAULT):
            return picks
        return {first: s if s.name == last[first] else held[first] for first, s in picks.items()}
