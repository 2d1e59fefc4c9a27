"""Decoders of real shapes with seeded weights, beside PyTorch and beside llama-bench on one file.

    python benchmarks/language.py [--models NAME...] [--gguf TYPE...] [-d 0,8192]

Each model is first tuned alone in bf16 from empty caches, which gives the time and the host's
memory. PyTorch follows, and then each GGUF file on our plans and on llama-bench. It replaces the
rows of results/language.csv that it measures. Every rate but `device_tokens_per_s` is by the wall
clock, and a row `generate128` is a call of `generate`. Needs a GPU and PyTorch, and for GGUF files
llama-bench and llama-quantize on the PATH. Exits with 1 on a miss.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness.decoders import DECODERS, write_checkpoint, write_f16_gguf
from harness.figures import Target, print_header, print_row, print_targets, store
from harness.flags import tuning_parser
from harness.memory import watched

import tunebench
from tunebench.names import id_of
from tunebench.report.results import HostResults
from tunebench.store.folder import Store

CASE = ["card", "model", "workload", "batch", "math"]
COLUMNS = [
    *CASE,
    *("device_tokens_per_s", "wall_tokens_per_s", "llama_bench_tokens_per_s"),
    *("torch_tokens_per_s", "share_of_bandwidth"),
]
PEERS = {
    "llama-cpp": "llama_bench_tokens_per_s",
    **dict.fromkeys(["torch", "torch-compile"], "torch_tokens_per_s"),
}
GGUF_TYPES = ["F16", "Q8_0", "Q4_0", "Q4_K_M"]
SHARE_OF_BANDWIDTH = {"1b": 0.92, "8b": 0.95}
TUNING_S = {"1b": 60, "8b": 300}
TUNING_GB = {"1b": 8, "8b": 8 + 2 * DECODERS["8b"].parameters / 1e9}
LOADING_S = {"1b": 3}


def rows_of(results):
    """One for each of our plans, with the fastest peers that it has a gap to."""
    rows, peers = {}, defaultdict(dict)
    for rate in results.token_rates:
        job, workload = rate.job, rate.workload
        if rate.gap and (column := PEERS.get(job.backend)):
            peers[rate.plan][column] = max(rate.wall.value, peers[rate.plan].get(column, 0))
        if job.backend == "plan":
            card = results.host.gpu.name if results.host.gpu else results.host.cpu
            named = card, id_of(job.model), workload.label, job.batch, job.precision
            row = rows[job] = dict(zip(CASE, named, strict=True))
            row["device_tokens_per_s"] = rate.device and rate.device.value
            row["wall_tokens_per_s"] = rate.wall and rate.wall.value
            if workload.generated_tokens and results.ceilings:
                row["share_of_bandwidth"] = rate.row.gib_per_s / results.ceilings.gib_per_s
    return [row | peers[job] for job, row in rows.items()]


def load_and_generate(source, results, math, count):
    """The seconds to load, and the tokens a second of whole calls."""
    start = time.perf_counter()
    model, seconds = tunebench.load(source, results, math=math), []
    loading_s = time.perf_counter() - start
    for _ in range(6):
        start = time.perf_counter()
        model.generate(np.ones((1, 1), int), count, eos_token_id=[])
        seconds.append(time.perf_counter() - start)
    return loading_s, count / float(np.median(seconds[1:]))


class Benchmark:
    def __init__(self, options, flags):
        self._options, self._flags = options, flags
        self._results = options.folder / "results"
        self._math, self._ours = ("fp32", "cpu") if options.cpu else ("bf16", "cuda,library")
        self.targets = []

    def _tune(self, source, *flags, peers=()):
        command = [sys.executable, "-m", "tunebench", "tune", source, "--results", self._results]
        command += ["--backend", ",".join([self._ours, *peers]), "--batch", "1", *flags]
        usage = watched([*command, "--energy-seconds", "0", *self._flags], None)
        self.targets.append(Target(f"exit status of tuning {source.name}", usage.status, "≤", 0))
        return usage

    def _rows(self, model):
        found = Store(self._results)
        rows = (row for host in found.hosts() for row in rows_of(HostResults.read(found, host)))
        return [row for row in rows if row["model"] == model]

    def _limit(self, what, name, measured, sign, limits):
        if name in limits:
            self.targets.append(Target(f"{name}: {what}", measured, sign, limits[name]))

    def _gain(self, row, over, limit):
        ratio = row["wall_tokens_per_s"] / row[over] if row.get(over) else None
        what = f"{row['model']} {row['workload']}: wall_tokens_per_s over {over}"
        self.targets.append(Target(what, ratio, "≥", limit))

    def checkpoint(self, name):
        source, math = self._options.folder / name, ["--math", self._math]
        if not (source / "config.json").exists():
            write_checkpoint(source, DECODERS[name])
        shutil.rmtree(cache := self._options.folder.absolute() / "cache", ignore_errors=True)
        os.environ["TUNEBENCH_CACHE"] = str(cache)
        usage = self._tune(source, *math, "--remeasure")
        if not self._options.no_torch:
            self._tune(source, *math, peers=["torch", "torch-compile"])
        self._limit("seconds to tune", name, usage.seconds, "≤", TUNING_S)
        self._limit("GB of the host's memory", name, usage.peak_bytes / 1e9, "≤", TUNING_GB)
        for row in self._rows(name):
            yield row
            if row["workload"] == "pp512" and not self._options.no_torch:
                self._gain(row, "torch_tokens_per_s", 1.1)
            if (count := row["workload"].removeprefix("tg")).isdigit():
                share = row.get("share_of_bandwidth")
                self._limit("share of the bandwidth", name, share, "≥", SHARE_OF_BANDWIDTH)
                yield self._generate(source, row, int(count))

    def _generate(self, source, steps, count):
        # In a process of its own, since the next tune would take this one for an intruder.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            given = source, self._results, self._math, count
            loading_s, rate = pool.apply(load_and_generate, given)
        self._limit("seconds to load", source.name, loading_s, "≤", LOADING_S)
        row = {key: steps[key] for key in (*CASE, "device_tokens_per_s")}
        row |= {"workload": f"generate{count}", "wall_tokens_per_s": rate}
        self._gain(row, "device_tokens_per_s", 0.95)
        return row

    def gguf(self, name, kind):
        whole, file = (self._options.folder / f"{name}-{x.lower()}.gguf" for x in ("F16", kind))
        unfinished = file.with_suffix(".partial")
        if not whole.exists():
            write_f16_gguf(unfinished, DECODERS[name])
            unfinished.rename(whole)
        if not file.exists():
            command = ["llama-quantize", whole, unfinished, kind]
            subprocess.run(command, capture_output=True, check=True)
            unfinished.rename(file)
        self._tune(file, peers=["llama-cpp"])
        for row in self._rows(file.stem):
            near_the_floor = (name, kind, row["workload"]) == ("8b", "F16", "tg128")
            self._gain(row, "llama_bench_tokens_per_s", 1 if near_the_floor else 1.3)
            yield row


def main():
    parser = tuning_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=DECODERS, default=["135m", "1b", "8b"])
    parser.add_argument("--gguf", nargs="*", choices=GGUF_TYPES, default=GGUF_TYPES)
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    parser.add_argument("--cpu", action="store_true", help="use the cpu backend, in fp32")
    parser.add_argument("--folder", type=Path, default=".tunebench/language", help="for the models")
    parser.add_argument("--csv", type=Path, default=Path(__file__).parent / "results/language.csv")
    options, flags = parser.parse_known_args()
    benchmark, rows = Benchmark(options, flags), []
    for name in options.models:
        for part in (benchmark.checkpoint(name), *(benchmark.gguf(name, x) for x in options.gguf)):
            for row in part:
                store(options.csv, row, COLUMNS, CASE)
                rows.append(row)
    print_header(*COLUMNS[1:])
    for row in rows:
        print_row(*map(row.get, COLUMNS[1:]))
    return print_targets(benchmark.targets)


if __name__ == "__main__":
    sys.exit(main())
