"""What a tune says while it runs."""

import time
from dataclasses import replace

import pytest
from support.doubles.records import JOB

from tunebench.pipeline.jobs import progress
from tunebench.pipeline.jobs.progress import show_progress, time_left

PEER = replace(JOB, backend="torch-compile")
HELD_S = {JOB: 2.0, PEER: 58.0}


@pytest.mark.parametrize(
    ("waiting", "elapsed_s", "words"),
    [
        ([replace(JOB, batch=2)], 60, "roughly 2 s left"),
        ([replace(JOB, batch=2)], 120, "roughly 4 s left"),
        ([replace(PEER, model=name) for name in "abc"], 60, "roughly 3 min left"),
        ([replace(JOB, backend="plan")], 60, "roughly 30 s left"),
        ([replace(PEER, batch=n) for n in range(2, 102)], 60, "roughly 1.6 h left"),
        ([], 60, ""),
    ],
)
def test_a_waiting_job_is_taken_to_be_like_the_finished_ones_of_its_kind(waiting, elapsed_s, words):
    assert time_left(HELD_S, waiting, elapsed_s) == words


def test_one_job_is_too_few_to_estimate_from():
    assert time_left({JOB: 2.0}, [PEER], 3) == ""


def test_without_a_terminal_long_work_prints_plain_lines_and_short_work_none(capsys, monkeypatch):
    with show_progress("short", 3) as advance:
        advance()
    monkeypatch.setattr(progress, "FIRST_LINE_S", 0.05)
    with show_progress("long", 3) as advance:
        advance()
        time.sleep(0.3)
    assert capsys.readouterr().out == "long: running for 0 s, 1 of 3 parts done\n"
