"""Upstream models, tuned in fp16 as a user would, beside their modules at PyTorch's fastest.

    python benchmarks/zoo.py [--models NAME...] [--any-size NAME...]

It replaces the rows of results/zoo.csv that it measures. `device_ms` is what calls sustain back to
back, and `call_ms` the slower of a synchronised call on CuPy arrays and on PyTorch tensors.
`default_ms` and `driver_only_ms` are as the plan states them. Needs a GPU, CuPy, PyTorch, timm,
transformers and onnxscript. Exits with 1 on a miss.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import polars as pl
from any_size import AnySize
from harness import card, timing
from harness.figures import Target, print_header, print_row, store
from harness.models import ZOO, source_of
from harness.peers import GraphedPeer, reference_path
from harness.run import CORES, load, parser_for, run
from harness.workers import Worker

from tunebench.frontends import open_network
from tunebench.ir.precision import PRECISIONS
from tunebench.plan.file import Plan

BATCHES = 1, 32
COLUMNS = [
    *("card", "model", "batch", "math", "device_ms", "default_ms", "driver_only_ms", "call_ms"),
    *("numpy_ms", "rel_error", "peer", "peer_device_ms", "peer_call_ms", "peer_numpy_ms"),
]
PRINTED = [
    *("model", "batch", "stated_ms", "device_ms", "default_ms", "cupy_ms", "torch_ms", "numpy_ms"),
    *("rel_error", "peer_device_ms", "peer_call_ms", "peer_numpy_ms", "peer_error"),
]
MOST_ERROR = PRECISIONS[card.MATH].model_error
KERNELS = {"Linear": "products", "Conv": "convolutions", "Attention": "attention"}


class TunedModel:
    """A model under its plan, called on each kind of array."""

    def __init__(self, folder, name):
        self._folder, self._name = folder, name

    def load(self):
        model = load(self._folder, self._name, self._name)
        (path,) = self._folder.glob(f"results/*/tuned/{self._name}.json")
        self._plan, self._calls, self._errors = Plan.read(path), {}, {}
        self._graph = open_network(str(source_of(self._folder, self._name))).graph()
        for batch in set(BATCHES) & set(model.tuned_batches):
            arrays = ZOO[self._name].inputs(batch)
            kinds = card.cupy_arrays(arrays), card.tensors(arrays), arrays
            cupy, torch, numpy = self._calls[batch] = [partial(model, *each) for each in kinds]
            wanted = np.load(reference_path(self._folder, self._name, batch))
            results = cupy().get(), torch().cpu().numpy(), numpy()
            self._errors[batch] = np.max([timing.relative_error(y, wanted) for y in results])

    def kernel_gains(self):
        """The library's best time over ours, with the kind of each distinct boundary."""
        (path,) = self._folder.glob("results/*/timings.parquet")
        rows = pl.read_parquet(path).filter(model=self._name, status="ok")
        best = (
            rows.filter(job_backend=name)
            .group_by("boundary", "batch")
            .agg(pl.min("median_ms").alias(name))
            for name in ("cuda", "library")
        )
        both = next(best).join(next(best), ["boundary", "batch"])
        kinds = {first.name: type(first.op).__name__ for first, *_ in self._graph.groups}
        return [(kinds.get(name), theirs / ours) for name, _, ours, theirs in both.iter_rows()]

    def time(self, batch):
        if batch not in self._calls:
            return None
        (entry,) = (each for each in self._plan.entries if each.batch == batch)
        cupy, torch, numpy = self._calls[batch]
        device_ms = timing.sustained_ms(torch)
        cupy_ms, torch_ms = timing.call_ms(cupy), timing.call_ms(torch)
        return {
            "card": self._plan.host.gpu.name,
            "model": self._name,
            "batch": batch,
            "math": entry.math,
            "stated_ms": entry.median_ms,
            "device_ms": device_ms,
            "default_ms": entry.default_ms,
            "driver_only_ms": entry.driver_only_ms,
            "cupy_ms": cupy_ms,
            "torch_ms": torch_ms,
            "call_ms": max(cupy_ms, torch_ms),
            "numpy_ms": timing.call_ms(numpy),
            "rel_error": float(self._errors[batch]),
        }


class Zoo:
    def __init__(self, folder, names, output):
        self._folder, self._names, self._output, self._rows = folder, names, output, []
        self._kernel_gains = []
        self.tunes = {name: (name, {"batches": BATCHES}) for name in names}
        for name in names:
            if ZOO[name].is_text and not ZOO[name].onnx:
                self.tunes[name][1]["sequence_length"] = ZOO[name].shape[0]

    def start_peers(self):
        cases = [(n, batch, x) for n in self._names for batch in BATCHES for x in ZOO[n].layouts]
        folder, threads = self._folder, max(1, 2 * CORES // len(cases))
        self._peers = {
            case: Worker(folder, "{}-{}-{}".format(*case), GraphedPeer, folder, *case, threads)
            for case in cases
        }
        return self._peers.values()

    def start_plans(self):
        folder = self._folder
        self._plans = {name: Worker(folder, name, TunedModel, folder, name) for name in self._names}
        return self._plans.values()

    def warm_up(self):
        for worker in self._plans.values():
            worker.begin("load")
        for worker in self._plans.values():
            worker.wait()

    def _fastest_peer(self, name, batch):
        right = []
        for layout in ZOO[name].layouts:
            if row := self._peers[name, batch, layout].ask("time"):
                if row["peer_error"] <= MOST_ERROR:
                    right.append(row | {"peer": f"inductor_frozen_graph_{layout}"})
                else:
                    print(f"{name}'s {layout} peer has an error of {row['peer_error']:.2g}.")
        return min(right, key=lambda row: row["peer_call_ms"], default={})

    def measure(self):
        print_header(*PRINTED)
        for name, worker in self._plans.items():
            for batch in BATCHES:
                if row := worker.ask("time", batch):
                    row |= self._fastest_peer(name, batch)
                    self._rows.append(row)
                    store(self._output, row, COLUMNS, ["card", "model", "batch", "math"])
                    print_row(*map(row.get, PRINTED))
            self._kernel_gains += worker.ask("kernel_gains") or []

    def targets(self):
        rows, paired = self._rows, [row for row in self._rows if "peer" in row]
        right = sum(row["rel_error"] <= MOST_ERROR for row in paired)
        yield Target("cases that are right and have a peer", right, "≥", len(self.tunes) * 2)
        for kind in ("cupy_ms", "torch_ms"):
            excess = _by_case(rows, lambda row, kind=kind: row[kind] - 1.03 * row["device_ms"])
            yield _worst(f"{kind} less 1.03 times device_ms", excess, "≤", 0.035)
        gains = _by_case(paired, lambda row: row["peer_numpy_ms"] / row["numpy_ms"])
        yield _worst("gain from NumPy", gains, "≥", 1)
        yield _mean("gain from NumPy", gains.values(), 1.25)
        gains = _by_case(paired, lambda row: row["peer_call_ms"] / row["call_ms"])
        yield _worst("gain of a call", gains, "≥", 1.1)
        yield _mean("gain of a call", gains.values(), 1.5)
        yield _mean("gain of a call at 32", [gains[x] for x in gains if x.endswith(" 32")], 1.35)
        own = _by_case(rows, lambda row: (row["driver_only_ms"] or np.inf) / row["stated_ms"])
        yield _worst("driver_only_ms over the plan's stated time", own, "≤", 1.05)
        for op, what in KERNELS.items():
            gains = [gain for kind, gain in self._kernel_gains if kind == op]
            yield _mean(f"gain of our {what} over the library's", gains, 1)
        slowdowns = _by_case(rows, lambda row: (row["default_ms"] or np.inf) / row["stated_ms"])
        yield _worst("default_ms over the plan's stated time", slowdowns, "≤", 1.5)


def _by_case(rows, figure):
    return {f"{row['model']} at {row['batch']}": figure(row) for row in rows}


def _mean(what, gains, least):
    mean = geometric_mean(gains) if gains else None
    return Target(f"{what}, geometric mean of {len(gains)}", mean, "≥", least)


def _worst(what, figures, sign, limit):
    case = (max if sign == "≤" else min)(figures, key=figures.get, default=None)
    met = sum(Target(what, each, sign, limit).met for each in figures.values())
    return Target(
        f"{what}, worst ({case}; {met} of {len(figures)} hold)", figures.get(case), sign, limit
    )


def main():
    parser = parser_for(__doc__)
    names = {"choices": ZOO, "metavar": "NAME"}
    parser.add_argument("--models", nargs="+", **names, default=[*ZOO], help="of %(choices)s")
    parser.add_argument(
        "--any-size",
        nargs="*",
        **names,
        help="run any_size.py on its text and these, in the same tune",
    )
    parser.add_argument("--csv", type=Path, default=Path(__file__).parent / "results/zoo.csv")
    options, flags = parser.parse_known_args()
    benchmarks = [Zoo(options.folder, options.models, options.csv)]
    if options.any_size is not None:
        benchmarks.append(AnySize(options.folder, options.any_size))
    return run(benchmarks, options, flags)


if __name__ == "__main__":
    sys.exit(main())
