import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.doubles.records import shard, timed, whole

from tunebench.backends import prefers_own_kernels
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.graph import Boundary, Tensor
from tunebench.measure.race import StoppingRule, race
from tunebench.measure.statistics import Summary
from tunebench.plan.file import Step
from tunebench.tuning.confirmation import Shortlist, entry_of
from tunebench.tuning.in_place_search import InPlaceSearch
from tunebench.tuning.plan_builder import PlanBuilder
from tunebench.tuning.selection import Interval, Result, default_of, finalists, pick


def result(name, ms, rank=0, backend="cuda", spread=0.001):
    return Result(ms, ms * (1 - spread), ms * (1 + spread), backend, name, rank)


@st.composite
def fields(draw):
    entries = st.tuples(st.floats(0.5, 2), st.sampled_from(["cuda", "library"]), st.floats(0, 0.03))
    drawn = draw(st.lists(entries, min_size=1, max_size=10))
    return [
        result(f"c{i}", ms, i, backend, spread) for i, (ms, backend, spread) in enumerate(drawn)
    ]


@pytest.mark.parametrize("default_ms", [None, 2.0])
def test_two_candidates_within_the_noise_always_give_the_same_pick_as_a_tie(default_ms):
    picks = set()
    for seed in range(20):
        rng, durations = np.random.default_rng(seed), [default_ms] * bool(default_ms) + [1.003, 1.0]
        draws = [lambda ms=ms, rng=rng: rng.normal(ms, 0.02 * ms, 3).tolist() for ms in durations]
        summaries = [Summary.of(lane.samples) for lane in race(draws, StoppingRule(0.003, cap_s=5))]
        results = [
            Result(s.median_ms, s.ci_low_ms, s.ci_high_ms, "cuda", str(ms), rank)
            for rank, (s, ms) in enumerate(zip(summaries, durations, strict=True))
        ]
        picks.add((pick(results).result.candidate, pick(results).tie))
    assert picks == {("1.003", True)}


@pytest.mark.parametrize(
    ("challenger", "last", "winner", "why"),
    [
        (result("new", 0.90, 1), None, "new", "takes 10.0% less time than the default, old"),
        (result("new", 0.985, 1), None, "old", "the default; nothing beats it"),
        (result("new", 0.90, 1, spread=0.2), None, "old", "ties with new"),
        (result("new", 0.97, 1), ("cuda", "old"), "old", "the last plan's pick"),
        (result("new", 0.90, 1), ("cuda", "old"), "new", "than the last plan's pick"),
        (result("new", 1.03, 1), ("cuda", "new"), "new", "the last plan's pick"),
        (result("new", 1.03, 1), ("cuda", "gone"), "old", "the default"),
    ],
)
def test_a_challenger_needs_more_than_the_noise_and_the_margin(challenger, last, winner, why):
    chosen = pick([result("old", 1.0), challenger], last)
    assert chosen.result.candidate == winner
    assert why in chosen.why


def test_the_default_is_the_librarys_first_guess_where_there_is_one():
    own, second, first = (
        result("own", 1),
        result("b", 1, 3, "library"),
        result("a", 9, 2, "library"),
    )
    assert (default_of([own, second, first]), default_of([own])) == (first, own)


@given(fields(), st.randoms())
def test_a_pick_ignores_order_is_never_worse_than_the_default_and_holds_next_time(results, random):
    chosen = pick(results)
    assert chosen == pick(random.sample(results, len(results))) or chosen.tie
    assert chosen.result.median_ms <= default_of(results).median_ms
    again = pick(results, chosen.result.name).result
    assert again == chosen.result or again.beats(chosen.result, 0.05)


@given(fields())
def test_finalists_include_the_fastest_the_default_and_the_last_pick(results):
    chosen = finalists(results, [results[-1].name])
    assert min(r.median_ms for r in chosen) == min(r.median_ms for r in results)
    assert {default_of(results), results[-1]} <= set(chosen)


def contest_by(cost):
    def time_plans(plans, careful):
        totals = [cost([step.candidate for step in picks.values()]) for picks in plans]
        return [Interval(ms, ms, ms) if np.isfinite(ms) else None for ms in totals]

    return time_plans


def assemble(in_place, last=None, library_ms=0.0042, slow_to_load=()):
    """Two boundaries of 4 µs. `in_place` gives what each candidate really costs in the model."""
    results = {
        "a": [
            result("a1", 0.004),
            result("a2", 0.0041, 1),
            result("a_lib", library_ms, backend="library"),
        ],
        "b": [result("b1", 0.004), result("b_far", 0.05, 1)],
    }
    search = InPlaceSearch("ab", contest_by(lambda names: sum(map(in_place.get, names))))
    held = {"a": ("cuda", last), "b": ("cuda", "b1")} if last else {}
    return PlanBuilder(results, "fp16", search, slow_to_load).plans(Shortlist({}, held, held))


@pytest.mark.parametrize(("library_ms", "kept"), [(0.00395, "a1"), (0.003, "a_lib")])
def test_a_candidate_that_compiles_at_every_load_must_be_worth_it(library_ms, kept):
    in_place = {"a1": 4, "a2": 4.1, "a_lib": 1000 * library_ms, "b1": 4}
    plans = assemble(in_place, None, library_ms, slow_to_load={("a", ("library", "a_lib"))})
    assert (plans["default"]["a"].candidate, plans["tuned"]["a"].candidate) == ("a_lib", kept)


def settled(cost, first_guess, **options):
    """Three groups of four candidates that tie alone, in a block that is run six times."""
    steps = {g: [Step((), "cuda", f"{g}{n}", "fp16", 0.003) for n in range(4)] for g in "abc"}
    search = InPlaceSearch(list("abc" * 6), contest_by(cost), **options)
    return search.settle({g: each[first_guess] for g, each in steps.items()}, steps)


def trap(names):
    """No single change improves on a0 b0 c0, and yet a1 b1 c1 is far better."""
    return 120 if names == ["a0", "b0", "c0"] else 150 - 13 * sum(n[1] == "1" for n in names)


@pytest.mark.parametrize("first_guess", range(4))
def test_picks_that_pay_only_together_are_found_from_any_start(first_guess):
    picks = settled(trap, first_guess)
    assert [step.candidate for step in picks.values()] == ["a1", "b1", "c1"]
    if first_guess == 0:
        assert (
            picks["a"].why
            == "with it and 2 other changes the whole model takes 7.5% less time than with a0"
        )


@pytest.mark.parametrize(
    "costs", [{"a0 b3 c2 d0": 78}, {"a0 b3 c2 d0": 80.5, "a0 b3 c2 d1": 78}], ids=["pair", "three"]
)
def test_neighbours_that_pay_only_together_are_found_without_a_restart(costs):
    steps = {g: [Step((), "cuda", f"{g}{n}", "fp16", 0.02) for n in range(4)] for g in "abcd"}

    def cost(names):
        return costs.get(" ".join(names), 80 + sum(name[1] != "0" for name in names))

    first_guesses = {group: each[0] for group, each in steps.items()}
    picks = InPlaceSearch("abcd", contest_by(cost)).settle(first_guesses, steps)
    assert cost([step.candidate for step in picks.values()]) == 78


def test_a_long_search_goes_on_with_single_changes_alone(monkeypatch):
    monkeypatch.setattr("tunebench.tuning.in_place_search.MOST_TRIED_STEPS", 1)
    steps = {g: [Step((), "cuda", f"{g}{n}", "fp16", 0.02) for n in range(4)] for g in "abcd"}
    costs = {"a0 b0 c0 d1": 79, "a0 b3 c2 d1": 70}
    search = InPlaceSearch("abcd", contest_by(lambda names: costs.get(" ".join(names), 80)))
    picks = search.settle({group: each[0] for group, each in steps.items()}, steps)
    assert [step.candidate for step in picks.values()] == ["a0", "b0", "c0", "d1"]


def test_nothing_is_tried_in_place_once_the_time_budget_is_spent():
    picks = settled(pytest.fail, first_guess=2, out_of_time=lambda: True)
    assert [step.candidate for step in picks.values()] == ["a2", "b2", "c2"]


def test_a_close_call_is_settled_inside_the_whole_model():
    plans = assemble({"a1": 6, "a2": 4, "a_lib": 5, "b1": 4})
    assert {name: picks["a"].candidate for name, picks in plans.items()} == {
        "default": "a_lib",
        "tuned": "a2",
        "driver-only": "a2",
    }
    assert plans["tuned"]["a"].why == "with it the whole model takes 20.0% less time than with a1"


def test_the_library_can_win_in_place_but_never_in_the_driver_only_plan():
    plans = assemble({"a1": 6, "a2": np.nan, "a_lib": 5, "b1": 4})
    assert (plans["tuned"]["a"].candidate, plans["driver-only"]["a"].candidate) == ("a_lib", "a1")


def test_a_library_that_only_ties_in_the_whole_model_is_left_out():
    plans = assemble({"a1": 5, "a2": 6, "a_lib": 5, "b1": 4}, library_ms=0.003)
    assert plans["tuned"]["a"].candidate == "a1"


@pytest.mark.parametrize(("new_ms", "kept"), [(3.9, "a2"), (3.0, "a1")])
def test_the_last_plan_stays_unless_it_is_clearly_beaten_as_a_whole(new_ms, kept):
    assert (
        assemble({"a1": new_ms, "a2": 4, "a_lib": 5, "b1": 4}, last="a2")["tuned"]["a"].candidate
        == kept
    )


@pytest.mark.parametrize(
    ("tuned", "choice", "why"),
    [
        (whole("tuned", 0.8, "fast"), "tuned", "1.25 times as fast"),
        (
            whole("tuned", 1.1, "fast"),
            "default",
            "the default is kept: together the tuned steps take 10.0% longer",
        ),
        (
            whole("tuned", None, "fast", status="wrong", reason="it holds NaN"),
            "default",
            "rejected: it holds NaN",
        ),
    ],
)
def test_tuned_steps_that_are_slower_or_wrong_together_give_way_to_the_default(tuned, choice, why):
    entry = entry_of(shard([whole("default", 1.0, "plain"), tuned]))
    assert (entry.choice, entry.steps[0].candidate) == (
        choice,
        "fast" if choice == "tuned" else "plain",
    )
    assert why in entry.why


def test_the_default_of_a_tune_is_that_of_an_untuned_model():
    rows = [timed("fc", backend, backend) for backend in ("cuda", "library")]
    assert [default_of(Result.of(rows, own)).backend for own in (False, True)] == [
        "library",
        "cuda",
    ]


@pytest.mark.parametrize(
    ("op", "x", "math", "tier", "own"),
    [
        (ops.Conv(96, (7, 7), groups=96), (56, 56, 96), "fp16", 80, True),
        (ops.Conv(96, (7, 7), groups=2), (56, 56, 96), "fp16", 90, True),
        (ops.Conv(96, (7, 7), groups=2), (56, 56, 96), "fp32", 90, False),
        (ops.Conv(60, (7, 7), groups=3), (56, 56, 60), "fp16", 90, False),
        (ops.Conv(64, (3, 3), dilation=(2, 2)), (56, 56, 64), "fp16", 90, False),
        (ops.Conv(64, (3, 3)), (56, 56, 64), "fp16", 90, True),
        (ops.Conv(64, (3, 3)), (56, 56, 64), "fp16", 80, False),
        (ops.Linear(10), (512,), "fp32", 90, True),
        (ops.Linear(3072), (128, 768), "fp16", 90, True),
        (ops.Linear(3072), (128, 768), "fp32", 90, False),
    ],
)
def test_our_kernels_are_the_default_where_they_were_measured_to_lead(op, x, math, tier, own):
    problem = Boundary.alone("y", op, Tensor("x", x)).problem(32, math)
    assert prefers_own_kernels(problem, Target(tier, tier, 132, 1 << 17)) == own


@pytest.mark.parametrize("in_place_ms", [5, float("inf")])
def test_a_winner_that_spoils_the_whole_model_costs_the_others_nothing(in_place_ms):
    results = {f: [result(f"{f} old", 1), result(f"{f} new", 0.8, 1)] for f in "abcdefg"}
    costs = {r.candidate: r.median_ms for each in results.values() for r in each}
    costs["e new"], timings = in_place_ms, []
    contest = contest_by(lambda names: timings.append(1) or sum(map(costs.get, names)))
    plans = PlanBuilder(results, "fp32", InPlaceSearch("abcdefg", contest)).plans(
        Shortlist({}, {}, {})
    )
    for plan in ("tuned", "driver-only"):
        kept = [step.candidate for step in plans[plan].values()]
        assert kept == [f"{f} {'old' if f == 'e' else 'new'}" for f in "abcdefg"]
        assert "e new is faster alone" in plans[plan]["e"].why
    assert len(timings) <= 16


def test_winners_that_slow_the_whole_model_a_little_are_not_kept():
    results = {"a": [result("a old", 1), result("a new", 0.97, 1)], "b": [result("b", 9)]}
    costs = {"a old": 1, "a new": 1.1, "b": 9}
    search = InPlaceSearch("ab", contest_by(lambda names: sum(map(costs.get, names))))
    plans = PlanBuilder(results, "fp32", search).plans(Shortlist({}, {}, {}))
    assert plans["tuned"]["a"].candidate == "a old"


def test_a_decoders_step_has_finalists_that_are_slow_alone():
    results = [result(f"k{rank}", ms, rank) for rank, ms in enumerate([0.01, 0.015, 0.017])]
    assert finalists(results, []) == results[:1]
    assert finalists(results, [], is_step=True) == results[:2]
