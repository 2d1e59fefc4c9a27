"""The line that loads a recommendation. The slow tests tune, and then run it."""

import ast
from contextlib import chdir
from dataclasses import replace

import pytest
from support.doubles.records import JOB, shard, timed
from support.reported import WORK, confirmation, steps, write_everything, write_gpu
from support.tiny import IMAGE, cli, images, pasted, tune, write_tiny

from tunebench.config.settings import Budget
from tunebench.files import write_atomically
from tunebench.plan.file import Step
from tunebench.report.answers import answers
from tunebench.report.load_line import UserPaths
from tunebench.report.results import HostResults
from tunebench.store.origin import path_hash
from tunebench.store.records import write_budget

PLAN = "results/some-cpu/tuned/tiny.json"
BEST = replace(JOB, batch=8, math="tf32")


@pytest.fixture
def store(tmp_path):
    return write_everything(tmp_path)


def line_of(store, budget=None, **paths):
    """Its source, its keywords and its notes."""
    (answer,) = answers(HostResults.read(store, JOB.host), UserPaths(**paths), None, budget)
    call = ast.parse(answer.line.code).body[0].value
    keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    return call.args[0].value, keywords, " ".join(answer.line.notes)


def add_peer(store, backend, variant, job=BEST, ms=0.5):
    row = timed("model", backend, variant, ms, device_active="cpu", p95_ms=ms, rel_error=1e-3)
    store.add(shard([row], replace(job, backend=backend), WORK | {"driver": "2"}))


def test_a_local_file_has_its_path_where_that_is_known_and_else_a_note(store):
    source, keywords, notes = line_of(store)
    assert (source, keywords) == ("tiny.safetensors", {"plan": PLAN, "math": "tf32"})
    assert "Put the folder of tiny.safetensors" in notes
    for path in ('/a "b"\\/é.onnx', "/a\nb\x9b\udc80.onnx"):
        assert line_of(store, sources={"tiny": path})[::2] == (path, "")


@pytest.mark.parametrize(
    ("place", "source"),
    [
        ("exports/tiny/b/model.onnx", "results/exports/tiny/b/model.onnx"),
        ("../model.onnx", "model.onnx"),
    ],
)
def test_a_modules_export_and_a_file_beside_the_results_are_found(store, place, source):
    for version in "abc":
        write_atomically(store.root / "exports/tiny" / version / "model.onnx", b"")
    store.add(confirmation(BEST, 2.0, source="model.onnx", path_hashes=[path_hash(place)]))
    assert line_of(store)[::2] == (source, "")


def test_the_math_is_left_to_a_stored_budget_which_also_caps_the_batch(store):
    assert line_of(store, Budget(max_error=1e-4))[1]["math"] == "mixed"
    write_budget(store, JOB.host, JOB.model, Budget(max_latency_ms=1.5))
    assert line_of(store)[1] == {"plan": PLAN}
    assert line_of(store, Budget("throughput"))[1]["math"] == "tf32"


def test_a_peer_that_load_cannot_run_gives_way_to_the_best_that_it_can(store):
    add_peer(store, "torch", "eager")
    _, keywords, notes = line_of(store)
    assert keywords == {"plan": PLAN, "math": "tf32"}
    assert "cannot run torch eager. The line loads the tuned plan at batch 8 in tf32" in notes


def test_the_engine_is_named_where_the_plan_could_choose_another(store, tmp_path):
    gpu, half = write_gpu(tmp_path / "gpu"), replace(JOB, math="fp16")
    gpu.add(confirmation(half, 1.0))
    add_peer(gpu, "onnxruntime", "CUDAExecutionProvider", half)
    assert line_of(gpu)[1]["backend"] == "library"
    add_peer(store, "onnxruntime", "CPUExecutionProvider")
    assert line_of(store)[1]["backend"] == "onnxruntime"


def test_a_driver_only_plan_and_a_picked_plugin_are_named(store):
    made = confirmation(BEST, 2.0)
    picked = steps(Step(("fc",), "cuda.mine", "fast", "tf32"))
    rows = [*made.rows[:-1], replace(made.rows[-1], steps=picked)]
    store.add(shard(rows, made.header.job, made.fingerprint | {"policy": "driver-only"}))
    _, keywords, notes = line_of(store)
    assert keywords["driver_only"] is True
    assert "add plugins=[...] with the file of mine" in notes
    assert line_of(store, plugins=["/my/kernel.py"])[1]["plugins"] == ["/my/kernel.py"]


@pytest.mark.slow
def test_the_lines_of_a_tune_a_report_and_a_page_run_with_their_task_and_architecture(tmp_path):
    source = write_tiny(tmp_path / "it's é.safetensors")
    model = {"source": str(source), "image_size": IMAGE, "task": "features"}
    write_tiny(tmp_path / "tiny.safetensors").with_name("config.json").unlink()
    printed = tune(tmp_path, models=[model | {"architecture": "resnet"}], batches=[2]).stdout
    (page,) = tmp_path.glob("results/*/report.md")
    models = pasted(printed)
    with chdir(tmp_path):
        models += pasted(cli("recommend").stdout + page.read_text())
    assert [each.tuned_batches for each in models] == [(2,)] * 3
    assert {each(images(2)).ndim for each in models} == {4}
