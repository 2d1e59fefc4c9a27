import json
import sys

import numpy as np
import pytest
from support import DOUBLES
from support.tiny import IMAGE, images, run, timings, tune, write_tiny

import tunebench
from tunebench.errors import OutOfMemoryError
from tunebench.frontends.network import Workload
from tunebench.ir.precision import PRECISIONS
from tunebench.plan.file import Plan, by_boundary
from tunebench.store.folder import Store
from tunebench.store.records import read_ceilings

pytestmark = pytest.mark.gpu
SETTINGS = {"backends": "auto", "batches": [1, 8], "math": ["fp32", "tf32"], "threads": "auto"}
LOSE_THE_DEVICE = """
import sys, numpy as np, pytest, tunebench
from pathlib import Path
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Geometry
strict, lenient = (tunebench.load(*sys.argv[1:3], cpu_fallback=each) for each in (False, True))
x = np.random.default_rng(0).standard_normal((20, 3, 32, 32), np.float32)
before, gpu = lenient(x), lenient._device
with gpu.in_use():
    gpu.launcher(Kernel.of(Path(sys.argv[3])), Geometry((1,), 32), None, entry="illegal_access")()
for _ in range(2):
    np.testing.assert_allclose(lenient(x), before, atol=1e-4)
    assert lenient.last_call.mode == "cpu" and "ILLEGAL_ADDRESS" in lenient.last_call.fallback
with pytest.raises(tunebench.TunebenchError, match="ILLEGAL_ADDRESS"):
    strict(x)
"""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    tune(folder, ceilings=True, **SETTINGS)
    return folder


def loaded(folder, **options):
    return tunebench.load(folder / "tiny.safetensors", folder / "results", **options)


def error_of(found, folder, x):
    wanted = tunebench.load(folder / "tiny.safetensors", backend="cpu")(x)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_many_batches_pass_through_pinned_buffers_in_flat_memory(tuned):
    model, used = loaded(tuned), []
    for count in (1, 100, 1000):
        assert error_of(model(images(count)), tuned, images(count)) < PRECISIONS["fp32"].model_error
        record = model.last_call
        assert record.mode == "gpu"
        assert min(record.upload_ms, record.gpu_ms, record.readback_ms) > 0
        with model._device.in_use():
            used.append(model._device.used_bytes())
    assert used[2] <= used[1]


def test_a_batch_that_finds_no_memory_falls_back_only_where_allowed(tuned):
    x, hoard = images(2, 16 * IMAGE), []
    strict, lenient = loaded(tuned), loaded(tuned, cpu_fallback=True)
    with strict._device.in_use():
        for nbytes in (1 << 30, 1 << 21):
            with pytest.raises(OutOfMemoryError):
                while True:
                    hoard.append(strict._device.allocate(nbytes))
    with pytest.raises(OutOfMemoryError):
        strict(x)
    assert error_of(lenient(x), tuned, x) < PRECISIONS["fp32"].model_error
    assert (lenient.last_call.mode, "OUT_OF_MEMORY" in lenient.last_call.fallback) == ("cpu", True)
    hoard.clear()
    lenient(x)
    assert lenient.last_call.mode == "gpu"


def test_a_lost_device_falls_back_only_where_allowed(tuned):
    faults = DOUBLES / "faults.cu"
    done = run(
        sys.executable, "-c", LOSE_THE_DEVICE, tuned / "tiny.safetensors", tuned / "results", faults
    )
    assert done.returncode == 0, done.stderr


def test_phases_energy_and_ceilings_are_stored(tuned):
    for row in timings(tuned).filter(boundary="model", selected=True).iter_rows(named=True):
        assert row["end_to_end_ms"] > row["median_ms"], row["warning"]
        assert row["call_ms"] > 0
        watts = row["joules_per_item"] * row["batch"] / (row["median_ms"] / 1e3)
        assert 5 < watts < 1500
    store = Store(tuned / "results")
    rates = read_ceilings(store, *store.hosts()).tflop_per_s
    assert rates["fp16"] > rates["fp32"] > 0


def test_a_plan_of_two_sizes_runs_the_picks_of_each(tmp_path):
    source = write_tiny(tmp_path / "tiny.safetensors")
    models = [{"id": "tiny", "source": str(source), "image_size": [IMAGE, 2 * IMAGE]}]
    tune(tmp_path, models=models, **SETTINGS | {"batches": [2], "math": ["fp32"]})
    (path,) = tmp_path.glob("results/*/tuned/tiny.json")
    model = loaded(tmp_path, strict=True)
    assert len(Plan.read(path).workloads) == 2
    for plan in Plan.read(path).workloads:
        workload = Workload.from_label(plan.model.workload)
        x = images(2, workload.image_size[0])
        assert error_of(model(x), tmp_path, x) < PRECISIONS["fp32"].model_error
        ran = model._sizes.executables.find(model._sizes.graphs[workload], 2).program.steps
        for name, step in by_boundary(plan.entries[0].steps).items():
            assert (ran[name].backend, ran[name].candidate) == step.name


@pytest.mark.parametrize("quick", ["tf32", "fp16"])
def test_a_mixed_plan_is_found_stored_and_loaded(tmp_path, quick):
    source, x = "builtin://resnet18", images(5, 64)
    np.save(tmp_path / "samples.npy", x)
    model = {
        "id": "net",
        "source": source,
        "image_size": 64,
        "samples": str(tmp_path / "samples.npy"),
    }
    settings = SETTINGS | {"models": [model], "batches": [8], "energy_seconds": 0}
    settings["math"] = ["fp32", quick]
    tune(tmp_path, **settings)
    limit = timings(tmp_path).filter(boundary="model", math=quick)["sample_error"].max() / 2
    tune(tmp_path, max_error=limit, **settings)

    (entry,) = json.loads(next(tmp_path.glob("results/*/tuned/net.json")).read_text())["mixed"]
    assert entry["median_ms"] < entry["default_ms"]
    mixed, wanted = (
        tunebench.load(source, tmp_path / "results"),
        tunebench.load(source, backend="cpu")(x),
    )
    assert mixed.math == "mixed"
    assert np.linalg.norm(mixed(x) - wanted) <= limit * np.linalg.norm(wanted)
