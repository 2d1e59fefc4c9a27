"""The example kernel through the whole DAG."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from support.plugged import KERNEL, edit, kernel_example
from support.tiny import images, timings, tune

import tunebench
from tunebench.files import write_json
from tunebench.plan.file import Plan

pytestmark = pytest.mark.gpu
QUICK = {"batches": [2], "math": ["fp16"], "candidates": 1, "energy_seconds": 0, "threads": 4}


def test_the_example_kernel_is_tuned_loaded_and_alone_remeasured(tmp_path):
    plugin = kernel_example(tmp_path)
    tune(tmp_path, backends=["cuda"], plugins=[str(plugin)], **QUICK)
    first = timings(tmp_path)
    own = first.filter(backend=KERNEL, boundary="fc")
    assert own["status", "backend_active", "method"].rows() == [("ok", "cuda", "graph")] * 4
    assert "plan" in own["job_backend"]  # Its leaders were finalists.

    # Whichever won, this plan runs the plugin.
    (path,) = tmp_path.glob("results/*/tuned/tiny.json")
    plan = Plan.read(path)
    *steps, last = plan.entries[0].steps
    forced = (*steps, replace(last, backend=KERNEL, candidate=own["candidate"][0]))
    entry = replace(plan.entries[0], steps=forced)
    write_json(tmp_path / "plan.json", replace(plan, entries=(entry,)))
    source, x = tmp_path / "tiny.safetensors", images(2)
    model = tunebench.load(
        source, tmp_path / "plan.json", plugins=plugin, strict=True, driver_only=True
    )
    assert model.candidates(2)["fc"].startswith(KERNEL)
    assert np.allclose(model(x), tunebench.load(source, backend="cpu")(x), rtol=0.02, atol=0.05)

    edit(
        plugin.with_suffix(".cu"),
        "  if (lane) return;",
        "  if (lane) return;\n  sum += VECTOR - 1;",
    )
    tune(tmp_path, backends=["cuda"], plugins=[str(plugin)], **QUICK)
    second = timings(tmp_path)
    assert set(
        second.filter(~pl.col("run_id").is_in(first["run_id"].to_list()))["job_backend"]
    ) == {KERNEL, "plan"}
    statuses = second.filter(backend=KERNEL, boundary="fc").sort("candidate")["status"]
    assert statuses.to_list() == ["ok", "wrong", "ok", "wrong"]
