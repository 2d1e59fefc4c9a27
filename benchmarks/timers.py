"""How close each timer comes to CUPTI's kernel duration, and what one result costs.

    python benchmarks/timers.py

Needs a GPU, CuPy, PyTorch (whose profiler reads CUPTI), Triton and cuda-bench (NVBench).
Exits with 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import cupy

import tunebench

NOMINAL_US = (2, 5, 10, 30, 100, 300, 1000)
WITHIN, WITHIN_US, COST_MS = 0.02, 0.15, 10
TRIALS = 5

# It touches no memory, so its duration does not depend on any timer's treatment of the cache.
SPIN = cupy.RawKernel(
    """extern "C" __global__ void spin(long long cycles) {
      const long long start = clock64();
      while (clock64() - start < cycles) {}
    }""",
    "spin",
)


def spin(nominal_us):
    kilohertz = cupy.cuda.Device().attributes["ClockRate"]
    return partial(SPIN, (1,), (32,), (cupy.int64((nominal_us - 0.7) * kilohertz / 1e3),))


def repeated(measure):
    """The median result in µs, and the median cost in ms."""
    results, costs = [], []
    for _ in range(TRIALS):
        start = time.perf_counter()
        results.append(1e3 * measure())
        costs.append(1e3 * (time.perf_counter() - start))
    return median(results), median(costs)


def cupti_us(launch):
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(200):
            launch()
        torch.cuda.synchronize()
    return median(event.device_time for event in profile.events() if event.name == "spin")


def run_nvbench(path):
    from cuda import bench

    def cold(state):
        launch = spin(state.get_int64("us"))

        def on_its_stream(handle):
            with cupy.cuda.Stream.from_external(handle.get_stream()):
                launch()

        state.exec(on_its_stream, batched=False)

    bench.register(cold).add_int64_axis("us", NOMINAL_US)
    bench.run_all_benchmarks(["nvbench", "--quiet", "--json", path])


def nvbench():
    """In a process of its own, since NVBench resets the device when it ends."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "nvbench.json")
        subprocess.run([sys.executable, __file__, str(path)], check=True)
        states = json.loads(path.read_text())["benchmarks"][0]["states"]
    for state in states:
        values = {s["tag"]: s["data"][0]["value"] for s in state["summaries"] if s.get("data")}
        yield 1e6 * float(values["nv/cold/time/gpu/mean"]), 1e3 * float(values["nv/cold/walltime"])


def main():
    theirs = list(nvbench())
    import torch
    from triton.testing import do_bench

    launches = [spin(nominal) for nominal in NOMINAL_US]
    ours = [repeated(lambda each=each: tunebench.time(each).median_ms) for each in launches]
    triton = [repeated(partial(do_bench, each, return_mode="median")) for each in launches]
    truth = [cupti_us(each) for each in launches]  # Last: the profiler slows launches down.

    print(f"{torch.cuda.get_device_name()}: µs, and in brackets the ms that one result costs\n")
    print("| CUPTI | tunebench.time | Triton do_bench | NVBench, cold |\n|--:|--:|--:|--:|")
    for true_us, *results in zip(truth, ours, triton, theirs, strict=True):
        print(f"| {true_us:.2f} |", *(f"{us:.2f} ({cost:.1f}) |" for us, cost in results))
    close = all(
        abs(us - t) <= max(WITHIN * t, WITHIN_US) for (us, _), t in zip(ours, truth, strict=True)
    )
    cost, their_cost = (median(cost for _, cost in each) for each in (ours, triton))
    print(f"\nWithin {WITHIN:.0%} or {WITHIN_US} µs of CUPTI: {close}")
    print(f"Median cost: {cost:.1f} ms, {cost / their_cost:.3f} of do_bench's {their_cost:.0f} ms")
    return int(not close or cost > min(COST_MS, their_cost / 10))


if __name__ == "__main__":
    sys.exit(run_nvbench(sys.argv[1]) if sys.argv[1:] else main())
