"""The tuned plans against the fastest PyTorch and against the floor, with memory and load time.

    tunebench tune --config config/peers.yaml && python benchmarks/against_peers.py [RESULTS]

A model's floor is the sum over its boundaries of the longer of two times: FLOPs over this card's
measured rate, and bytes over its measured bandwidth. Needs that card, and PyTorch. Exits with 1
on a miss.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import polars as pl
import torch

import tunebench
from tunebench.config.reader import read_config, settings_from
from tunebench.devices.cards import usable_cards
from tunebench.devices.identity import identify
from tunebench.pipeline.run import RunModel
from tunebench.report.results import HostResults
from tunebench.store.folder import Store
from tunebench.tuning.peer_comparison import peer_comparisons

SETTINGS = settings_from(read_config(Path(__file__).parents[1] / "config/peers.yaml"))
MODELS = {model.id: model for model in SETTINGS.models}
CASES = 16
SIDE, COPY_BYTES = 8192, 1 << 30
NARROW_CONVOLUTION = {"model": "embedding", "boundary": "resnet.layer1.0.conv1", "batch": 32}
LOAD = """
import sys, time, numpy
start = time.perf_counter()
import tunebench
tunebench.load(sys.argv[1], sys.argv[2], math=sys.argv[3], strict=True)
print(time.perf_counter() - start)
"""


def ceilings():
    """Bytes a millisecond of a copy, and FLOPs a millisecond of a large product in each math."""
    source, target = torch.randn(2, COPY_BYTES // 4, device="cuda")
    # By a kernel, since within a graph a plain copy goes to the slower copy engine.
    copy_ms = tunebench.time(partial(torch.neg, source, out=target)).median_ms
    bandwidth, rates = 2 * COPY_BYTES / copy_ms, {}
    for math in ("fp32", "tf32", "fp16"):
        torch.backends.cuda.matmul.allow_tf32 = math == "tf32"
        dtype = torch.float16 if math == "fp16" else torch.float32
        a, b, c = torch.randn(3, SIDE, SIDE, device="cuda", dtype=dtype)
        rates[math] = 2 * SIDE**3 / tunebench.time(partial(torch.mm, a, b.T, out=c)).median_ms
    return bandwidth, rates


def floor_ms(job, bandwidth, rate):
    graph = RunModel.of(MODELS[job.model]).open()[1].graph
    work = job.batch, job.math
    return sum(
        max(each.problem(*work).flops / rate, each.traffic(*work) / bandwidth)
        for each in graph.boundaries
    )


def load_s(source, results, math):
    """The second of two, so that the cache is warm."""
    command = [sys.executable, "-c", LOAD, source, results, math]
    runs = [subprocess.run(command, check=True, stdout=subprocess.PIPE) for _ in range(2)]
    return float(runs[-1].stdout)


def narrow_convolution_gain(timings, math):
    rows = timings.filter(**NARROW_CONVOLUTION, math=math, status="ok")
    ours, theirs = (rows.filter(backend=name)["median_ms"].min() for name in ("cuda", "library"))
    return theirs / ours


def print_cases(cases):
    bandwidth, rates = ceilings()
    speeds = ", ".join(f"{rate / 1e9:.0f} TFLOP/s in {math}" for math, rate in rates.items())
    print(f"Ceilings: {bandwidth / 1e9:.2f} TB/s; {speeds}.\n")
    print(
        "| model | batch | math | fastest peer | peer ms | plan ms | gain | driver-only gain |",
        end="",
    )
    print(" over the floor | memory over the peer's |\n|---|--:|---|---|" + "--:|" * 6)
    for case in cases:
        job, plan, peer = case.job, case.plan, case.peer
        ratios = (
            case.speed_up(plan),
            case.speed_up(case.driver_only),
            plan.median_ms / floor_ms(job, bandwidth, rates[job.math]),
            plan.model_memory_bytes / peer.model_memory_bytes,
        )
        cells = job.model, job.batch, job.math, peer.candidate
        cells += f"{peer.median_ms:#.3g}", f"{plan.median_ms:#.3g}", *(f"{r:.2f}" for r in ratios)
        print("|", " | ".join(map(str, cells)), "|")


def main(folder="results"):
    results = HostResults.read(Store(Path(folder)), identify(usable_cards()[0]).name)
    cases = [case for case in peer_comparisons(results.view) if case.job.model in SETTINGS.ids]
    if len(cases) != CASES:
        sys.exit(f"{folder} has a peer for {len(cases)} cases on this card, not {CASES}.")
    plans = {(MODELS[case.job.model].source, case.job.math) for case in cases}
    slowest_load = max(load_s(source, folder, math) for source, math in plans)
    print_cases(cases)

    twelve = [case for case in cases if case.job.model != "segmentation"]
    gains = [case.speed_up(case.plan) for case in twelve]
    own_gains = [case.speed_up(case.driver_only) for case in twelve]
    speech_gains = [case.speed_up(case.plan) for case in cases if case not in twelve]
    at_least = {
        "gain, geometric mean of the 12 cases without segmentation": (geometric_mean(gains), 1.4),
        "gain, the least of those 12": (min(gains), 1),
        "gain on segmentation, the least of 4": (min(speech_gains), 3),
        "driver-only gain, geometric mean of the 12": (geometric_mean(own_gains), 1),
    } | {
        f"32-channel 3x3 convolution at batch 32 against cuDNN's best, {math}": (
            narrow_convolution_gain(pl.concat(results.timings_by_model()), math),
            1.4,
        )
        for math in ("tf32", "fp16")
    }
    memory = max(case.plan.model_memory_bytes / case.peer.model_memory_bytes for case in cases)
    at_most = {
        "memory over the peer's, the most of 16": (memory, 1),
        "seconds to load a plan in a new process, the most": (slowest_load, 2),
    }
    print("\n| | measured | target |\n|---|--:|--:|")
    for sign, targets in (("≥", at_least), ("≤", at_most)):
        for what, (measured, target) in targets.items():
            print(f"| {what} | {measured:.2f} | {sign} {target} |")
    return any(a < b for a, b in at_least.values()) or any(a > b for a, b in at_most.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
