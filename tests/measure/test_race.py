"""The stopping rule and the warm-up, on a pretend card whose clock and noise we choose."""

from dataclasses import dataclass, field
from math import isfinite

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunebench.measure.race import StoppingRule, race, warm_up
from tunebench.measure.statistics import Summary

RULE = StoppingRule(precision=0.005, cap_s=0.05)


@dataclass
class Card:
    speed: object = lambda seconds: 1.0
    noise: float = 0.002
    seconds: float = 0
    rng: object = field(default_factory=lambda: np.random.default_rng(0))

    def kernel(self, ms):
        def draw():
            samples = ms / self.speed(self.seconds) * self.rng.lognormal(0, self.noise, 3)
            self.seconds += samples.sum() / 1e3
            return samples.tolist()

        return draw

    def race(self, *durations, sensor=False):
        draws = [self.kernel(ms) for ms in durations]
        warm_up(
            draws[0],
            lambda: self.speed(self.seconds) if sensor else None,
            0.5,
            lambda: self.seconds,
        )
        return race(draws, RULE, lambda: self.seconds)


def medians(lanes):
    return [Summary.of(lane.samples).median_ms for lane in lanes]


def test_losers_are_dropped_early_and_the_time_goes_to_the_finalists():
    best, close, behind, hopeless = Card(noise=0.02).race(0.25, 0.252, 0.3, 2.5)
    assert (best.stop, close.stop, behind.stop, hopeless.stop) == (
        "precise",
        "precise",
        "slower",
        "slower",
    )
    assert (
        len(hopeless.samples) == 3 < len(behind.samples) < len(close.samples) == len(best.samples)
    )
    assert RULE.satisfied(Summary.of(best.samples))


@pytest.mark.parametrize("sensor", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_the_first_kernel_after_an_idle_spell_is_not_charged_for_the_ramp(order, sensor):
    card = Card(speed=lambda seconds: min(1, 0.2 + 8 * seconds))
    assert medians(card.race(*[0.25, 0.26][::order], sensor=sensor))[::order] == pytest.approx(
        [0.25, 0.26], rel=0.01
    )


@pytest.mark.parametrize("order", [1, -1])
def test_drift_during_a_race_does_not_decide_it(order):
    card = Card(speed=lambda seconds: 1 / (1 + 5 * seconds), noise=0.01)
    fast, slow = medians(
        race([card.kernel(ms) for ms in [0.25, 0.255][::order]], RULE, lambda: card.seconds)
    )[::order]
    assert slow / fast == pytest.approx(1.02, abs=0.015)


def test_a_card_stuck_at_a_low_clock_still_ends_on_time():
    card = Card(speed=lambda seconds: 0.57)
    assert medians(card.race(0.25, sensor=True)) == pytest.approx([0.25 / 0.57], rel=0.01)
    assert card.seconds < 0.5 + RULE.cap_s


@given(st.lists(st.floats(0.05, 5), min_size=1, max_size=8), st.floats(0, 0.5), st.integers(0, 99))
def test_any_race_ends_within_its_cap_with_finite_figures(durations, noise, seed):
    card = Card(noise=noise, rng=np.random.default_rng(seed))
    lanes = race([card.kernel(ms) for ms in durations], RULE, lambda: card.seconds)
    assert all(
        lane.stop and isfinite(median) for lane, median in zip(lanes, medians(lanes), strict=True)
    )
    assert any(lane.stop != "slower" and len(lane.samples) >= RULE.fewest for lane in lanes)
    assert card.seconds < 4 * len(lanes) * (RULE.cap_s + 0.1)
