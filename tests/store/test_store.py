import errno
import multiprocessing
import os
import re
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT
from support.doubles.records import JOB, shard, timed, whole
from support.doubles.writer import write_and_check

from tunebench.devices.identity import Host
from tunebench.errors import FormatVersionError, ShardError, StorageError
from tunebench.files import write_atomically
from tunebench.report.publish import publish
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.records import Request, write_host, write_requests
from tunebench.store.rows import Job, Row

COMMITTED = Store(ROOT / "results")


def failure(outcome="skipped", reason="the host is busy"):
    return shard([Row("model", "cpu", status=outcome, reason=reason)], outcome=outcome)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["ok", "skipped", "failed"]), min_size=1, max_size=6),
    st.text(max_size=20),
)
def test_the_latest_finished_measurement_stands_whatever_follows_it(outcomes, name):
    with tempfile.TemporaryDirectory() as folder:
        store, shards = Store(Path(folder)), []
        for index, outcome in enumerate(outcomes):
            shards.append(
                shard([timed(candidate=name, ms=index + 1.0)])
                if outcome == "ok"
                else failure(outcome)
            )
            store.add(shards[-1])
        history = store.history(JOB)

        assert list(store.shards(JOB)) == shards[::-1]
        assert history.good == next((s for s in shards[::-1] if s.header.outcome == "ok"), None)
        assert history.failure == (None if outcomes[-1] == "ok" else shards[-1])
        assert len(CurrentView(store, JOB.host).missing_work) == (outcomes[-1] != "ok")


def test_a_measurement_is_never_replaced(tmp_path):
    store, first = Store(tmp_path), shard([timed()])
    store.add(first)
    with pytest.raises(ShardError, match="never replaced"):
        store.add(replace(first, rows=[timed(ms=2.0)]))
    assert store.history(JOB).good == first


def test_a_skipped_job_shows_its_earlier_measurement_as_stale_with_the_date(tmp_path):
    store = Store(tmp_path)
    write_host(store, Host(JOB.host, "Some CPU"))
    store.add(shard([timed()]))
    store.add(failure(reason="busy | <b>very</b>"))
    publish(store, [JOB.host])

    (row,) = (
        pl.read_parquet(tmp_path / JOB.host / "timings.parquet")
        .filter(status="ok")
        .iter_rows(named=True)
    )
    assert (row["median_ms"], row["stale"]) == (1.0, True)
    assert (
        r"stale, measured 2026-01-02 | skipped: busy \| \<b\>very"
        in (tmp_path / JOB.host / "report.md").read_text()
    )


def test_the_report_says_when_the_default_is_kept_and_what_was_throttled(tmp_path):
    store, slow = Store(tmp_path), {"throttled": True, "sm_clock_mhz": 1129}
    write_host(store, Host(JOB.host, "Some CPU"))
    store.add(
        shard(
            [whole("default", 1.0, "plain", **slow), whole("tuned", 1.1, "fast")],
            replace(JOB, backend="plan"),
        )
    )
    publish(store, [JOB.host])

    report = (tmp_path / JOB.host / "report.md").read_text()
    assert "tiny, batch 1, fp32: the default is kept" in report
    assert "throttled (low clock) at 1129 MHz" in report


@pytest.mark.parametrize(
    "row",
    [
        timed(backend_active="cuda"),
        timed(device_active="cuda"),
        timed(backend="cuda"),
        timed(backend_active=None),
    ],
)
def test_a_shard_that_ran_on_something_else_is_not_stored(tmp_path, row):
    with pytest.raises(ShardError, match="is refused: at fc"):
        Store(tmp_path).add(shard([row]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("column", "value", "error", "message"),
    [
        ("backend_active", "library", ShardError, "labelled cpu on cpu, but ran as library"),
        ("batch", 8, ShardError, "lies under some-cpu/tiny/cpu/b1-fp32"),
        (
            "format_version",
            4,
            FormatVersionError,
            "format version 4, and this tunebench reads up to 3",
        ),
        ("status", "splendid", ShardError, "not a readable shard"),
    ],
)
def test_an_altered_shard_is_refused_by_name(tmp_path, column, value, error, message):
    path = Store(tmp_path).add(shard([timed()]))
    pl.read_parquet(path).with_columns(pl.lit(value).alias(column)).write_parquet(path)
    with pytest.raises(error, match=f"{re.escape(path.name)}.*{message}"):
        Store(tmp_path).history(JOB)


def test_shards_hold_no_folders_and_no_nan(tmp_path):
    row = Row(
        "fc",
        "cpu",
        "x",
        "wrong",
        "cannot read /home/ada l/models/a.bin from hf://a/b",
        rel_error=float("nan"),
    )
    (stored,) = pl.read_parquet(Store(tmp_path).add(shard([row]))).iter_rows(named=True)
    assert (stored["reason"], stored["rel_error"]) == ("cannot read a.bin from hf://a/b", None)


@pytest.mark.xdist_group("load")
def test_sixteen_writers_share_a_folder_and_one_is_killed_in_mid_write(tmp_path):
    spawn = multiprocessing.get_context("spawn")
    writers = [
        spawn.Process(target=write_and_check, args=(tmp_path, writer)) for writer in range(16)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()

    assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] + [0] * 15
    assert list(tmp_path.rglob("*.partial"))
    assert [(s.rows[0].median_ms, len(s.rows)) for s in Store(tmp_path).shards(JOB)] == [
        (ms, 200) for ms in range(16, 1, -1)
    ]


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store, earlier = Store(tmp_path), shard([timed()])
    path = store.add(earlier)
    monkeypatch.setattr(os, "fsync", full)
    for write in (lambda: store.add(shard([timed()])), lambda: write_atomically(path, b"other")):
        with pytest.raises(StorageError, match="No space left on device"):
            write()
    assert list(store.shards(JOB)) == [earlier]
    assert list(path.parent.iterdir()) == [path]


def test_the_committed_results_are_sound_and_publishable():
    shards = [
        s
        for host in COMMITTED.hosts()
        for job in COMMITTED.jobs(host)
        for s in COMMITTED.shards(job)
    ]
    assert any(each.header.device == "cuda" for each in shards)
    texts = [
        path.read_text() for path in COMMITTED.root.rglob("*") if path.suffix in (".md", ".json")
    ]
    assert not re.search(
        r"/(home|root|Users|tmp)/|GPU-[0-9a-f]{8}", "".join([*texts, repr(shards)])
    )


def test_a_gguf_file_that_a_run_leaves_out_is_not_stale_for_being_another(tmp_path):
    store, requests = Store(tmp_path), []
    for precision in ("q8_0", "q4_0"):
        job = Job.of(JOB.host, "llm@tg4", "llama-cpp", 1, precision)
        requests.append(Request(job, {"model": "0123", "gguf": precision, "threads": "2"}))
        rows = [timed("model", "llama-cpp", device_active="cpu")]
        labels = {"model": "llm", "workload": "tg4", "math": precision}
        store.add(shard(rows, job, requests[-1].fingerprint, **labels))

    write_requests(store, JOB.host, "llm@tg4", requests[:1])
    assert CurrentView(store, JOB.host).stale == {}
    requests[0].fingerprint["threads"] = "8"
    write_requests(store, JOB.host, "llm@tg4", requests[:1])
    assert list(CurrentView(store, JOB.host).stale.values()) == ["threads changed from 2 to 8"] * 2


@pytest.mark.parametrize("asked", ["cpu", "llama-cpp"])
def test_a_cold_run_and_llama_benchs_hot_cache_do_not_outdate_each_other(tmp_path, asked):
    store, requests = Store(tmp_path), {}
    for backend, cache in (("cpu", "cold"), ("llama-cpp", "hot")):
        job = Job.of(JOB.host, "llm@tg4", backend, 1, "fp32")
        file = {"gguf": "4567"} if backend == "llama-cpp" else {}
        requests[backend] = Request(job, {"model": "0123", "cache": cache, **file})
        rows = [timed("model", backend, device_active="cpu")]
        store.add(shard(rows, job, requests[backend].fingerprint, model="llm", workload="tg4"))

    write_requests(store, JOB.host, "llm@tg4", [requests[asked]])
    assert CurrentView(store, JOB.host).stale == {}


def test_a_file_in_the_place_of_a_folder_is_named(tmp_path):
    (tmp_path / "rows.csv").touch()
    with pytest.raises(StorageError, match=r"rows\.csv is a file"):
        write_atomically(tmp_path / "rows.csv/host/plan.json", b"")
