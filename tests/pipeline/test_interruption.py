"""Runs that are killed, stopped or left by their reader."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support import ROOT
from support.tiny import cli, timings, write_config

from tunebench.store.folder import Store

KILLS = 20


def start(folder):
    command = [sys.executable, "-m", "snakemake", "--cores", "1", "tune", "--directory", folder]
    options = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
        "start_new_session": True,
    }
    return subprocess.Popen(
        [*command, "--configfile", folder / "tunebench.json"],
        cwd=ROOT,
        **options,
    )


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def shards(folder):
    return {path: path.read_bytes() for path in folder.glob("results/*/shards/**/*.parquet")}


@pytest.mark.slow
def test_nothing_is_lost_or_measured_twice_and_nothing_needs_cleaning(tmp_path):
    batches, rng, kills = [1], random.Random(0), 0
    write_config(tmp_path, batches=batches)
    began = time.monotonic()
    assert start(tmp_path).wait() == 0
    whole_run_s = time.monotonic() - began

    batches.append(2)
    while kills < KILLS:
        write_config(tmp_path, batches=batches)
        before, process = shards(tmp_path), start(tmp_path)
        try:
            assert process.wait(rng.uniform(0.15, 0.9) * whole_run_s) == 0
        except subprocess.TimeoutExpired:
            kill(process)
            kills += 1
        assert before.items() <= shards(tmp_path).items()
        if len(shards(tmp_path)) == 2 * len(batches):
            batches.append(len(batches) + 1)

    write_config(tmp_path, batches=batches)
    assert start(tmp_path).wait() == 0
    store = Store(tmp_path / "results")
    assert [len(list(store.shards(job))) for job in store.jobs(*store.hosts())] == [1] * 2 * len(
        batches
    )
    assert set(timings(tmp_path).filter(boundary="model", selected=True)["batch"]) == set(batches)


@pytest.mark.slow
def test_the_report_of_a_killed_run_lists_the_gaps(tmp_path):
    write_config(tmp_path, batches=[1, 2])
    process = start(tmp_path)
    while not shards(tmp_path):
        assert process.poll() is None
        time.sleep(0.02)
    kill(process)

    assert cli("report", cwd=tmp_path).returncode == 0
    report = next(tmp_path.glob("results/*/report.md")).read_text()
    assert report.count("| missing | not measured yet") == 4 - len(shards(tmp_path)) > 0


def test_terminating_the_command_stops_its_workflow(tmp_path):
    command = [sys.executable, "-m", "tunebench", "tune", "--config", write_config(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Host:")
        process.terminate()
        _, errors = process.communicate()  # Returns only once every job has let go of the pipes.
    assert (process.returncode, shards(tmp_path)) == (130, {})
    assert b"the same command goes on" in errors


def kill_the_command(folder, config, is_time, *flags):
    """Returns once every process that it started has let go of its output."""
    command = [sys.executable, "-m", "tunebench", "tune", "--config", config, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as process:
        while not is_time(psutil.Process(process.pid).children(recursive=True)):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
        process.communicate()


def has_a_worker(processes):
    with suppress(psutil.Error):
        return any("--multiprocessing-fork" in process.cmdline() for process in processes)


def test_killing_the_command_ends_its_workflow_with_the_jobs_and_workers(tmp_path):
    kill_the_command(tmp_path, write_config(tmp_path, batches=[1, 2]), has_a_worker)
    assert not list(tmp_path.glob("results/*/shards/*/plan"))


def test_killing_the_command_cancels_what_it_queued(tmp_path):
    pytest.importorskip("snakemake_executor_plugin_cluster_generic")
    queue = {
        "submit": "echo 4711 #",
        "status": f"touch {tmp_path}/queued; echo running #",
        "cancel": str(tmp_path / "cancel"),
    }
    (tmp_path / "cancel").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/cancelled')
    (tmp_path / "cancel").chmod(0o755)
    profile = {f"cluster-generic-{name}-cmd": line for name, line in queue.items()}
    profile |= {"executor": "cluster-generic", "jobs": 1, "seconds-between-status-checks": 1}
    (tmp_path / "profile.yaml").write_text(json.dumps(profile))

    config, queued = write_config(tmp_path), tmp_path / "queued"
    kill_the_command(tmp_path, config, lambda _: queued.exists(), "--profile", tmp_path)
    assert (tmp_path / "cancelled").read_text() == "4711\n"


@pytest.mark.slow
def test_a_reader_that_leaves_costs_no_work(tmp_path):
    def unread(*arguments):
        reader, writer = os.pipe()
        os.close(reader)
        command = [sys.executable, "-m", "tunebench", *arguments]
        with os.fdopen(writer, "w") as pipe:
            done = subprocess.run(
                command, stdout=pipe, stderr=subprocess.PIPE, cwd=tmp_path, check=False
            )
        assert (done.returncode, done.stderr) == (0, b"")

    unread("tune", "--config", write_config(tmp_path), "--output", "plan.json")
    unread("report", "--export", "rows.csv")
    unread("merge", "results", "--results", "merged")
    for made in ("plan.json", "rows.csv", "merged/index.html"):
        assert (tmp_path / made).exists()
