import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.tiny import cli, images, run, timings, tune, write_config

import tunebench
from tunebench.devices import interop
from tunebench.errors import InputError
from tunebench.ir.precision import PRECISIONS

pytestmark = pytest.mark.gpu

LOAD_AND_DESCRIBE = """
import json, sys, numpy as np, tunebench
model = tunebench.load(sys.argv[1], sys.argv[2], strict=True, **json.loads(sys.argv[3]))
output = model(np.random.default_rng(2).standard_normal((2, 3, 32, 32), np.float32))
mapped = {line.split("/")[-1].strip() for line in open("/proc/self/maps")}
print(json.dumps({
    "output": output.tolist(),
    "steps": model.candidates(2),
    "libraries": sorted(name for name in mapped if name.startswith(("libcudnn", "libcublas"))),
    "timers": [name for name in sys.modules if name.startswith("tunebench.measure")],
}))
"""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "1")
        patch.setenv("CUPY_TF32", "1")
        tune(folder, backends="auto", batches=[2], math=["fp32", "tf32"], threads="auto")
    return folder


def in_a_fresh_process(folder, environment=None, **options):
    arguments = folder / "tiny.safetensors", folder / "results", json.dumps(options)
    done = run(sys.executable, "-c", LOAD_AND_DESCRIBE, *arguments, **environment or {})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def error_of(actual, folder, x):
    wanted = tunebench.load(folder / "tiny.safetensors", backend="cpu")(x)
    return np.linalg.norm(np.asarray(actual) - wanted) / np.linalg.norm(wanted)


def test_both_backends_are_measured_as_labelled_with_readings(tuned):
    rows = timings(tuned).filter(status="ok")
    assert set(rows["backend"]) == {"cuda", "library", "plan"}
    assert rows["backend_active"].equals(rows["backend"])
    assert set(rows["device_active"]) == {"cuda"}
    assert set(rows["method"]) == {"graph"}
    assert set(rows.filter(boundary="model")["candidate"]) == {"default", "tuned", "driver-only"}
    for column in (
        "sm_clock_mhz",
        "temperature_c",
        "power_w",
        "peak_memory_bytes",
        "host_overhead_ms",
    ):
        assert rows[column].min() > 0


def test_tf32_overrides_do_not_reach_the_measurements(tuned):
    fp32 = timings(tuned).filter(math="fp32")
    assert "wrong" not in set(fp32["status"])
    assert fp32["rel_error"].max() <= PRECISIONS["fp32"].boundary_error


@pytest.mark.parametrize("override", ["0", "1"])
def test_fp32_stays_fp32_in_a_deployed_program_whatever_the_override(override):
    script = """
import numpy as np, tunebench
x = np.random.default_rng(0).standard_normal((8, 3, 64, 64), np.float32)
ours, wanted = (tunebench.load("builtin://resnet18", backend=b)(x) for b in ("library", "cpu"))
print(np.linalg.norm(ours - wanted) / np.linalg.norm(wanted))
"""
    done = run(sys.executable, "-c", script, NVIDIA_TF32_OVERRIDE=override, CUPY_TF32=override)
    assert float(done.stdout or "nan") < 1e-5, done.stderr


def test_cudnn_runs_attention_beside_the_runtime_of_another_cuda(tmp_path):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for major in (12, 13):
        shutil.copy(load_nvidia_dynamic_lib("cudart").abs_path, tmp_path / f"libcudart.so.{major}")
    script = """
import json, numpy as np, tunebench
x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
model = tunebench.load("builtin://vit-base", backend="library", math="fp16")
ours, wanted = model(x), tunebench.load("builtin://vit-base", backend="cpu")(x)
error = float(np.linalg.norm(ours - wanted) / np.linalg.norm(wanted))
print(json.dumps([error, model.candidates(1)]))
"""
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(tmp_path)])
    done = run(sys.executable, "-c", script, LD_LIBRARY_PATH=":".join(folders))
    assert done.returncode == 0, done.stderr
    error, steps = json.loads(done.stdout)
    assert steps["encoder.layer.0.attention.attention"].startswith("library:cudnn")
    assert error < PRECISIONS["fp16"].model_error


def test_one_plan_gives_the_same_kernels_and_output_in_fresh_processes(tuned):
    first, second = (in_a_fresh_process(tuned, math="tf32") for _ in range(2))
    assert first == second
    assert first["timers"] == []
    assert error_of(first["output"], tuned, images(2)) < PRECISIONS["tf32"].model_error


def test_a_driver_only_plan_maps_neither_cudnn_nor_cublas(tuned):
    described = in_a_fresh_process(tuned, driver_only=True)
    assert described["libraries"] == []
    assert {step.partition(":")[0] for step in described["steps"].values()} == {"cuda"}
    assert error_of(described["output"], tuned, images(2)) < PRECISIONS["fp32"].model_error

    script = (
        "import tunebench; tunebench.load('builtin://resnet18', backend='library'); "
        "print(open('/proc/self/maps').read())"
    )
    assert "libcudnn" in run(sys.executable, "-c", script).stdout  # The look can tell.


def test_a_forced_tier_and_a_cold_cache_run_and_are_recorded(tmp_path):
    flags = "--tier", "sm75", "--driver-only", "--cache", "cold"
    settings = {"backends": "auto", "batches": [2], "math": ["tf32", "fp16"], "threads": "auto"}
    done = cli("tune", "--config", write_config(tmp_path, **settings), *flags, cwd=tmp_path)
    assert done.returncode == 3, done.stderr
    rows = timings(tmp_path)

    assert "Skipping tf32" in done.stdout
    assert (set(rows["math"]), set(rows["cache"]), set(rows["status"])) == (
        {"fp16"},
        {"cold"},
        {"ok"},
    )
    assert {json.loads(text)["tier"] for text in rows["fingerprint"]} == {"sm75"}
    described = in_a_fresh_process(tmp_path)
    assert described["libraries"] == []
    assert error_of(described["output"], tmp_path, images(2)) < PRECISIONS["fp16"].model_error


def test_a_batch_that_does_not_fit_gets_a_row_and_the_sweep_goes_on(tmp_path):
    settings = {"backends": ["library"], "batches": [1, 50_000_000], "math": ["fp32"]}
    done = cli("tune", "--config", write_config(tmp_path, threads="auto", **settings))
    assert done.returncode == 3, done.stderr
    (huge,) = timings(tmp_path).filter(batch=50_000_000).iter_rows(named=True)
    assert huge["status"] == "out_of_memory"
    assert "CUDA_ERROR_OUT_OF_MEMORY" in huge["reason"]
    assert tunebench.load(tmp_path / "tiny.safetensors", tmp_path / "results").tuned_batches == (1,)


def test_a_target_is_probed_and_tuned_through_the_workstation_profile(tmp_path):
    settings = {"backends": "auto", "batches": [1], "math": ["fp16"], "threads": "auto"}
    tune(tmp_path, "--profile", "workstation", targets=[{"name": "cards"}], **settings)
    model = tunebench.load(tmp_path / "tiny.safetensors", tmp_path / "results", strict=True)
    assert (model.device, model.tuned_batches) == ("cuda", (1,))


def test_another_process_on_the_gpu_stops_the_run(tmp_path):
    interop.cupy().zeros(1)
    done = cli(
        "tune", "--config", write_config(tmp_path, backends=["cuda"], max_load=1, max_wait=0)
    )
    assert done.returncode == 1
    assert "on the GPU" in done.stderr


@pytest.mark.parametrize("batch", [1, 2, 5])
def test_device_arrays_stay_on_the_device_at_any_batch(tuned, batch):
    cupy, model = interop.cupy(), tunebench.load(tuned / "tiny.safetensors", tuned / "results")
    with cupy.cuda.Stream(non_blocking=True):
        result = model(cupy.asarray(images(batch)))
        assert isinstance(result, cupy.ndarray)
        assert np.array_equal(result.get(), model(images(batch)))
    assert error_of(model(images(batch)), tuned, images(batch)) < PRECISIONS["fp32"].model_error
    with pytest.raises(InputError, match="runs on the CPU"):
        tunebench.load(tuned / "tiny.safetensors", backend="cpu")(cupy.asarray(images(batch)))


def test_a_call_is_one_graph_launch_and_allocates_nothing(tuned, monkeypatch):
    from tunebench.devices import gpu

    cupy, model = interop.cupy(), tunebench.load(tuned / "tiny.safetensors", tuned / "results")
    x, out, launches = cupy.asarray(images(2)), cupy.empty((2, 10), cupy.float32), []
    replay = gpu.Replay.launch_on
    monkeypatch.setattr(gpu.Replay, "launch_on", lambda *given: launches.append(replay(*given)))
    monkeypatch.setattr(gpu.Gpu, "allocate", None)
    with cupy.cuda.using_allocator(pytest.fail):
        assert model(x, out=out) is out
    assert len(launches) == 1
    assert error_of(out.get(), tuned, images(2)) < PRECISIONS["fp32"].model_error


def test_doctor_finds_everything_usable():
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ran a test model correctly") >= 3


def test_a_capture_while_serving_disturbs_no_other_thread(tuned):
    cupy, done = interop.cupy(), threading.Event()
    model = tunebench.load(tuned / "tiny.safetensors", backend="cuda")

    def use_the_default_stream():
        x = cupy.zeros(8)
        while not done.is_set():
            x += 1
        return float(x[0])

    with ThreadPoolExecutor() as pool:
        other = pool.submit(use_the_default_stream)
        try:
            errors = [error_of(model(images(n)), tuned, images(n)) for n in range(1, 25)]
        finally:
            done.set()
    assert other.result() > 0
    assert max(errors) < PRECISIONS["fp32"].model_error
