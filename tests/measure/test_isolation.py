"""One bad candidate costs only itself. On a GPU, real kernels do the harm."""

from functools import partial

import pytest
from support.doubles import saboteur
from support.doubles.saboteur import VICTIM, measure_with
from support.tiny import supervised

from tunebench.errors import InvalidGeometryError
from tunebench.pipeline.steps.measure import measure_kernels

BACKENDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sweep(folder, backend, *tricks, **settings):
    rows = supervised(partial(measure_with, tricks), folder, backend, **settings)
    names = {trick.__name__ for trick in tricks}
    honest = [row for row in rows if row.candidate not in names]
    assert {row.status for row in honest} == {"ok"}
    assert len(honest) == len({(row.boundary, row.candidate) for row in honest}) == 8
    assert all(row.samples_ms for row in honest)
    return {row.candidate: row for row in rows if row.boundary == VICTIM and row.candidate in names}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.xdist_group("load")
def test_only_the_candidate_that_crashes_or_hangs_is_marked(tmp_path, backend):
    tricks = saboteur.illegal_access, saboteur.kills_its_process, saboteur.never_returns
    rows = sweep(tmp_path, backend, *tricks, saboteur.raises, saboteur.declines, timeout=4)

    assert {name: row.status for name, row in rows.items()} == {
        "illegal_access": "crashed",
        "kills_its_process": "crashed",
        "never_returns": "timeout",
        "raises": "crashed",
        "declines": "unsupported",
    }
    assert ("ILLEGAL_ADDRESS" if backend == "cuda" else "SIGSEGV") in rows["illegal_access"].reason
    assert "exit status 3" in rows["kills_its_process"].reason
    assert rows["raises"].reason == "ValueError: no such thing"
    assert {row.median_ms for row in rows.values()} == {None}


def test_a_crash_in_mid_race_is_blamed_on_the_right_candidate(tmp_path):
    (row,) = sweep(tmp_path, "cpu", saboteur.fails_only_while_timed).values()
    assert (row.status, row.reason) == ("crashed", "the process ended with exit status 4")


@pytest.mark.parametrize("backend", BACKENDS)
def test_fast_but_wrong_candidates_are_rejected(tmp_path, backend):
    tricks = saboteur.writes_half, saboteur.one_wrong_element, saboteur.alters_its_input
    rows = sweep(tmp_path, backend, *tricks, saboteur.writes_past_its_output)

    assert [row.status for row in rows.values()] == ["wrong"] * 4
    assert "not all written" in rows["writes_half"].reason
    assert "altered its input" in rows["alters_its_input"].reason
    assert "outside its output" in rows["writes_past_its_output"].reason


def test_an_invalid_geometry_is_an_error_and_names_its_place(tmp_path):
    with pytest.raises(InvalidGeometryError, match="boundary fc at batch 2 in fp32: A grid"):
        sweep(tmp_path, "cpu", saboteur.has_invalid_geometry)


@pytest.mark.gpu
def test_awkward_candidates_finish_from_an_empty_cache_with_their_method(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path / "empty"))
    rows = sweep(tmp_path, "cuda", saboteur.synchronises, saboteur.launches_thousands)

    assert {name: (row.status, row.method) for name, row in rows.items()} == {
        "synchronises": ("ok", "wall"),
        "launches_thousands": ("ok", "graph"),
    }


@pytest.mark.gpu
def test_a_slow_launcher_shows_as_host_overhead_and_not_as_device_time(tmp_path):
    rows = supervised(partial(measure_with, [saboteur.has_a_slow_launcher]), tmp_path, "cuda")
    plain, slow = (next(r for r in rows if (r.boundary, r.rank) == (VICTIM, n)) for n in (0, 1))

    assert slow.median_ms == pytest.approx(plain.median_ms, rel=0.1)
    assert slow.host_overhead_ms >= 2 > 10 * plain.host_overhead_ms


def measure_in_no_time(context):
    context.deadline = 0
    measure_kernels(context)


def test_with_the_time_budget_spent_only_each_first_guess_is_measured(tmp_path):
    rows = supervised(measure_in_no_time, tmp_path, "cpu")
    assert {(row.rank, row.status) for row in rows} == {(0, "ok")}
    assert len(rows) == 7
