"""Which boundaries can take a faster precision, within a budget's limits on accuracy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf

from tunebench.config.settings import Budget
from tunebench.ir.graph import Graph
from tunebench.ir.precision import PRECISIONS, Math
from tunebench.measure.quality import Quality
from tunebench.plan.file import Step
from tunebench.tuning.selection import MARGIN_OVER_DEFAULT

HEADROOM = 0.95
"""The share of `max_error` to use up, since other inputs give a slightly different error."""
FLOOR_HEADROOM = 0.5
"""The same of the loss that a floor allows. A few items decide it, so it varies far more."""

Steps = Mapping[str, Step]
"""By boundary, in the model's order."""
Edges = Sequence[tuple[str, str, float]]
"""Each tensor's writer and reader, and the time in ms to convert it between them."""


def meets(quality: Quality, budget: Budget, with_headroom: bool = False) -> bool:
    of_error, of_loss = (HEADROOM, FLOOR_HEADROOM) if with_headroom else (1, 1)
    floors = [(budget.min_agreement, quality.agreement), (budget.min_cosine, quality.cosine)]
    if with_headroom and quality.expected_agreement is not None:
        floors.append((budget.min_agreement, quality.expected_agreement))
    return (not budget.max_error or quality.error <= of_error * budget.max_error) and all(
        found is not None and 1 - found <= of_loss * (1 - least) for least, found in floors if least
    )


def conversion_times(graph: Graph, batch: int, plans: Collection[Steps]) -> Edges:
    """A guess: at the best rate of any step, and never quicker than the quickest step."""
    timed = [(each, steps[each.name]) for steps in plans for each in graph.boundaries]
    times = [(x.traffic(batch, s.math), s.median_ms) for x, s in timed if s.median_ms]
    rate, least_ms = max(nbytes / ms for nbytes, ms in times), min(ms for _, ms in times)
    written = {each.name for each in graph.boundaries if each.output.element is None}
    return [
        (x.name, each.name, max(least_ms, 1.5 * x.layout(batch, "fp32").nbytes / rate))
        for each in graph.boundaries
        for x in each.inputs
        if x.name in written
    ]


def lowerable(
    gains_ms: Mapping[str, float],
    error_of: Callable[[Collection[str]], float],
    fits: Callable[[Collection[str]], bool],
) -> list[str]:
    """Both functions run the model with the named boundaries in the faster precision.

    Independent errors add as squares, which orders the boundaries by the time that they save for
    the error that they add. That is only a guess, so each one is admitted by a real run.
    """
    base = error_of(())
    squares = {name: error_of([name]) ** 2 - base**2 for name in gains_ms if fits([name])}
    chosen: list[str] = []
    for name in sorted(squares, key=lambda name: max(squares[name], 0) / gains_ms[name]):
        if fits([*chosen, name]):
            chosen.append(name)
    return chosen


@dataclass(frozen=True)
class MixedSearch:
    pure: Mapping[Math, Steps]
    """The plans of one precision, from the most precise to the least."""
    budget: Budget
    quality_of: Callable[[Steps], Quality]
    """On the items that the search may see."""
    edges: Edges = ()

    def estimate_ms(self, steps: Steps) -> float:
        stored = {name: PRECISIONS[step.math].activations for name, step in steps.items()}
        converting = (ms for writer, reader, ms in self.edges if stored[writer] != stored[reader])
        return sum(step.median_ms or 0 for step in steps.values()) + sum(converting)

    def best(self) -> Steps | None:
        """From the fastest plan that fits, it tries each less precise math in turn."""
        plans = list(self.pure.values())
        if not (steps := min(filter(self._fits, plans), key=self.estimate_ms, default=None)):
            return None
        for quick in plans[plans.index(steps) + 1 :]:
            steps = self._lowered(steps, quick)
        return None if steps in plans else steps

    def _fits(self, steps: Steps) -> bool:
        return meets(self.quality_of(steps), self.budget, with_headroom=True)

    def _lowered(self, steps: Steps, quick: Steps) -> Steps:
        def at(names: Collection[str]) -> Steps:
            return {**steps, **{name: quick[name] for name in names}}

        # What each costs if it alone stays. One that is no faster may still save conversions.
        quick_ms = self.estimate_ms(quick)
        gains = {x: self.estimate_ms({**quick, x: step}) - quick_ms for x, step in steps.items()}
        margins = {x: MARGIN_OVER_DEFAULT * (step.median_ms or inf) for x, step in steps.items()}
        gains = {x: ms for x, ms in gains.items() if ms > margins[x]}
        chosen = set(
            lowerable(gains, lambda x: self.quality_of(at(x)).error, lambda x: self._fits(at(x)))
        )
        # A short run of boundaries may not repay the conversions at its ends.
        for run in [set(run) for is_in, run in groupby(steps, chosen.__contains__) if is_in]:
            without = at(chosen - run)
            if self.estimate_ms(without) <= self.estimate_ms(at(chosen)) and self._fits(without):
                chosen -= run
        return at(chosen)
