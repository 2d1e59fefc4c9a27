"""The search for each boundary's precision, on made-up times and errors."""

from itertools import pairwise
from math import hypot

import pytest

from tunebench.config.settings import Budget
from tunebench.measure.calibration import split_samples
from tunebench.measure.quality import Quality
from tunebench.plan.file import Step
from tunebench.tuning.mixing import MixedSearch, meets

TIMES = {"fp32": 4, "tf32": 2, "fp16": 1}


def searched(errors, budget, conversion_ms=0, slow=""):
    """`errors` are each boundary's in tf32 and in fp16. The `slow` ones gain from neither."""

    def quality_of(steps):
        error = hypot(*((0, *errors[x])[[*TIMES].index(step.math)] for x, step in steps.items()))
        return Quality(8, error, agreement=float(error < 1), cosine=1 - error**2 / 100)

    pure = {
        math: {x: Step((), "cuda", "a", math, 4 if x in slow else ms) for x in errors}
        for math, ms in TIMES.items()
    }
    edges = [(*pair, conversion_ms) for pair in pairwise(errors)]
    found = MixedSearch(pure, budget, quality_of, edges).best()
    return found and [step.math for step in found.values()]


@pytest.mark.parametrize(
    "budget", [Budget(max_error=1), Budget(min_agreement=1), Budget(min_cosine=0.99)]
)
def test_each_boundary_takes_the_fastest_math_that_it_can(budget):
    errors = {"a": (0.1, 0.1), "b": (0.1, float("nan")), "c": (2, 2)}
    assert searched(errors, budget) == ["fp16", "tf32", "fp32"]
    assert searched({"a": (2, 2)}, budget) is None


def test_a_floor_leaves_half_of_its_loss_for_the_samples_that_were_not_seen():
    errors = {"a": (0.6, 0.6), "b": (0.7, 0.7)}
    assert searched(errors, Budget(min_cosine=0.99)) == ["fp16", "fp32"]


def test_the_search_does_not_trust_an_agreement_that_was_luck():
    lucky, budget = Quality(128, 0.1, 1, None, 0.97), Budget(min_agreement=0.98)
    assert meets(lucky, budget)
    assert not meets(lucky, budget, with_headroom=True)


def test_conversions_count_against_a_short_run_and_for_a_boundary_within_one():
    errors = dict.fromkeys("abcdefg", (0, 0)) | dict.fromkeys("ac", (0, 2))
    found = searched(errors, Budget(max_error=1), conversion_ms=0.6, slow="e")
    assert found == ["tf32"] * 3 + ["fp16"] * 4


def test_the_samples_are_split_in_halves_that_share_none():
    seen, unseen = split_samples(9)
    assert (len(seen), sorted(seen + unseen)) == (4, list(range(9)))
    assert sorted(seen) != [0, 1, 2, 3]
