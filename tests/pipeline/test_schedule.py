"""A change reruns only what it touches, and says why."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.doubles.machine import FakeMachine
from support.doubles.records import shard, timed
from support.onnx_models import save
from support.tiny import images, plan_run, tiny_config, write_tiny

from tunebench.config.settings import Budget
from tunebench.errors import ConfigError
from tunebench.pipeline.scheduling.due import full_fingerprint
from tunebench.pipeline.scheduling.gaps import foreseen_gaps, unfilled
from tunebench.pipeline.scheduling.model_jobs import model_jobs
from tunebench.pipeline.scheduling.refusals import refusals_of
from tunebench.store.current import CurrentView
from tunebench.store.records import write_budget, write_host, write_requests
from tunebench.store.rows import Row


class Lab:
    """A pretend GPU host on which every job has been done."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.machine = folder, FakeMachine().install(monkeypatch)
        self.run = self.schedule().run
        write_host(self.run.store, self.run.local_hosts[0].host)
        for model in self.run.models:
            found = model_jobs(model, self.run)
            labels = {"source": found.model.source, "path_hashes": list(found.model.path_hashes)}
            for request in found.requests:
                rows = [timed(backend=request.job.backend, device_active="cuda")]
                fingerprint = full_fingerprint(request, self.run)
                self.run.store.add(shard(rows, request.job, fingerprint, device="cuda", **labels))
        self.job = replace(request.job, model="tiny", backend="cuda")

    def schedule(self, **settings):
        config = tiny_config(self.folder, backends="auto", batches=[1], math=["fp16"])
        config["models"].append({"id": "speech", "source": "builtin://segmentation"})
        return plan_run(config | settings, None)

    def due(self, **settings):
        return {
            f"{job.model} {job.backend}": why for job, why in self.schedule(**settings).due.items()
        }


EVERYTHING = {
    f"{model} {backend}" for model in ("tiny", "speech") for backend in ("cuda", "library", "plan")
}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    return Lab(tmp_path, monkeypatch)


def edit(monkeypatch, name):
    read = Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read(path) + b"\nedited = 1" * (path.name == name)
    )


def test_nothing_is_due_when_nothing_changed(lab):
    assert lab.due() == lab.due(threads=7, max_load=0.3, timeout=5) == {}
    assert set(lab.due(remeasure=True)) == EVERYTHING


def test_a_new_driver_or_power_limit_reruns_everything(lab):
    lab.machine.driver = "590.2"
    assert lab.due() == dict.fromkeys(
        EVERYTHING, "driver changed from 580.1 (CUDA 13.0) to 590.2 (CUDA 13.0)"
    )
    lab.machine.driver, lab.machine.cards[0].power_limit_w = "580.1", 350
    assert lab.due() == dict.fromkeys(EVERYTHING, "power_limit changed from 700 W to 350 W")


def test_a_new_cudnn_leaves_our_own_kernels_alone(lab):
    lab.machine.cudnn = "9.20"
    assert lab.due() == {
        job: "cudnn changed from 9.19 to 9.20" for job in EVERYTHING if "cuda" not in job
    }


@pytest.mark.parametrize(
    ("source", "jobs"),
    [
        ("reduce.cu", {"tiny cuda", "tiny plan"}),
        ("lstm.cu", {"speech cuda", "speech library", "speech plan"}),
        ("tiling.py", {"tiny cuda", "tiny plan", "speech cuda", "speech plan"}),
        ("cudnn.py", {"tiny library", "tiny plan", "speech library", "speech plan"}),
        ("attention_mma.cu", set()),
    ],
)
def test_an_edited_kernel_reruns_only_the_models_that_use_it(lab, monkeypatch, source, jobs):
    edit(monkeypatch, source)
    assert set(lab.due()) == jobs
    assert all("_kernels changed" in why for why in lab.due().values())


def test_new_shapes_are_measured_again_but_new_weights_are_only_confirmed_again(lab):
    write_tiny(lab.folder / "tiny.safetensors", seed=1)
    assert [(job, why[:15]) for job, why in lab.due().items()] == [("tiny plan", "weights changed")]
    write_tiny(lab.folder / "tiny.safetensors", classes=11)
    assert set(lab.due()) == {"tiny cuda", "tiny library", "tiny plan"}
    assert lab.due()["tiny cuda"].startswith("model changed")


def test_a_new_method_or_batch_is_due(lab):
    assert lab.due(cache="cold") == dict.fromkeys(EVERYTHING, "cache changed from hot to cold")
    assert lab.due(time_budget=60) == dict.fromkeys(
        EVERYTHING, "time_budget changed from none to 60 s"
    )
    assert {job.batch for job in lab.schedule(batches=[1, 4]).due} == {4}


def test_narrowing_a_run_leaves_the_rest_alone(lab):
    assert lab.due(backends=["cuda"]) == lab.due(id="tiny") == {}
    assert set(lab.due(id="tiny", backends=["cuda"], remeasure=True)) == {"tiny cuda", "tiny plan"}


def test_driver_only_confirms_again_without_measuring_again(lab):
    assert set(lab.due(driver_only=True)) == {"tiny plan", "speech plan"}


def test_a_limit_on_the_error_adds_a_mixed_plan_wherever_several_maths_are_tuned(lab):
    assert lab.due(max_error=1e-4) == lab.due(max_latency_ms=1, objective="energy") == {}
    due = lab.schedule(max_error=1e-4, math=["fp32", "tf32"], batches=[1, 4], id="tiny").due
    mixes = [job for job in due if job.backend == "mixed"]
    assert [(job.batch, job.math) for job in mixes] == [(1, "tf32"), (4, "tf32")]


def test_a_run_with_no_budget_still_makes_the_mixed_plans_of_the_stored_one(lab):
    write_budget(lab.run.store, lab.job.host, "tiny", Budget(max_error=1e-4))
    run = lab.schedule(math=["fp32", "tf32"]).run
    requests = model_jobs(run.model("tiny"), run).requests
    assert [r.fingerprint["max_error"] for r in requests if r.job.backend == "mixed"] == ["0.0001"]

    assert "tiny mixed" not in lab.due(math=["fp16"])
    for request in (each for each in requests if each.job.backend == "plan"):
        rows = [timed(backend="plan", device_active="cuda")]
        run.store.add(shard(rows, request.job, request.fingerprint, device="cuda"))
    assert "tiny mixed" in lab.due(math=["fp16"])


def test_a_floor_needs_samples_even_when_it_is_stored_and_then_takes_more_of_them(lab):
    write_budget(lab.run.store, lab.job.host, "tiny", Budget(min_agreement=0.9))
    with pytest.raises(ConfigError, match="min_agreement cannot be judged for tiny: it has no sa"):
        lab.due()

    def fingerprints(count, **budget):
        np.save(file := lab.folder / "samples.npy", images(40)[:count])
        models = [tiny_config(lab.folder)["models"][0] | {"samples": str(file)}]
        run = lab.schedule(models=models, math=["fp32", "fp16"], **budget).run
        return {r.job.backend: r.fingerprint for r in model_jobs(run.model("tiny"), run).requests}

    assert fingerprints(40)["mixed"]["min_agreement"] == "0.9"
    assert fingerprints(40)["plan"] != fingerprints(32)["plan"]
    assert fingerprints(40, max_error=1)["plan"] == fingerprints(32, max_error=1)["plan"]


def test_a_math_that_was_named_and_that_no_host_has_is_a_gap(lab):
    def gaps(**settings):
        run = lab.schedule(**settings).run
        found = model_jobs(run.model("tiny"), run)
        return [gap.what[:12] for gap in unfilled(list(foreseen_gaps(run, found)), run.local_hosts)]

    assert gaps(backends=["cpu"], math=["fp32", "fp16"]) == ["tiny in fp16"]
    assert gaps(backends=["cpu", "cuda"], math=["fp32", "fp16"]) == []
    assert gaps(tier="sm75", math="auto") == []


def test_a_skipped_job_is_due_again(lab):
    skipped = Row("model", "cuda", status="skipped", reason="busy")
    lab.run.store.add(shard([skipped], lab.job, device="cuda", outcome="skipped"))
    assert lab.due() == dict.fromkeys(["tiny cuda", "tiny plan"], "its last attempt was skipped")


def test_rows_that_a_narrowed_run_leaves_behind_are_stale_once_the_host_has_changed(lab):
    lab.machine.driver = "590.2"
    run = lab.schedule(batches=[4]).run
    requests = model_jobs(run.model("tiny"), run).requests
    write_requests(run.store, lab.job.host, "tiny", requests)
    reasons = {each.job: each.reason for each in CurrentView(run.store, lab.job.host).missing_work}
    assert reasons[lab.job].startswith("driver changed from 580.1")


def test_going_back_to_earlier_shapes_makes_their_plan_again(lab):
    other_shapes = shard(
        [timed(backend="cuda")], replace(lab.job, batch=8), {"model": "other"}, device="cuda"
    )
    lab.run.store.add(other_shapes)
    assert lab.due() == {"tiny plan": "the plan is now for other shapes"}


def test_a_file_for_onnx_runtime_alone_is_a_gap_under_driver_only(tmp_path, monkeypatch):
    FakeMachine().install(monkeypatch)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    path = save(tmp_path / "det.onnx", "(float[N, 3, 3] x) => (float[N] y) { y = Det(x) }")
    for driver_only, advice in ((False, "will run on onnxruntime"), (True, "drop --driver-only")):
        config = tiny_config(tmp_path, backends="auto", batches=[1], driver_only=driver_only)
        run = plan_run(config | {"models": [{"id": "det", "source": str(path)}]}, None).run
        found = model_jobs(run.model("det"), run)
        assert advice in next(refusals_of(found, run))
        assert any(foreseen_gaps(run, found)) == driver_only
