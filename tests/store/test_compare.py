"""`tunebench compare`, on made-up runs with seeded noise and on the committed results."""

import json
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import ROOT
from support.doubles.records import shard, timed, whole
from support.tiny import cli, run, tiny_config

from tunebench.cli.compare import print_comparison
from tunebench.devices.identity import Host
from tunebench.errors import ConfigError
from tunebench.store import drift
from tunebench.store.comparison import judge_host
from tunebench.store.drift import Timing
from tunebench.store.folder import History, Store
from tunebench.store.gate import Gate
from tunebench.store.pairing import Pairing
from tunebench.store.records import Request, read_host, write_host, write_requests
from tunebench.store.rows import Job, Row
from tunebench.store.snapshot import Snapshot

RESULTS = ROOT / "results"
ON_GPU = {"method": "graph", "launches_per_sample": 8, "device_active": "cuda"}
TIMES = ("median_ms", "ci_low_ms", "ci_high_ms", "p95_ms")


def made_up_run(seed, kernels=20, host="gpu", model="tiny", noise=0.007, fields=None, **header):
    """Two searches and a confirmation. They drift far more than their intervals of 0.1% admit."""
    rng, shards = np.random.default_rng(seed), []
    for backend in ("cuda", "library", "plan"):
        process = rng.normal(0, 0.003)
        if backend == "plan":
            rows = [
                whole(name, ms * float(np.exp(process)), "plain", **ON_GPU)
                for name, ms in (("default", 2), ("tuned", 1))
            ]
        else:
            times = 0.05 * np.exp(process + rng.laplace(0, noise, kernels))
            rows = [timed("fc", backend, f"k{i}", float(t), **ON_GPU) for i, t in enumerate(times)]
        fingerprint = {"model": "0123", "driver": "580", "measurements": str(seed)} | (fields or {})
        job = Job(host, model, backend, 1, "fp16")
        shards.append(shard(rows, job, fingerprint, device="cuda", run_id=f"r{seed}", **header))
    return shards


def edited(shards, edit, only=lambda row: True):
    return [replace(s, rows=[edit(row) if only(row) else row for row in s.rows]) for s in shards]


def times(factor):
    return lambda row: replace(
        row, **{name: getattr(row, name) * factor for name in TIMES if getattr(row, name)}
    )


def named(candidate, backend="cuda"):
    return lambda row: (row.backend, row.candidate) == (backend, candidate)


def failure(like, outcome, run_id):
    row = Row("model", like.header.job_backend, status=outcome, reason="the device was lost")
    return shard([row], like.header.job, device="cuda", outcome=outcome, run_id=run_id)


def save(folder, shards):
    store = Store(folder)
    for each in shards:
        write_host(store, Host(each.header.host, "some cpu"))
        store.add(each)
    return folder


def judged(before, after):
    pairing = Pairing("gpu", "gpu")
    for old, new in zip(before, after, strict=True):
        pairing.add(old.header.job, History(old, None), History(new, None))
    return judge_host(pairing)


@pytest.fixture
def printed(capsys):
    """The exit status, and the output with single spaces."""

    def run(before, after, everything=False, form="terminal", **gate):
        status = print_comparison(str(before), str(after), Gate(**gate), everything, form)
        lines = capsys.readouterr().out.splitlines()
        return status, "\n".join(" ".join(line.split()) for line in lines)

    return run


@pytest.fixture
def compared(tmp_path, printed):
    return lambda before, after, everything=False, **options: printed(
        save(tmp_path / "a", before), save(tmp_path / "b", after), everything, **options
    )


def test_two_fresh_runs_pass_and_one_made_a_tenth_slower_exits_with_1(tmp_path, printed):
    first, second = save(tmp_path / "a", made_up_run(1)), save(tmp_path / "b", made_up_run(2))
    status, output = printed(first, second)
    assert status == 0
    assert "No regression" in output
    assert "No fingerprint field changed" in output
    assert "k0" not in output

    slowed = save(tmp_path / "c", edited(made_up_run(2), times(1.1)))
    done = cli("compare", first, slowed)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Whole models: 2 slower" in done.stdout
    status, output = printed(slowed, first)
    assert status == 0
    assert "Whole models: 2 faster" in output


def test_thousands_of_drifting_rows_raise_no_alarm():
    runs = [made_up_run(seed, kernels=1000) for seed in range(4)]
    for before, after in zip(runs, runs[1:] + runs[:1], strict=True):
        assert {*judged(before, after).verdicts} == {"same", "cannot tell"}


def test_a_change_that_counts_alone_is_chance_among_thousands():
    before, after = Timing(1, 1, 1), Timing(1.08, 1.08, 1.08)
    assert drift.judge(before, after, 0.01, rows=1) == "slower"
    assert drift.judge(before, after, 0.01, rows=5000) == "cannot tell"


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (Timing(1, 0.99, 1.01), Timing(1.01, 1, 1.02), "same"),
        (Timing(1, 0.8, 1.2), Timing(1, 0.8, 1.2), "cannot tell"),
        (Timing(1, 1, 1), Timing(1.5, 1, 2), "cannot tell"),
        (Timing(0, 0, 0), Timing(1, 1, 1), "cannot tell"),
        (Timing(*[0.002] * 3, launches=20), Timing(*[0.0035] * 3, launches=20), "slower"),
        (Timing(*[0.002] * 3, launches=20), Timing(*[0.0035] * 3, launches=2), "cannot tell"),
        (Timing(*[0.001] * 3, launches=20), Timing(*[0.0013] * 3, launches=20), "cannot tell"),
    ],
)
def test_intervals_and_the_timer_s_own_cost_are_allowed_for(before, after, verdict):
    assert drift.judge(before, after, 0.01, rows=100) == verdict


def test_a_kernel_with_two_speeds_may_settle_on_either():
    before = edited(made_up_run(1), lambda row: replace(row, p95_ms=0.066), named("k3"))
    after = edited(made_up_run(2), times(1.3), named("k3"))
    assert "slower" not in judged(before, after).verdicts
    assert "slower" in judged(made_up_run(1), after).verdicts


def test_a_shift_too_small_for_any_row_shows_in_its_job(compared):
    after = edited(made_up_run(2), times(1.05), lambda row: row.backend == "library")
    status, output = compared(made_up_run(1), after)
    assert status == 1
    assert "slower tiny library batch 1 fp16" in output
    assert "Jobs: 1 slower, 1 same" in output
    assert "\nKernels\n" not in output


def test_an_uneven_slowdown_does_not_pass_for_noise():
    rng = np.random.default_rng(0)
    after = edited(made_up_run(2), lambda row: times(1.1 if row.steps else rng.uniform(1, 3))(row))
    assert [each.verdict for each in judged(made_up_run(1), after).models] == ["slower"] * 2


def test_wall_clock_margins_follow_the_noise(compared):
    def run(seed, noise, factor):
        rows = edited(made_up_run(seed, noise=noise), lambda row: replace(row, method="wall"))
        return edited(rows, times(factor))

    assert "slower" in judged(run(1, 0.002, 1), run(2, 0.002, 1.1)).verdicts
    assert "slower" in judged(run(1, 0.1, 1), run(2, 0.1, 3)).verdicts
    status, output = compared(run(1, 0.1, 1), run(2, 0.1, 1.8))
    assert status == 0
    assert "too noisy" in output


def test_one_slower_kernel_is_named_below_the_plan_whose_picks_changed(compared):
    after = edited(made_up_run(2), times(1.3), named("k7"))
    other_picks = whole("tuned", 1.08, "other", **ON_GPU)
    status, output = compared(
        made_up_run(1), edited(after, lambda _: other_picks, named("tuned", "plan"))
    )
    plan, kernel = (line for line in output.splitlines() if line.startswith("slower"))
    assert status == 1
    assert "plan tuned" in plan
    assert plan.endswith("1 of 1 picks changed")
    assert "fc search cuda k7" in kernel


def test_the_default_output_is_cut_short_and_all_is_not(tmp_path, compared, printed):
    _, output = compared(made_up_run(1), edited(made_up_run(2), times(2)))
    assert output.count(" fc ") == 12
    assert "28 more; --all" in output
    assert printed(tmp_path / "a", tmp_path / "b", everything=True)[1].count(" fc ") == 40


@pytest.mark.parametrize(
    ("state", "status", "forward", "backward"),
    [
        ("wrong", 1, "broken", "fixed"),
        ("crashed", 1, "broken", "fixed"),
        ("unsupported", 1, "broken", "fixed"),
        ("skipped", 0, "only in A", "only in B"),
    ],
)
def test_a_candidate_that_stops_working(
    tmp_path, compared, printed, state, status, forward, backward
):
    rejected = Row("fc", "cuda", "k3", state, "[some] reason")
    after = edited(made_up_run(2), lambda _: rejected, named("k3"))
    found, output = compared(made_up_run(1), after, everything=True)
    assert found == status
    assert f"1 {forward}" in output
    assert f"{state} in B: [some] reason" in output
    found, output = printed(tmp_path / "b", tmp_path / "a")
    assert found == 0
    assert f"1 {backward}" in output


@pytest.mark.parametrize(("outcome", "status"), [("failed", 1), ("skipped", 0)])
def test_a_job_that_now_fails_is_not_hidden_by_its_old_shard(tmp_path, printed, outcome, status):
    first = made_up_run(1)
    folder = save(tmp_path, [*first, failure(first[0], outcome, "r2")])
    found, output = printed(f"{folder}@r1", folder)
    assert (found, printed(f"{folder}@r1", folder, allow_missing=True)[0]) == (1, status)
    assert f"{outcome}: the device was lost" in output
    save(folder, [failure(first[0], outcome, "r3")])
    assert printed(f"{folder}@r2", folder)[0] == 0


def test_a_job_that_was_only_skipped_in_a_fresh_folder_is_missing(compared):
    first = made_up_run(1)
    status, output = compared(first, [failure(each, "skipped", "r2") for each in first])
    assert status == 1
    assert "missing: in B it was skipped" in output


def test_rows_and_jobs_on_one_side_are_accounted_for(tmp_path, compared, printed):
    before = made_up_run(1, kernels=21) + made_up_run(1, model="old")
    status, output = compared(before, made_up_run(2) + made_up_run(2, model="new"))
    assert status == 1
    for expected in ("2 only in A", "old, 3 jobs missing: only in A", "new, 3 jobs only in B"):
        assert expected in output
    assert "pass --allow-missing" in output
    assert printed(tmp_path / "a", tmp_path / "b", allow_missing=True)[0] == 0


@pytest.mark.parametrize("case", [{"batch": 8}, {"math": "tf32"}])
def test_a_batch_or_math_that_is_gone_or_left_behind_by_a_new_model_is_missing(
    tmp_path, compared, printed, case
):
    before = made_up_run(1) + made_up_run(1, **case)
    assert compared(before, made_up_run(2))[0] == 1
    folder = save(tmp_path / "a", made_up_run(2, fields={"model": "4567"}))
    assert printed(f"{folder}@r1", folder)[0] == 1
    assert printed(folder, save(tmp_path / "c", made_up_run(3, fields={"model": "4567"})))[0] == 0


def test_a_whole_model_row_that_is_gone_is_missing(compared):
    *searches, plan = made_up_run(2)
    status, output = compared(made_up_run(1), [*searches, replace(plan, rows=plan.rows[:1])])
    assert (status, "missing tiny b1 fp16 plan tuned" in output) == (1, True)


def test_a_model_that_became_unsupported_fails_even_if_work_may_be_missing(tmp_path, printed):
    first = made_up_run(1)
    before = save(tmp_path / "a", first + made_up_run(1, model="other"))
    after = save(tmp_path / "b", made_up_run(2, model="other"))
    write_requests(Store(after), "gpu", "tiny", [Request(first[2].header.job, {}, "no Det")])
    status, output = printed(before, after, allow_missing=True)
    assert (status, "broken: in B it cannot run: no Det" in output) == (1, True)


@pytest.mark.parametrize("column", ["rel_error", "sample_error"])
@pytest.mark.parametrize(
    ("before", "after", "status"), [(1e-6, 1e-3, 1), (0, 1e-4, 1), (1e-6, 5e-6, 0), (0, 1e-7, 0)]
)
def test_an_error_that_grew_tenfold_fails(compared, column, before, after, status):
    def run(seed, error):
        with_error = partial(replace, **{column: error})
        return edited(made_up_run(seed), with_error, named("tuned", "plan"))

    found, output = compared(run(1, before), run(2, after))
    assert (found, "the error grew from" in output) == (status, bool(status))


@pytest.mark.parametrize(("factor", "status"), [(42, 1), (1, 0), (0.5, 0)])
def test_a_changed_model_is_judged_by_its_whole_time(compared, factor, status):
    after = edited(made_up_run(2, fields={"model": "4567"}), times(factor))
    found, output = compared(made_up_run(1), after, everything=True)
    assert (found, "the model changed" in output, " fc " in output) == (status, True, False)


@pytest.mark.parametrize(
    ("difference", "name"),
    [
        ({"workload": "seq512"}, "workload"),
        ({"cache": "cold"}, "cache"),
    ],
)
def test_unlike_work_is_never_compared(compared, difference, name):
    before, after = made_up_run(1), edited(made_up_run(2, **difference), times(2))
    with pytest.raises(ConfigError, match=f"no measurement in common.*{name} changed"):
        compared(before, after)
    status, output = compared(made_up_run(1, model="other"), made_up_run(2, model="other"))
    assert status == 1
    assert f"tiny, 3 jobs missing: unlike work: {name} changed" in output


def test_changes_in_the_environment_are_named(compared):
    throttled = {"throttled": True, "throttle_reasons": ["thermal"], "sm_clock_mhz": 1100}
    before = edited(made_up_run(1), lambda row: replace(row, sm_clock_mhz=1980))
    after = edited(made_up_run(2, fields={"driver": "590"}), lambda row: replace(row, **throttled))
    _, output = compared(before, edited(after, times(1.2)))
    assert "driver 580 590 3" in output
    assert "throttled none 42 of 42 rows (thermal)" in output
    assert "median clock 1980 MHz 1100 MHz" in output
    assert "same picks; throttled in B" in output
    assert "measurements" not in output


def test_hosts_are_matched_by_name(tmp_path, compared, printed):
    slow = [edited(made_up_run(seed, host="slow"), times(3)) for seed in (1, 2)]
    before = made_up_run(1, host="fast") + slow[0]
    status, output = compared(before, slow[1] + made_up_run(2, host="third"))
    assert (status, printed(tmp_path / "a", tmp_path / "b", allow_missing=True)[0]) == (1, 0)
    assert "Whole models: 2 same" in output
    assert "Hosts only in A: fast" in output
    assert "Hosts only in B: third" in output


def test_unlike_hosts_are_compared_only_where_each_side_has_one(compared):
    status, output = compared(made_up_run(1), edited(made_up_run(2, host="older"), times(2)))
    assert status == 1
    assert "host gpu older" in output
    with pytest.raises(ConfigError, match=r"no host in common.*gpu, third.*older"):
        compared(made_up_run(1, host="third"), [])


def test_a_run_id_means_the_state_as_of_that_run(tmp_path, printed):
    untouched = made_up_run(1, kernels=100, model="other")
    slowed = edited(made_up_run(2), times(1.05), lambda row: not row.steps)
    folder = save(tmp_path / "me@work", untouched + made_up_run(1) + slowed + made_up_run(3))
    status, output = printed(f"{folder}@r1", f"{folder}@r2")
    assert status == 1
    assert "slower all 42 " in output
    assert "the same shard: 3" in output
    assert printed(f"{folder}@r1", folder)[0] == 0
    status, output = printed(f"{folder}@r3", folder)
    assert status == 0
    assert "Nothing to judge" in output


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "no folder .*missing"),
        ("missing@r1", "no folder .*missing"),
        ("results@r9", "no run 'r9'. Name one of r1, r2"),
        ("results@", "no run ''"),
        ("results/gpu", "holds no measurements"),
    ],
)
def test_bad_names_are_explained(tmp_path, name, message):
    save(tmp_path / "results", made_up_run(1)[2:] + made_up_run(2)[2:])
    with pytest.raises(ConfigError, match=message):
        Snapshot.named(str(tmp_path / name))


def test_a_slowed_copy_of_real_shards_is_a_regression(tmp_path, printed):
    real = Store(RESULTS)
    host = next(name for name in real.hosts() if read_host(real, name).gpu)
    job = next(job for job in real.jobs(host) if job.backend == "plan")
    shards = [real.history(job).good]
    before = save(tmp_path / "a", shards)
    assert printed(before, shutil.copytree(before, tmp_path / "copy"))[0] == 0
    status, output = printed(before, save(tmp_path / "b", edited(shards, times(1.1))))
    assert status == 1
    assert f"slower {job.model} b{job.batch} {job.math} plan tuned" in output


@pytest.mark.parametrize(("threshold", "status"), [(None, 1), (0, 1), (10, 1), (30, 0)])
def test_a_slowdown_under_the_threshold_is_listed_and_passes(compared, threshold, status):
    after = edited(made_up_run(2), times(1.2))
    found, output = compared(made_up_run(1), after, threshold=threshold)
    assert (found, "Whole models: 2 slower" in output) == (status, True)
    assert ("within the threshold of 30%" in output) == (not status)


def test_the_threshold_does_not_excuse_a_grown_error(compared):
    before = edited(made_up_run(1), partial(replace, rel_error=1e-6))
    after = edited(edited(made_up_run(2), times(1.2)), partial(replace, rel_error=1e-3))
    status, output = compared(before, after, threshold=50)
    assert (status, "B is less accurate than A." in output) == (1, True)


@pytest.mark.parametrize(
    ("width", "gate", "status"),
    [
        (1.001, {"strict": True}, 0),
        (1.2, {}, 0),
        (1.2, {"strict": True}, 1),
        (1.2, {"strict": True, "threshold": 10}, 1),
        (1.2, {"strict": True, "threshold": 40}, 0),
        (1.001, {"strict": True, "threshold": 1}, 1),
    ],
)
def test_strict_fails_where_a_slowdown_is_not_ruled_out(compared, width, gate, status):
    def widened(row):
        return replace(row, ci_high_ms=row.median_ms * width)

    found, output = compared(made_up_run(1), edited(made_up_run(2), widened), **gate)
    assert (found, "cannot be shown to be as fast" in output) == (status, bool(status))


CALLED = {"call_ms": 1.1, "end_to_end_ms": 3.0, "model_memory_bytes": 100 << 20}


def called_run(seed, kept="tuned", fields=None, **figures):
    shards = made_up_run(seed, fields=fields)
    return edited(shards, partial(replace, **CALLED | figures), named(kept, "plan"))


@pytest.mark.parametrize(
    ("figures", "status", "line"),
    [
        ({}, 0, "Calls and memory: 1 cannot tell, 2 same"),
        ({"call_ms": 1.5}, 1, "slower tiny plan batch 1 fp16 call on the device, ms 1.100 1.500"),
        ({"call_ms": 1.18}, 0, "2 cannot tell, 1 same"),
        ({"end_to_end_ms": 5.0, "kept": "default"}, 1, "call from NumPy, ms 3.000 5.000"),
        ({"end_to_end_ms": 1.5}, 0, "1 faster"),
        ({"end_to_end_ms": 5.0, "fields": {"method": "9"}}, 0, "Calls and memory: 1 same"),
        ({"model_memory_bytes": 120 << 20}, 1, "takes more memory than A"),
        ({"model_memory_bytes": 50 << 20}, 0, "smaller tiny plan batch 1 fp16 memory, MiB 100 50"),
    ],
)
def test_whole_calls_and_memory_are_judged(compared, figures, status, line):
    found, output = compared(called_run(1), called_run(2, **figures))
    assert (found, line in output) == (status, True), output


def test_json_has_every_verdict_and_the_same_exit_status(tmp_path):
    before = save(tmp_path / "a", called_run(1) + made_up_run(1, model="old"))
    after = save(tmp_path / "b", called_run(2, call_ms=2.2, fields={"driver": "590"}))
    done = cli("compare", before, after, "--json", "--allow-missing", "--threshold", "50")
    record = json.loads(done.stdout)
    (host,) = record["hosts"]

    assert (done.returncode, record["passed"], record["regressions"]) == (1, False, ["slower"])
    assert [len(host[key]) for key in ("models", "kernels", "not_compared")] == [2, 40, 3]
    slower = {"column": "call_ms", "verdict": "slower", "a": 1.1, "b": 2.2, "ratio": 2}
    assert slower.items() <= host["calls"][0].items()
    assert host["changed_fields"] == {"driver": [{"a": "580", "b": "590"}]}


def test_markdown_leads_with_the_verdict_and_keeps_a_reason_as_text(compared):
    rejected = Row("fc", "cuda", "k3", "crashed", "a | b <img src=x>")
    after = edited(made_up_run(2), lambda _: rejected, named("k3"))
    status, output = compared(made_up_run(1), after, form="markdown")
    assert (status, output.splitlines()[0]) == (1, "**Regression: B fails where A worked.**")
    assert r"| crashed in B: a \| b \<img src=x\> |" in output


@pytest.mark.parametrize("threshold", [-1, float("nan"), float("inf")])
def test_a_threshold_that_is_no_percentage_is_refused(threshold):
    with pytest.raises(ConfigError, match="percentage"):
        Gate(threshold)


@pytest.mark.slow
def test_the_example_gate_fails_a_change_that_drops_a_batch(tmp_path):
    def configure(*batches):
        model = {"source": "tiny.safetensors", "image_size": 16}
        config = tiny_config(tmp_path, models=[model], batches=batches)
        (tmp_path / "tunebench.json").write_text(json.dumps(config))

    configure(1, 2)
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m base"):
        assert run("git", *command.split(), cwd=tmp_path).returncode == 0
    configure(1)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = run(ROOT / "examples/ci/gate.sh", "HEAD", "tunebench.json", cwd=tmp_path, PATH=path)
    assert (done.returncode, done.stdout[:16]) == (1, "**Regression: B "), done.stderr
    assert "lacks work that A has" in done.stdout
    assert len(run("git", "worktree", "list", cwd=tmp_path).stdout.splitlines()) == 1
