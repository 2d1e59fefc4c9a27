"""Upstream models, tuned in fp16 as a user would, beside their modules at PyTorch's fastest.

    python benchmarks/zoo.py [--models NAME...] [--held-out NAME...] [--any-size NAME...]

It replaces the rows of results/zoo.csv and results/held_out.csv that it measures. `device_ms` is
what calls sustain back to back, and `call_ms` the slower of a synchronised call on CuPy arrays and
on PyTorch tensors. `default_ms` and `driver_only_ms` are as the plan states them. Needs a GPU,
CuPy, PyTorch, timm, transformers and onnxscript. Exits with 1 on a miss.
"""

import sys
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from any_size import AnySize
from harness import card, timing
from harness.figures import Target, print_header, print_row, store
from harness.models import HELD_OUT, MODELS, ZOO
from harness.peers import GraphedPeer
from harness.plans import TunedModel, load_together, with_call_ms
from harness.run import CORES, parser_for, run
from harness.workers import Worker

from tunebench.ir.precision import PRECISIONS

RESULTS = Path(__file__).parent / "results"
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


class Zoo:
    def __init__(self, folder, names, output):
        self._folder, self._names, self._output, self._rows = folder, names, output, []
        self._kernel_gains = []
        self.tunes = {name: (name, MODELS[name].size_keys | {"batches": BATCHES}) for name in names}

    def start_peers(self):
        cases = [
            (n, batch, x) for n in self._names for batch in BATCHES for x in MODELS[n].variants
        ]
        folder, threads = self._folder, max(1, CORES // len(cases))
        self._peers = {
            case: Worker(folder, "{}-{}-{}".format(*case), GraphedPeer, folder, *case, threads)
            for case in cases
        }
        return self._peers.values()

    def start_plans(self):
        folder = self._folder
        self._plans = {
            name: Worker(folder, name, TunedModel, folder, name, name, card.MATH)
            for name in self._names
        }
        return self._plans.values()

    def warm_up(self):
        load_together(self._plans.values())

    def measure(self):
        timers = {}
        for name, batch in product(self._names, BATCHES):
            timers[name, batch] = partial(self._plans[name].ask, "time", batch)
            for case in ((name, batch, variant) for variant in MODELS[name].variants):
                timers[case] = partial(self._peers[case].ask, "time")
        timed = timing.in_rounds(timers)
        print_header(*PRINTED)
        for name, batch in product(self._names, BATCHES):
            if row := timed[name, batch]:
                peers = {variant: timed[name, batch, variant] for variant in MODELS[name].variants}
                self._rows.append(row := with_call_ms(row) | _fastest(name, peers))
                store(self._output, row, COLUMNS, ["card", "model", "batch", "math"])
                print_row(*map(row.get, PRINTED))
        for worker in self._plans.values():
            self._kernel_gains += worker.ask("kernel_gains") or []

    @property
    def _paired(self):
        return [row for row in self._rows if "peer" in row]

    def _all_right(self, what):
        right = sum(row["rel_error"] <= MOST_ERROR for row in self._paired)
        return Target(f"{what} that are right and have a peer", right, "≥", len(self.tunes) * 2)

    def targets(self):
        rows, paired = self._rows, self._paired
        yield self._all_right("cases")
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


class HeldOut(Zoo):
    def targets(self):
        yield self._all_right("held-out cases")
        gains = _by_case(self._paired, lambda row: row["peer_call_ms"] / row["call_ms"])
        yield _worst("gain of a held-out call", gains, "≥", 1)
        yield _mean("gain of a held-out call", gains.values(), 1.3)


def _fastest(name, peers):
    right = []
    for variant, row in peers.items():
        if row and row["peer_error"] <= MOST_ERROR:
            right.append(row | {"peer": variant})
        elif row:
            print(f"{name}'s {variant} has an error of {row['peer_error']:.2g}.")
    return min(right, key=lambda row: row["peer_call_ms"], default={})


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
    for flag, models in ("--models", ZOO), ("--held-out", HELD_OUT):
        choices = {"choices": models, "default": [*models], "metavar": "NAME"}
        parser.add_argument(flag, nargs="*", **choices, help="of %(choices)s")
    parser.add_argument(
        "--any-size",
        nargs="*",
        choices=ZOO,
        metavar="NAME",
        help="run any_size.py on its text and these, in the same tune",
    )
    parser.add_argument("--output", type=Path, default=RESULTS, help="the CSV files' folder")
    options, flags = parser.parse_known_args()
    parts = (Zoo, options.models, "zoo.csv"), (HeldOut, options.held_out, "held_out.csv")
    benchmarks = [
        kind(options.folder, names, options.output / file) for kind, names, file in parts if names
    ]
    if options.any_size is not None:
        benchmarks.append(AnySize(options.folder, options.any_size))
    return run(benchmarks, options, flags)


if __name__ == "__main__":
    sys.exit(main())
