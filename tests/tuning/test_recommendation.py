"""Budgets: what is recommended, the mixed plan, the user's samples, and energy."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import ROOT
from support.doubles.records import JOB, shard, timed, whole
from support.tiny import cli

from tunebench.config.settings import Budget
from tunebench.devices.identity import identify
from tunebench.errors import InputError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.measure.energy import joules_per_launch
from tunebench.runtime.samples import MOST_SAMPLES, read_samples
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.records import write_budget
from tunebench.tuning.mixing import lowerable
from tunebench.tuning.plans import plans_of
from tunebench.tuning.recommendation import Option, recommend

RESULTS = ROOT / "results"


def option(batch, math, ms, mib=10, error=1e-4, joules=None, backend="plan"):
    row = timed("model", backend, "tuned", ms, p95_ms=ms, joules_per_item=joules)
    return Option(batch, math, row, mib, error)


SMALL, PRECISE = option(1, "fp16", 1, joules=3), option(8, "fp32", 6, 90, 1e-7, joules=2)
MIDDLE, LARGE = option(8, "fp16", 2, 50, joules=0.5), option(32, "fp16", 5, 200, joules=0.6)


@pytest.mark.parametrize(
    ("budget", "best", "runner_up", "why"),
    [
        (Budget(), LARGE, MIDDLE, "No limit was set."),
        (Budget("latency"), SMALL, MIDDLE, "No limit was set."),
        (Budget("energy", max_latency_ms=9), MIDDLE, LARGE, "No limit binds."),
        (Budget(max_latency_ms=2, max_error=1), MIDDLE, SMALL, "on p95 latency binds"),
        (Budget(max_memory_mib=100), MIDDLE, PRECISE, "1.60 times as good, but its memory is 200"),
        (Budget(max_error=1e-6), PRECISE, None, "on error binds"),
        (Budget(max_latency_ms=3, max_error=1e-6), None, PRECISE, "Nothing fits. The closest"),
    ],
)
def test_the_best_the_runner_up_and_the_limit_that_binds(budget, best, runner_up, why):
    found = recommend([SMALL, PRECISE, MIDDLE, LARGE], budget)
    assert (found.best, found.runner_up) == (best, runner_up)
    assert why in found.why


def test_what_was_not_measured_is_never_taken_to_fit():
    unknown = option(1, "fp16", 1, mib=None)
    assert "memory was not measured" in recommend([unknown], Budget(max_memory_mib=9)).why
    assert "energy was not measured" in recommend([unknown], Budget("energy")).why


def test_a_floor_binds_at_its_very_figure_and_says_what_it_rests_on():
    quick = replace(MIDDLE, agreement=49 / 50, sample_count=50)
    options = [quick, replace(PRECISE, agreement=1, sample_count=50)]
    assert recommend(options, Budget(min_agreement=0.98)).best is quick
    found = recommend(options, Budget(min_agreement=1))
    assert found.best is options[1]
    assert "top-1 agreement is 0.98 on 50 samples, under 1." in found.why
    for unknown, mend in ((quick, "no output of this model"), (SMALL, "tune with this limit")):
        found = recommend([unknown], Budget(min_cosine=0.5))
        assert not found.best and f"least cosine was not measured ({mend}" in found.why


def test_a_tie_goes_to_our_own_and_more_precise_plan_but_a_faster_peer_wins():
    ours = [option(1, "fp16", 1.0), option(1, "tf32", 1.01)]
    for peer_ms, backend in ((0.995, "plan"), (0.9, "torch")):
        best = recommend([option(1, "tf32", peer_ms, backend="torch"), *ours], Budget()).best
        assert (best.backend, best.math) == (backend, "tf32")


def plan_under(folder, budget, samples=(None, None)):
    """tf32 is the faster, and within 1e-3 at batch 8 only."""
    store, errors = Store(folder), {(1, "tf32"): 2e-3, (8, "tf32"): 5e-4}
    for batch, digest in zip((8, 1), samples, strict=True):
        for precision, ms in (("fp32", 2.0), ("tf32", 1.0)):
            error = errors.get((batch, precision), 1e-7)
            figures = {"rel_error": error, "sample_error": digest and error, "p95_ms": ms}
            rows = [whole("default", 3.0, "plain"), whole("tuned", ms, "fast", **figures)]
            job = replace(JOB, backend="plan", batch=batch, math=precision)
            store.add(shard(rows, job, {"model": "0123", "samples": digest}))
    write_budget(store, JOB.host, JOB.model, budget)
    return plans_of(CurrentView(store, JOB.host), identify(None))[0]


def test_every_size_that_load_may_run_is_within_the_limits(tmp_path):
    advice = plan_under(tmp_path, Budget(max_error=1e-3)).recommended
    assert (advice.batch, advice.math, advice.sizes) == (8, "tf32", {1: "fp32", 8: "tf32"})


def test_once_a_model_has_samples_an_error_on_other_inputs_does_not_count(tmp_path):
    advice = plan_under(tmp_path, Budget(max_error=1e-3), samples=(None, "mine")).recommended
    assert advice.sizes == {1: "fp32"}


def test_the_command_answers_from_the_committed_results_within_its_limits():
    done = cli("recommend", "--results", RESULTS, "--id", "resnet18,minilm", "--max-error", "1e-5")
    assert done.returncode == 0, done.stderr
    assert "in fp32" in done.stdout
    assert "error binds" in " ".join(done.stdout.split())
    assert ("minilm" in done.stdout, "embedding" in done.stdout) == (True, False)
    refused = cli("recommend", "--results", RESULTS, "--objective", "speed")
    assert (refused.returncode, "'speed' is not one of" in refused.stderr) == (2, True)


@given(st.dictionaries(st.text(), st.tuples(st.floats(0.1, 9), st.floats(0, 2))), st.booleans())
def test_a_mix_meets_the_limit_even_where_errors_add_up_worse_than_expected(costs, in_step):
    def error_of(names):
        errors = [costs[name][1] for name in names]
        return sum(errors) if in_step else math.hypot(*errors)

    chosen = lowerable(
        {name: gain for name, (gain, _) in costs.items()}, error_of, lambda x: error_of(x) <= 0.95
    )
    assert error_of(chosen) <= 1
    assert all(error_of([*chosen, name]) > 0.949 for name in costs.keys() - set(chosen))


def test_the_limit_goes_to_the_boundaries_that_save_the_most_for_it():
    errors, gains = {"a": 0.9, "b": 0.6, "c": 0.6}, {"a": 3, "b": 2, "c": 2}

    def error_of(names):
        return math.hypot(*map(errors.get, names))

    assert lowerable(gains, error_of, lambda names: error_of(names) <= 0.95) == ["b", "c"]


@pytest.fixture(scope="module")
def encoder():
    return open_network("builtin://minilm").graph(Workload(4))


def test_samples_are_shaped_as_for_a_call(tmp_path, encoder):
    ids = np.arange(4 * 50, dtype=np.int32).reshape(50, 4)
    np.save(tmp_path / "ids.npy", ids)
    save_file({"input_ids": ids, "attention_mask": ids % 2}, tmp_path / "both.safetensors")
    for name, mask in (("ids.npy", np.ones_like(ids)), ("both.safetensors", ids % 2)):
        found = read_samples(str(tmp_path / name), encoder)
        assert np.array_equal(found, [ids[:MOST_SAMPLES], mask[:MOST_SAMPLES]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", np.ones((2, 5), int), r"do not fit.*shape \[2, 5\], expected \[batch, 4\]"),
        ("a.npy", np.ones((0, 4), int), "are empty"),
        ("a.npy", np.array([{}]), "Cannot read"),
        ("a.json", json.dumps([1]), "Cannot read.*Save them as"),
        ("absent.npy", None, "Cannot read"),
    ],
)
def test_bad_samples_are_named(tmp_path, encoder, name, content, message):
    if isinstance(content, str):
        (tmp_path / name).write_text(content)
    elif content is not None:
        np.save(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        read_samples(str(tmp_path / name), encoder)


def energy_of(launch_ms, start_s, tick_s=0.1):
    """Of a launch on a card that draws 300 W."""
    clock = {"now": start_s, "queued": 0}

    def launch():
        clock["queued"] += launch_ms / 1e3

    def wait():
        clock.update(now=clock["now"] + clock["queued"], queued=0)

    def counter():
        return 300 * tick_s * (clock["now"] // tick_s)

    return joules_per_launch(launch, launch_ms, wait, counter, 1, lambda: clock["now"])


@given(st.floats(0.05, 45), st.floats(0, 1))
def test_energy_is_right_although_the_counter_ticks_slowly(launch_ms, start_s):
    assert energy_of(launch_ms, start_s) == pytest.approx(0.3 * launch_ms, rel=0.05)


def test_a_counter_that_is_stuck_or_absent_gives_no_energy():
    assert energy_of(1, 0, tick_s=1e6) is None
    assert joules_per_launch(pytest.fail, 1, pytest.fail, lambda: None, 1) is None
