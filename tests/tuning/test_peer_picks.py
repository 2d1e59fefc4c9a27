"""Where a plan says that ONNX Runtime is to run."""

from dataclasses import replace

import pytest
from support.doubles.records import JOB, shard, timed, whole

from tunebench.config.settings import Budget
from tunebench.devices.identity import identify
from tunebench.report import markdown, pages
from tunebench.report.outline import Outline
from tunebench.report.results import HostResults
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.records import write_budget

WORK = {"model": "0123", "weights": "a", "onnxruntime": "1.30"}


def add_theirs(folder, times, work=WORK, why_no_plan=None, **columns):
    rows = [
        timed("model", "onnxruntime", name, ms, device_active="cpu", **columns)
        for name, ms in times.items()
    ]
    job = replace(JOB, backend="onnxruntime")
    Store(folder).add(shard(rows, job, work, why_no_plan=why_no_plan))


def add_ours(folder, work=WORK, **columns):
    rows = [whole("default", 2.0, "plain"), whole("tuned", 1.0, "fast", **columns)]
    Store(folder).add(shard(rows, replace(JOB, backend="plan"), work))


def results_in(folder):
    return HostResults(identify(None), CurrentView(Store(folder), JOB.host))


def entry_in(folder):
    (plan,) = results_in(folder).plans
    return plan.entries[0]


def test_a_clear_winner_is_named_beside_the_steps(tmp_path):
    add_ours(tmp_path), add_theirs(tmp_path, {"plain": 0.5, "plain_graph": 0.1})
    entry = entry_in(tmp_path)
    assert (entry.choice, entry.median_ms, len(entry.steps)) == ("tuned", 1.0, 1)
    assert (entry.peer.variant, entry.peer.version) == ("plain", "1.30")
    assert "runs 2.00 times as fast" in markdown.host_report(Outline(results_in(tmp_path)))


@pytest.mark.parametrize(
    ("times", "weights"),
    [({"plain": 0.99}, "a"), ({"plain": 2, "plain_graph": 0.1}, "a"), ({"plain": 0.5}, "b")],
)
def test_a_tie_a_graph_and_other_weights_do_not_win(tmp_path, times, weights):
    add_ours(tmp_path), add_theirs(tmp_path, times, WORK | {"weights": weights})
    assert entry_in(tmp_path).peer is None


@pytest.mark.parametrize(("limit", "is_picked"), [(1e-2, True), (1e-4, False)])
def test_it_must_keep_to_the_budget(tmp_path, limit, is_picked):
    add_ours(tmp_path, rel_error=1e-6), add_theirs(tmp_path, {"plain": 0.5}, rel_error=1e-3)
    write_budget(Store(tmp_path), JOB.host, JOB.model, Budget(max_error=limit))
    assert bool(entry_in(tmp_path).peer) == is_picked


def test_a_plan_that_was_tuned_driver_only_names_no_peer(tmp_path):
    add_ours(tmp_path, WORK | {"policy": "driver-only"}), add_theirs(tmp_path, {"plain": 0.5})
    assert entry_in(tmp_path).peer is None


def test_a_driver_only_tune_makes_no_plan_that_needs_a_peer(tmp_path):
    add_theirs(tmp_path, {"plain": 0.5}, WORK | {"policy": "driver-only"}, "we lack Det")
    assert results_in(tmp_path).plans == []


def test_it_is_the_plan_only_of_a_model_that_we_cannot_run(tmp_path):
    add_theirs(tmp_path, {"plain": 0.5})
    assert results_in(tmp_path).plans == []
    add_theirs(tmp_path, {"plain": 0.5}, why_no_plan="we lack Det", reason="unchecked, since so")
    entry, outline = entry_in(tmp_path), Outline(results_in(tmp_path))
    assert (entry.choice, entry.steps, entry.peer.variant) == ("onnxruntime", (), "plain")
    for text in (markdown.host_report(outline), pages.host_page(outline)):
        assert "runs it on onnxruntime: we lack Det" in text
        assert "unchecked, since so" in text
