"""Finding a plan, and loading one whose world has changed."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from support import ROOT
from support.doubles.machine import FakeMachine
from support.tiny import images, run, tune, write_tiny

import tunebench
from tunebench import PlanWarning
from tunebench.errors import FormatVersionError, PlanError
from tunebench.files import write_json


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    tune(folder, "--output", "plan.json", batches=[2])
    return folder


@pytest.fixture
def edited(tuned, tmp_path):
    """Loads the tuned model under its plan, as changed by a function."""

    def load(change, **options):
        plan = json.loads((tuned / "plan.json").read_text())
        change(plan)
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        return tunebench.load(tuned / "tiny.safetensors", tmp_path / "plan.json", **options)

    return load


@pytest.mark.parametrize("place", ["plan.json", ".", "results", "results/*/"])
def test_a_plan_is_found_in_a_file_or_any_folder_that_holds_it(tuned, place):
    found = next(tuned.glob(place)) if "*" in place else tuned / place
    assert tunebench.load(tuned / "tiny.safetensors", found).tuned_batches == (2,)


def test_of_several_hosts_it_takes_the_one_that_it_runs_on_whatever_the_label(tuned, tmp_path):
    plan = json.loads((tuned / "plan.json").read_text())
    for batch, cpu in ((3, plan["host"]["cpu"]), (5, "Another CPU")):
        entry = plan["entries"][0] | {"batch": batch, "run_id": f"3000000{batch}"}
        host = plan["host"] | {"name": f"host{batch}", "cpu": cpu, "label": "rack"}
        write_json(
            tmp_path / f"host{batch}/tuned/tiny.json", plan | {"host": host, "entries": [entry]}
        )
    assert tunebench.load(tuned / "tiny.safetensors", tmp_path).tuned_batches == (3,)


def test_a_floor_that_no_plan_meets_is_not_passed_in_silence(edited):
    def add_a_floor(plan):
        plan["budget"] = {"min_agreement": 0.99}

    with pytest.warns(tunebench.PlanWarning, match="No plan for tiny is known to meet its budget"):
        edited(add_a_floor)
    with pytest.raises(PlanError, match="is known to meet its budget"):
        edited(add_a_floor, strict=True)
    assert edited(add_a_floor, strict=True, math="fp32").tuned_batches == (2,)


def test_mixed_steps_run_where_there_are_any_and_fp32_at_the_other_sizes(edited):
    def add_a_mix(plan):
        (entry,) = plan["entries"]
        plan["mixed"] = [entry | {"batch": 4, "math": "tf32", "choice": "mixed"}]
        plan["recommended"] = {"batch": 4, "math": "mixed", "why": "", "sizes": {"4": "mixed"}}

    assert edited(add_a_mix).tuned_batches == (4,)
    assert edited(add_a_mix, math="mixed").tuned_batches == (2, 4)
    assert edited(add_a_mix, math="fp32").tuned_batches == (2,)
    with pytest.raises(PlanError, match="has no mixed steps"):
        edited(lambda plan: None, math="mixed")


def test_a_plan_is_found_without_a_path(tuned, tmp_path, monkeypatch):
    weights = tuned / "tiny.safetensors"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("TUNEBENCH_PLAN", str(tuned / "results"))
    assert tunebench.load(weights).tuned_batches == (2,)
    assert tunebench.load(weights, backend="cpu").tuned_batches == ()

    monkeypatch.delenv("TUNEBENCH_PLAN")
    (tmp_path / "tunebench/plans").mkdir(parents=True)
    shutil.copy(tuned / "plan.json", tmp_path / "tunebench/plans")
    script = (
        "import sys, tunebench; print(*(tunebench.load(each).tuned_batches for each in "
        "sys.argv[1:]))"
    )
    done = run(sys.executable, "-c", script, weights, "builtin://resnet18", CUDA_VISIBLE_DEVICES="")
    assert done.stdout.strip() == "(2,) ()", done.stderr


def test_fresh_processes_run_the_same_candidates_with_identical_output(tuned):
    script = """
import sys, tunebench
from support import tiny
model = tunebench.load(sys.argv[1], sys.argv[2])
print(model.candidates(2), model(tiny.images(2)).tobytes().hex())
"""
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    first, second = (
        run(sys.executable, "-c", script, tuned / "tiny.safetensors", tuned, PYTHONPATH=path)
        for _ in "12"
    )
    assert (first.returncode, first.stdout) == (0, second.stdout)


@pytest.mark.parametrize("field", ["numpy", "cpu_kernels", "device", "weights"])
def test_a_changed_field_is_named_in_a_warning_or_refused_if_strict(edited, field):
    def change(plan):
        plan["entries"][0]["fingerprint"][field] = "older"

    with pytest.warns(PlanWarning, match=f"{field} changed from older to"):
        assert edited(change).tuned_batches == (2,)
    with pytest.raises(PlanError, match=f"{field} changed"):
        edited(change, strict=True)


def test_a_candidate_that_is_gone_runs_on_its_default(tuned, edited):
    def change(plan):
        plan["entries"][0]["steps"][-1]["candidate"] = "retired"

    with pytest.warns(PlanWarning, match="retired at fc"):
        model = edited(change)
    assert model.candidates(2)["fc"] == "cpu:plain"
    assert np.allclose(model(images(2)), edited(lambda plan: None)(images(2)), atol=1e-5)
    with pytest.raises(PlanError, match="retired at fc"):
        edited(change, strict=True)


def test_a_plan_for_another_model_or_gpu_is_refused(tuned, edited, tmp_path):
    with pytest.raises(PlanError, match="only for another model: tiny"):
        tunebench.load(write_tiny(tmp_path / "wider.safetensors", classes=11), tuned / "results")
    with pytest.raises(PlanError, match="one of that name with other layers or shapes"):
        tunebench.load(write_tiny(tmp_path / "tiny.safetensors", classes=11), tuned / "results")
    with pytest.raises(PlanError, match=r"with id 'other'\. Choose from tiny"):
        edited(lambda plan: None, id="other")
    gpu = {"name": "NVIDIA Imaginary", "capability": 90, "multiprocessors": 1, "memory_gib": 1}
    with pytest.raises(PlanError, match=r"on another device \(NVIDIA Imaginary\)"):
        edited(lambda plan: plan["host"].update(gpu=gpu))


def test_two_plans_for_one_model_are_told_apart_by_id(tuned, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(
            (tuned / "plan.json").read_text().replace('"tiny"', f'"{name}"')
        )
    with pytest.raises(PlanError, match="Pass id= as one of a, b"):
        tunebench.load(tuned / "tiny.safetensors", tmp_path)
    assert tunebench.load(tuned / "tiny.safetensors", tmp_path, id="b").tuned_batches == (2,)


def test_a_newer_damaged_or_absent_plan_is_refused_clearly(tuned, edited):
    with pytest.raises(FormatVersionError, match="format version 4"):
        edited(lambda plan: plan.update(format_version=4, entries="reorganised"))
    with pytest.raises(PlanError, match=r"is not a plan.*entries"):
        edited(lambda plan: plan.pop("entries"))
    with pytest.raises(PlanError, match="~no-such-user"):
        tunebench.load(tuned / "tiny.safetensors", "~no-such-user/plan.json")
    with pytest.raises(PlanError, match="No such file"):
        tunebench.load(tuned / "tiny.safetensors", tuned / "absent")


def test_a_gpu_host_with_plans_only_for_other_gpus_does_not_slip_onto_the_cpu(
    tuned, tmp_path, monkeypatch
):
    plan = json.loads((tuned / "plan.json").read_text())
    shutil.copy(tuned / "plan.json", tmp_path / "cpu.json")
    plan["host"]["gpu"] = {
        "name": "NVIDIA Other",
        "capability": 80,
        "multiprocessors": 1,
        "memory_gib": 1,
    }
    (tmp_path / "gpu.json").write_text(json.dumps(plan))
    (tmp_path / "unrelated.json").write_text('{"format_version": 3}')
    FakeMachine().install(monkeypatch)

    with pytest.raises(PlanError, match=r"NVIDIA Other.*this is NVIDIA H100"):
        tunebench.load(tuned / "tiny.safetensors", tmp_path)
    assert tunebench.load(tuned / "tiny.safetensors", tmp_path, backend="cpu").tuned_batches == (2,)


@pytest.mark.slow
def test_an_output_that_ends_in_a_slash_is_a_folder(tuned):
    tune(tuned, "--output", "exported/", batches=[2])
    assert (tuned / "exported/tiny.json").read_bytes() == (tuned / "plan.json").read_bytes()


def test_stray_files_and_the_broken_plans_of_others_block_nothing(tuned, tmp_path, monkeypatch):
    results = shutil.copytree(tuned / "results", tmp_path / "tunebench/plans")
    (own,) = results.glob("*/tuned/tiny.json")
    own.with_name("._tiny.json").write_bytes(b"\0\5\26\7")
    own.with_name("other.json").write_bytes(own.read_bytes()[:500])
    own.with_name("newer.json").write_text('{"format_version": 99}')
    write_json(results / "another-host/tuned/tiny.json", [])
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr("tunebench.runtime.loading.usable_cards", lambda device: [])
    for place in (results, None):
        assert tunebench.load(tuned / "tiny.safetensors", place).tuned_batches == (2,)

    shutil.copy(own, results / "older.json")
    own.write_bytes(own.read_bytes()[:500])
    for place in (results, None):
        with pytest.raises(PlanError, match=r"tuned/tiny\.json is not a plan"):
            tunebench.load(tuned / "tiny.safetensors", place)


def test_a_plan_for_the_same_files_opens_though_they_are_now_split_otherwise(edited):
    def change(plan):
        plan["model"]["structure"] = plan["entries"][0]["fingerprint"]["model"] = "older"

    with pytest.warns(PlanWarning, match="model changed from older"):
        assert edited(change).tuned_batches == (2,)
    with pytest.raises(PlanError, match="model changed"):
        edited(change, strict=True)
