"""A tune in 8 bits on the CPU, which simulates them: its plans, budgets, reports and packs."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.doubles.machine import FakeMachine
from support.doubles.records import JOB, shard, timed, whole
from support.eight_bit import distance, resnet_entry, write_bert, write_qdq, write_resnet
from support.encoders import padded_text
from support.packs import A100, pack, write_plan
from support.tiny import full_report, images, plan_run, timings, tiny_config, tune, write_tiny
from support.tiny_decoder import write_decoder

import tunebench
from tunebench.api.one_model import tune_and_load
from tunebench.config.settings import Budget
from tunebench.errors import ConfigError, PlanError, PlanWarning
from tunebench.files import write_json
from tunebench.measure.supervisor import HeldDevice, supervise
from tunebench.pipeline.jobs.context import in_job_context
from tunebench.pipeline.jobs.preparation import JobSpec
from tunebench.pipeline.scheduling.eight_bit import BORROWS_STEPS
from tunebench.pipeline.scheduling.gaps import foreseen_gaps
from tunebench.pipeline.scheduling.model_jobs import model_jobs
from tunebench.pipeline.steps.mix import mix
from tunebench.plan.file import Plan, Recommended, by_boundary
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.rows import MIXED_BACKEND, MIXED_MATH, PLAN_BACKEND, Job
from tunebench.tuning.recommendation import Option, options_of, recommend

SETTINGS = {"math": ["fp32", "int8"], "batches": [2]}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    tune(folder, models=[resnet_entry(folder)], **SETTINGS)
    return folder


def plan_path(folder):
    (path,) = folder.glob("results/*/tuned/tiny.json")
    return path


def load(folder, plan=None, **options):
    return tunebench.load(folder / "wide.safetensors", plan or plan_path(folder), **options)


@pytest.mark.slow
def test_8_bits_run_only_when_asked(tuned, tmp_path):
    unasked, asked = load(tuned, strict=True), load(tuned, math="int8", strict=True)
    assert (unasked.math, asked.math, asked.tuned_batches) == ("fp32", "int8", (2,))
    assert 1e-3 < distance(asked(images(5)), unasked(images(5))) < 0.02

    plan = Plan.read(plan_path(tuned))
    write_json(alone := tmp_path / "tiny.json", replace(plan, entries=plan.entries[1:]))
    with pytest.raises(PlanError, match="has only int8, and 8 bits run only when asked"):
        load(tuned, alone)
    with pytest.raises(PlanError, match="has no scales for fp8"):
        load(tuned, math="fp8")
    with pytest.raises(PlanError, match="needs the scales of a plan"):
        tunebench.load(tuned / "wide.safetensors", backend="cpu", math="int8")


@pytest.mark.slow
def test_quality_is_of_the_samples_that_calibration_did_not_see(tuned):
    rows = timings(tuned)
    assert set(rows["status"]) == {"ok"}
    kept = rows.filter(boundary="model", selected=True)
    assert dict(kept.select("math", "sample_count").rows()) == {"fp32": 24, "int8": 12}
    assert 1e-3 < kept.filter(math="int8")["sample_error"].item() < 0.02
    assert rows.filter(math="int8", job_backend="cpu")["rel_error"].max() < 1e-3
    page = (plan_path(tuned).parents[1] / "report.html").read_text()
    assert "5 in fp16, 7 in int8" in page
    assert "channels_last, conv1, maxpool, avgpool, fc" in page
    assert "int8" in full_report(tuned)


@pytest.mark.slow
def test_only_what_holds_8_bits_is_of_format_3(tuned):
    assert json.loads(plan_path(tuned).read_text())["format_version"] == 3
    versions = timings(tuned).select("math", "format_version").unique().rows()
    assert dict(versions) == {"fp32": 1, "int8": 3}


@pytest.mark.slow
def test_scales_belong_to_their_weights(tuned, tmp_path):
    write_resnet(tmp_path, seed=1)
    with pytest.raises(PlanError, match="calibrated for other weights"):
        load(tmp_path, plan_path(tuned), math="int8")


@pytest.mark.slow
def test_a_pack_takes_no_scales_of_other_weights(tuned, tmp_path):
    source, results = write_resnet(tmp_path, seed=1), tmp_path / "results"
    shutil.copytree(tuned / "results", results)
    with pytest.warns(PlanWarning), pytest.raises(PlanError, match="calibrated for other weights"):
        pack(source, results, id="tiny")


def test_scales_of_earlier_weights_are_not_recommended(tmp_path):
    store = Store(tmp_path)

    def best_after(math, ms, weights):
        job = replace(JOB, backend=PLAN_BACKEND, math=math)
        rows = [whole(name, ms, "plain", rel_error=0.01) for name in ("default", "tuned")]
        store.add(shard(rows, job, {"model": "0123", "weights": weights}))
        options = list(options_of(CurrentView(store, JOB.host), "tiny"))
        return recommend(options, Budget(max_error=0.05)).best.math

    assert best_after("int8", 1, "first") == best_after("fp16", 2, "first") == "int8"
    assert best_after("fp16", 2, "retrained") == "fp16"
    assert best_after("int8", 1, "retrained") == "int8"


@pytest.mark.slow
def test_other_sizes_borrow_8_bit_steps_and_say_so_only_if_a_budget_chose_them(tuned, tmp_path):
    plan = Plan.read(plan_path(tuned))
    other = Plan.read(write_plan(tuned / "wide.safetensors", tmp_path, ["40x40"]))
    plan = replace(plan, other_workloads=(other,))
    write_json(both := tmp_path / "both.json", plan)
    x = images(2, 40)
    borrowed = load(tuned, both, math="int8", strict=True)(x)
    assert distance(borrowed, load(tuned, math="int8")(x)) < 1e-6

    write_json(both, replace(plan, recommended=Recommended(2, "int8", "", {2: "int8"})))
    with pytest.raises(PlanError, match="is known to meet its budget, so it would run in int8"):
        load(tuned, both, strict=True)


@pytest.mark.slow
def test_8_bits_still_run_where_no_tuned_batch_fits(tuned):
    small = load(tuned, math="int8", batch_bytes=60_000)
    assert not small.tuned_batches
    assert distance(small(images(3)), load(tuned, math="int8")(images(3))) < 1e-6


@pytest.mark.slow
def test_a_tune_from_python_loads_the_8_bits_that_it_named(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("tunebench.api.one_model.run_workflow", lambda *_, **__: None)
    config = tiny_config(tuned, models=[resnet_entry(tuned)], math=["int8"])
    assert tune_and_load(config | {"max_latency_ms": 50}, None).math == "int8"
    assert tune_and_load(config | {"max_error": 1e-4}, None).math == "fp32"


@pytest.mark.slow
def test_a_pack_gives_the_very_bits_that_its_source_does(tuned, tmp_path):
    results = shutil.copytree(tuned / "results", tmp_path / "results")
    packed = tunebench.load(pack(tuned / "wide.safetensors", results, id="tiny", math="int8"))
    assert packed.math == "int8"
    np.testing.assert_array_equal(packed(images(3)), load(tuned, math="int8")(images(3)))


def as_if_on_a_gpu(entry):
    """The simulation is slower than fp32, so the search would find nothing to gain."""
    ms = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0}
    return replace(entry, steps=tuple(replace(x, median_ms=ms[x.math]) for x in entry.steps))


def mixed_rows(config, entries):
    run = plan_run(config, None).run
    job = Job(run.local_hosts[0].host.name, "tiny", MIXED_BACKEND, 2, MIXED_MATH)
    work = partial(in_job_context, partial(mix, entries), JobSpec(run, job, run.model("tiny")))
    return {row.candidate: row for row in supervise(work, partial(HeldDevice, None), 60)}


@pytest.mark.slow
def test_the_mixed_search_takes_samples_with_token_types(tmp_path):
    source, text = write_bert(tmp_path / "bert"), padded_text(4, 8)
    save_file(text | {"token_type_ids": text["attention_mask"]}, file := tmp_path / "t.safetensors")
    model = {"id": "tiny", "source": str(source), "sequence_length": 8, "samples": str(file)}
    (entry,) = Plan.read(write_plan(source, tmp_path / "made up", ["8 tokens"])).entries
    config = tiny_config(tmp_path, models=[model], max_error=0.01, **SETTINGS)
    assert mixed_rows(config, [as_if_on_a_gpu(entry)])["fp32"].sample_error < 1e-5


@pytest.mark.slow
def test_a_mixed_plan_keeps_enough_layers_out_of_8_bits(tuned):
    kept = timings(tuned).filter(boundary="model", selected=True, math="int8")
    limit = 0.7 * kept["sample_error"].item()
    config = tiny_config(tuned, models=[resnet_entry(tuned)], max_error=limit, **SETTINGS)
    rows = mixed_rows(config, list(map(as_if_on_a_gpu, Plan.read(plan_path(tuned)).entries)))

    mixed = rows["mixed"]
    assert (mixed.status, mixed.sample_count) == ("ok", 12)
    assert mixed.sample_error < 1.1 * limit < rows["int8"].sample_error
    steps = by_boundary(mixed.plan_steps)
    assert 0 < sum(step.math == "int8" for step in steps.values()) < 7
    assert any("the types that it reads and writes" in step.why for step in steps.values())


def option(math, ms, error):
    return Option(8, math, timed("model", PLAN_BACKEND, "tuned", ms, p95_ms=ms), 1, error)


@pytest.mark.parametrize(
    ("budget", "math"),
    [
        (Budget(), "fp16"),
        (Budget(objective="latency", max_latency_ms=5), "fp16"),
        (Budget(max_error=0.01), "fp16"),
        (Budget(max_error=0.05), "int8"),
    ],
)
def test_8_bits_are_recommended_only_within_a_limit_on_accuracy(budget, math):
    found = recommend([option("fp16", 2, 1e-3), option("int8", 1, 0.02)], budget)
    assert found.best.math == math
    assert ("chosen only under max_error" in found.why) == (not budget.max_error)


def test_8_bits_alone_are_not_recommended_with_no_limit():
    found = recommend([option("int8", 1, 0.02)], Budget())
    assert found.best is None
    assert "chosen only under max_error" in found.why
    assert "math='int8'" in found.why


def why_no_plan(folder, model, math="int8"):
    run = plan_run(tiny_config(folder, models=[model], math=["fp32", math]), None).run
    requests = (x for each in run.models for x in model_jobs(each, run).requests)
    return [x.impossible for x in requests if (x.job.backend, x.job.math) == (PLAN_BACKEND, math)]


def test_without_samples_the_run_is_refused_with_the_way_to_make_some(tmp_path):
    model = resnet_entry(tmp_path)
    with pytest.raises(ConfigError, match=r"has no samples.*\[items, 3, 32, 32\].*numpy.save"):
        why_no_plan(tmp_path, model | {"samples": None})
    np.save(model["samples"], images(1))
    with pytest.raises(ConfigError, match="has one sample"):
        why_no_plan(tmp_path, model)


def test_a_qdq_file_needs_no_samples_for_int8_alone(tmp_path):
    model = {"id": "qdq", "source": str(write_qdq(tmp_path))}
    assert why_no_plan(tmp_path, model) == [None]
    with pytest.raises(ConfigError, match="fp8 needs real inputs"):
        why_no_plan(tmp_path, model, "fp8")


def test_what_cannot_take_8_bits_gets_its_reason(tmp_path):
    narrow = {"source": str(write_tiny(tmp_path / "narrow.safetensors")), "image_size": 32}
    assert "none of its products" in why_no_plan(tmp_path, narrow)[0]
    decoder = {"source": str(write_decoder(tmp_path / "decoder")), "prompt_tokens": [4]}
    assert (
        "a decoder does not run in int8"
        in why_no_plan(tmp_path, decoder | {"generated_tokens": [0]})[0]
    )


def test_a_size_that_the_samples_lack_is_no_gap_and_has_nothing_to_mix(tmp_path, capsys):
    model = resnet_entry(tmp_path) | {"image_size": [32, 40]}
    assert why_no_plan(tmp_path, model) == [None, BORROWS_STEPS]
    assert "tiny@40x40 gets no plan in int8: " in capsys.readouterr().out
    schedule = plan_run(tiny_config(tmp_path, models=[model], max_error=0.05, **SETTINGS), None)
    assert [job.model for job in schedule.due if job.backend == MIXED_BACKEND] == ["tiny@32x32"]
    run = schedule.run
    assert not [gap for each in run.models for gap in foreseen_gaps(run, model_jobs(each, run))]


def test_a_gpu_tunes_the_8_bits_that_are_named_and_that_it_has(tmp_path, monkeypatch, capsys):
    FakeMachine([A100]).install(monkeypatch)
    config = tiny_config(tmp_path, models=[resnet_entry(tmp_path)], backends="auto", max_error=0.1)

    def planned(**settings):
        due = plan_run(config | settings, None).due
        return {job.math for job in due if job.backend == PLAN_BACKEND}

    assert planned() == {"fp32", "tf32", "fp16"}
    assert planned(math=["fp16", "int8", "fp8"]) == {"fp16", "int8"}
    assert "its tensor cores need sm89, and this is sm80" in capsys.readouterr().out
