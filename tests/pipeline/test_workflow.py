"""The real DAG on the CPU, as users start it."""

import json
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from onnx import TensorProto, helper
from support import ROOT
from support.resources import busy_cores
from support.tiny import (
    cli,
    full_report,
    images,
    pasted,
    plan_run,
    run,
    timings,
    tiny_config,
    tune,
    write_config,
    write_tiny,
)

import tunebench
from tunebench.cli.compare import print_comparison
from tunebench.errors import ConfigError
from tunebench.pipeline.scheduling.model_jobs import model_jobs
from tunebench.pipeline.scheduling.recording import record_requests
from tunebench.store.folder import Store
from tunebench.store.gate import Gate
from tunebench.store.records import read_ceilings

CONTRACT = {
    *("format_version", "run_id", "host", "model", "boundary", "workload", "batch", "math"),
    *("backend", "device", "backend_active", "device_active", "candidate", "status", "reason"),
    *("median_ms", "ci_low_ms", "ci_high_ms", "rel_error"),
}


def snakemake(folder, *arguments, **environment):
    command = sys.executable, "-m", "snakemake", "--cores", "1", "tune", "--directory", folder
    return run(
        *command, "--configfile", folder / "tunebench.json", *arguments, cwd=ROOT, **environment
    )


def write_unsupported(path):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 3])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n"])
    graph = helper.make_graph([helper.make_node("Det", ["x"], ["y"])], "odd", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path


def contents(folder, *patterns):
    return {
        path: path.read_bytes()
        for pattern in patterns
        for path in folder.glob(f"results/{pattern}")
    }


SHARDS, PUBLISHED = (
    ["*/shards/**/*.parquet"],
    ["RESULTS.md", "*/report.md", "*/tuned/*", "*/timings.parquet"],
)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("première fois")
    write_config(folder, backends="auto", batches=[1, 2], threads=2, ceilings=True)
    done = snakemake(folder, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    return folder, done


@pytest.fixture
def tuned(first_run, tmp_path):
    shutil.copytree(first_run[0] / "results", tmp_path / "results")
    return tmp_path


USUAL = {"batches": [1, 2], "threads": 2}


def test_without_a_gpu_it_says_so_and_ends_with_a_table_a_plan_and_a_report(first_run):
    folder, done = first_run
    (host,) = (path.parent for path in folder.glob("results/*/host.json"))

    assert "No usable GPU, so tuning the cpu backend" in done.stdout
    assert "tiny cpu batch 2 fp32:" in done.stdout
    assert any(
        line.split()[:4] == ["fc", "2", "fp32", "cpu"] and "*" in line
        for line in full_report(folder).splitlines()
    )
    assert "What to deploy" in done.stdout and "median ms" not in done.stdout
    assert " s left)" in done.stdout
    assert [model.tuned_batches for model in pasted(done.stdout)] == [(1, 2)]
    assert f"Plan: {host / 'tuned/tiny.json'}" in done.stdout
    assert "| tiny | 2 | fp32 |" in (host / "report.md").read_text()
    assert f"({host.name}/report.md)" in (folder / "results/RESULTS.md").read_text()
    assert not any(
        str(folder).encode() in content for content in contents(folder, "**/*.*").values()
    )


def test_shards_and_timings_keep_the_contract(first_run):
    folder, _ = first_run
    shards, rows = pl.read_parquet(list(contents(folder, *SHARDS))), timings(folder)

    assert CONTRACT | {"samples_ms"} <= set(shards.columns)
    assert CONTRACT | {"selected"} <= set(rows.columns)
    assert shards["median_ms"].equals(shards["samples_ms"].list.median(), check_names=False)
    assert (set(rows["backend_active"]), set(rows["device_active"])) == ({"cpu", "plan"}, {"cpu"})
    assert (set(rows["threads"]), set(rows["sm_clock_mhz"])) == ({2}, {None})
    assert set(rows.group_by("batch", "boundary").agg(pl.col("selected").sum())["selected"]) == {1}
    assert set(rows.filter(boundary="model")["candidate"]) == {"default", "tuned"}


def test_the_plan_runs_what_was_selected(first_run):
    folder, _ = first_run
    model = tunebench.load(folder / "tiny.safetensors", folder / "results", strict=True)
    selected = timings(folder).filter(pl.col("boundary") != "model", selected=True, batch=2)

    assert model.candidates(2) == {
        name: f"cpu:{each}" for name, each in selected["boundary", "candidate"].rows()
    }
    assert model.tuned_batches == (1, 2)
    assert np.allclose(
        model(images(5)),
        tunebench.load(folder / "tiny.safetensors", backend="cpu")(images(5)),
        atol=1e-5,
    )


def test_the_kept_plan_is_timed_end_to_end_and_the_hosts_ceilings_are_measured(first_run):
    folder, _ = first_run
    for row in timings(folder).filter(boundary="model", selected=True).iter_rows(named=True):
        assert row["end_to_end_p95_ms"] >= row["end_to_end_ms"] > row["cpu_ms"] > 0
        assert row["call_ms"] == row["end_to_end_ms"]
        assert (row["gpu_ms"], row["joules_per_item"]) == (0, None)
    store = Store(folder / "results")
    ceilings = read_ceilings(store, *store.hosts())
    assert (ceilings.gib_per_s > 0, list(ceilings.tflop_per_s)) == (True, ["fp32"])


@pytest.mark.slow
def test_a_budget_measures_nothing_again_and_decides_what_load_runs(tuned):
    before = contents(tuned, *SHARDS)
    for budget, batches in (({"max_memory_mib": 1e-3}, (1, 2)), ({"objective": "latency"}, None)):
        done = tune(tuned, batches=[1, 2], threads=2, **budget)
        (path,) = tuned.glob("results/*/tuned/tiny.json")
        advice = json.loads(path.read_text())["recommended"]
        assert ("Nothing fits" in done.stdout) == (advice is None) == bool(batches)
        model = tunebench.load(tuned / "tiny.safetensors", tuned / "results")
        assert model.tuned_batches == (batches or (1, 2)[: advice["batch"]])
    assert contents(tuned, *SHARDS) == before


def test_a_second_run_does_nothing(first_run):
    folder, _ = first_run
    before = contents(folder, *SHARDS, *PUBLISHED)
    done = snakemake(folder, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, contents(folder, *SHARDS, *PUBLISHED)) == (0, before)
    assert "Up to date" in done.stdout
    assert "Nothing to be done" in done.stdout + done.stderr


def test_snakemakes_dry_run_lists_the_due_jobs_and_writes_nothing(tmp_path):
    write_config(tmp_path, batches=[1, 2, 3])
    done = snakemake(tmp_path, "--dry-run")
    assert ["measure", "3"] in [line.split() for line in (done.stdout + done.stderr).splitlines()]
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_a_narrowed_run_adds_to_the_record_and_exports_the_plan(tuned):
    before = contents(tuned, *SHARDS)
    done = tune(tuned, "--batch", 2, "--remeasure", "--output", "out/plan.json", **USUAL)
    after = contents(tuned, *SHARDS)

    assert before.items() < after.items()
    assert {path.parent.name for path in after.keys() - before.keys()} == {"b2-fp32"}
    assert f"Plan: {tuned / 'out/plan.json'}" in done.stdout
    assert tunebench.load(tuned / "tiny.safetensors", tuned / "out/plan.json").tuned_batches == (
        1,
        2,
    )


@pytest.mark.slow
def test_a_dry_run_measures_and_prints_but_leaves_no_file(tmp_path):
    done = tune(tmp_path, "--dry-run", "--output", "plan.json")
    assert "median ms" in done.stdout and "tunebench.load" not in done.stdout
    assert {path.name for path in tmp_path.iterdir()} == {
        "config.json",
        "tiny.safetensors",
        "tunebench.json",
    }


@pytest.mark.slow
def test_when_every_job_is_skipped_it_exits_with_1_and_publishes_nothing(tuned):
    before = contents(tuned, *PUBLISHED)
    done = cli("tune", "--config", write_config(tuned, **USUAL), "--fit-host", "--batch", 10**9)
    assert (done.returncode, contents(tuned, *PUBLISHED)) == (1, before)
    assert "Every job was skipped or failed" in done.stderr
    assert "total RAM allows" in done.stderr


@pytest.mark.slow
def test_a_batch_that_does_not_fit_gets_a_row_and_the_sweep_goes_on(tuned):
    config = write_config(tuned, batches=[3, 10**12], threads=2)
    for _ in range(2):  # The second run tries only that batch again.
        done = cli("tune", "--config", config)
        assert (done.returncode, f"tiny at batch {10**12} in fp32" in done.stderr) == (3, True)
    (row,) = timings(tuned).filter(batch=10**12).iter_rows(named=True)
    assert (row["status"], row["median_ms"]) == ("out_of_memory", None)
    assert "Use a smaller batch" in next(tuned.glob("results/*/report.md")).read_text()
    assert tunebench.load(tuned / "tiny.safetensors", tuned / "results").tuned_batches == (1, 2, 3)


@pytest.mark.slow
def test_what_fit_host_skips_is_no_gap(tuned):
    assert "total RAM allows" in tune(tuned, "--fit-host", batches=[3, 10**9], threads=2).stdout


@pytest.mark.parametrize("targets", [[], [{"name": "a", "cpus": 2, "backends": ["cpu"]}]])
@pytest.mark.slow
def test_a_model_with_no_plan_fails_the_run_once_the_others_are_published(tuned, targets):
    (plan,) = tuned.glob("results/*/tuned/tiny.json")
    plan.unlink()
    odd = {"id": "odd", "source": str(write_unsupported(tuned / "odd.onnx"))}
    config = write_config(
        tuned, models=[*tiny_config(tuned)["models"], odd], targets=targets, **USUAL
    )
    first = snakemake(tuned)
    assert (first.returncode, plan.exists()) == (1, True), first.stderr
    second = cli("tune", "--config", config)
    assert second.returncode == 3
    for done in (first, second):
        assert re.search(r"no plan for:\n  odd: .*Det", done.stderr)


def test_a_model_that_can_no_longer_be_planned_fails_a_comparison(tuned):
    (before,) = set(timings(tuned)["run_id"])
    odd = {"id": "tiny", "source": str(write_unsupported(tuned / "odd.onnx"))}
    other = tiny_config(tuned)["models"][0] | {"id": "other"}
    run = plan_run(tiny_config(tuned, models=[odd, other], **USUAL), None).run
    record_requests(run, model_jobs(run.model("tiny"), run))
    assert (
        print_comparison(
            f"{run.store.root}@{before}", str(run.store.root), Gate(allow_missing=True)
        )
        == 1
    )


def test_another_file_of_the_same_name_needs_an_id_and_a_retrained_or_moved_one_does_not(
    first_run, tuned, capsys
):
    def due(source, **settings):
        model = {"source": str(source), "image_size": 32}
        return plan_run(tiny_config(tuned, models=[model], **USUAL, **settings), None).due

    (tuned / "b").mkdir()
    namesake = tuned / "b/tiny.safetensors"
    assert not due(write_tiny(namesake))
    assert due(write_tiny(tuned / "tiny.safetensors", seed=1))  # It moved with the results.
    assert "replaced" not in capsys.readouterr().out
    for change in ({"seed": 1}, {"classes": 11}):
        with pytest.raises(ConfigError, match=r"The id tiny is taken.*--id NAME.*--id tiny"):
            due(write_tiny(namesake, **change))
    assert due(namesake, id="tiny")
    assert "for tiny.safetensors, and will be replaced" in capsys.readouterr().out

    (plan,) = first_run[0].glob("results/*/tuned/tiny.json")
    shutil.copy(plan, tuned / "b")
    with pytest.raises(ConfigError, match=r"taken in .*b/tiny\.json"):
        due(tuned / "tiny.safetensors", results=str(tuned / "fresh"), output=str(tuned / "b"))


def test_results_that_do_not_say_where_a_model_was_are_replaced_only_when_asked(tuned):
    for path in contents(tuned, *SHARDS):
        pl.read_parquet(path).drop("path_hashes").write_parquet(path)
    named, unnamed = (tiny_config(tuned, **USUAL) for _ in range(2))
    del unnamed["models"][0]["id"]
    assert not plan_run(unnamed, None).due
    write_tiny(tuned / "tiny.safetensors", seed=1)
    with pytest.raises(ConfigError, match="--id tiny"):
        plan_run(unnamed, None)
    assert plan_run(named, None).due


@pytest.mark.slow
def test_after_the_clock_is_set_back_new_measurements_win(tuned):
    store, ahead = Store(tuned / "results"), "20991231-235959-999999"
    for job in store.jobs(*store.hosts()):
        old = store.history(job).good
        store.add(replace(old, header=replace(old.header, run_id=ahead)))
    tune(tuned, "--remeasure", batches=[1], threads=2)
    (run_id,) = set(timings(tuned).filter(batch=1)["run_id"])
    assert run_id > ahead


@pytest.mark.slow
def test_a_tune_keeps_the_stored_budget_and_makes_damaged_files_again(tuned):
    tune(tuned, objective="latency", **USUAL)
    names = "host.json", "requested/*", "budgets/*", "timings.parquet"
    intact = contents(tuned, "*/tuned/*", *(f"*/{name}" for name in names))
    for path in contents(tuned, "*/ceilings.json", *(f"*/{name}" for name in names)):
        path.write_bytes(path.read_bytes()[:30])
    assert "tiny keeps the budget" in tune(tuned, ceilings=True, **USUAL).stdout
    assert {path: path.read_bytes() for path in intact} == intact
    store = Store(tuned / "results")
    assert read_ceilings(store, *store.hosts())

    (budget,), (plan,) = contents(tuned, "*/budgets/*"), contents(tuned, "*/tuned/*")
    assert json.loads(plan.read_text())["recommended"]
    budget.unlink()
    tune(tuned, **USUAL)
    assert json.loads(plan.read_text())["recommended"] is None


@pytest.mark.slow
def test_a_profile_that_is_absent_or_lacks_its_executor_is_a_bad_request(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/profile.yaml").write_text("executor: imaginary")
    for profile, advice in {"nope": "slurm, workstation", "mine": "plugin-imaginary`"}.items():
        done = cli("tune", "--config", write_config(tmp_path), "--profile", profile, cwd=tmp_path)
        assert (done.returncode, advice in done.stderr) == (2, True), done.stderr


def test_on_a_busy_machine_it_says_what_to_pass(tmp_path):
    with busy_cores(niceness=19):  # They fill the cores, and yet slow nothing.
        done = cli("tune", "--config", write_config(tmp_path, max_load=0.3, max_wait=0))
    assert done.returncode == 1
    assert "--max-load 0" in done.stderr
    assert not contents(tmp_path, *SHARDS, *PUBLISHED)


def test_absent_weights_stop_the_run_before_any_job_unless_they_may_be_skipped(tuned):
    models = [
        *json.loads(write_config(tuned).read_text())["models"],
        {"id": "gone", "source": "gone.safetensors"},
    ]
    done = cli("tune", "--config", write_config(tuned, models=models, batches=[5]))
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "gone.safetensors does not exist" in done.stderr
    assert not contents(tuned, "*/shards/*/*/b5-*/*")
    assert "Skipping gone" in tune(tuned, "--skip-missing", models=models, **USUAL).stdout


@pytest.mark.slow
def test_a_tuned_model_that_is_skipped_as_absent_fails_a_comparison(tuned):
    before = shutil.copytree(tuned / "results", tuned / "before")
    models = [{"id": "tiny", "source": "gone"}, {"id": "other", "source": "tiny.safetensors"}]
    tune(tuned, "--skip-missing", models=models)
    assert print_comparison(str(before), str(tuned / "results"), Gate()) == 1
    assert print_comparison(str(before), str(tuned / "results"), Gate(allow_missing=True)) == 0


@pytest.mark.slow
def test_without_a_network_it_says_how_to_go_on(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    done = cli(
        "tune", "--id", "resnet18", "--backend", "cpu", "--max-load", 0, cwd=tmp_path, **offline
    )
    assert done.returncode == 2
    assert "Cannot download hf://timm/resnet18.a1_in1k" in done.stderr
    assert "builtin://resnet18" in done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    skipping = cli(
        "tune",
        "hf://a/b",
        "--skip-missing",
        "--backend",
        "cpu",
        "--max-load",
        0,
        cwd=tmp_path,
        **offline,
    )
    assert (skipping.returncode, contents(tmp_path, *PUBLISHED)) == (1, {})


def test_snakemake_names_a_bad_key_without_a_traceback(tmp_path):
    write_config(tmp_path, batchs=[1])
    done = snakemake(tmp_path)
    assert (done.returncode, done.stderr.strip().splitlines()[-1]) == (
        2,
        "Error: Unknown config key 'batchs'. Did you mean 'batches'?",
    )


def test_report_rebuilds_everything_from_the_shards(tuned):
    before = contents(tuned, *PUBLISHED)
    for path in before:
        path.unlink()
    assert cli("report", cwd=tuned).returncode == 0
    assert contents(tuned, *PUBLISHED) == before
    assert cli("report", "--results", tuned / "nowhere").returncode == 2


def test_inspect_lists_boundaries_shapes_flops_and_bytes(tmp_path):
    done = cli("inspect", write_tiny(tmp_path / "model.safetensors"), "--batch", 2)
    assert ["fc", "Linear", "2x8", "2x10", "320", "504"] in [
        line.split() for line in done.stdout.splitlines()
    ]


def test_doctor_tells_an_absent_gpu_from_a_broken_one():
    done = cli("doctor", CUDA_VISIBLE_DEVICES="")
    states = {line[:15].strip(): line[15:].split()[0] for line in done.stdout.splitlines()[3:]}
    assert (done.returncode, states["backend cpu"], states["driver"], states["backend cuda"]) == (
        0,
        "ok",
        "absent",
        "absent",
    )


def test_the_store_of_a_run_passes_its_own_checks(first_run):
    store = Store(first_run[0] / "results")
    assert [
        (job.backend, job.batch) for job in store.jobs(*store.hosts()) if store.history(job).good
    ] == [("cpu", 1), ("cpu", 2), ("plan", 1), ("plan", 2)]
