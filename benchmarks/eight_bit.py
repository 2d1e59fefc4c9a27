"""Zoo models at batch 32 in int8 and fp8, beside our own fp16 plan and PyTorch's fp8.

    python benchmarks/eight_bit.py [--models NAME...]

It adds its 8-bit rows to results/zoo.csv. Their weights are seeded and their samples random, so
they say nothing of quality: `rel_error` is the distance from the fp16 plan's result. Needs what
zoo.py does. Exits with 1 on a miss.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from harness import card, timing
from harness.figures import Target, print_header, print_row, store
from harness.fp8_peer import Fp8Peer
from harness.models import PLAIN, ZOO, source_of
from harness.run import CORES, parser_for, run
from harness.workers import Worker
from safetensors.numpy import save_file
from zoo import COLUMNS

import tunebench
from tunebench.ir.precision import EIGHT_BIT, PRECISIONS
from tunebench.plan.file import Plan

MODELS, BATCH, SAMPLES = ("resnet50", "bert128", "vit", "bert512"), 32, 4
PRINTED = [
    *("model", "math", "device_ms", "call_ms", "numpy_ms", "rel_error"),
    *("peer_device_ms", "peer_call_ms", "peer_error"),
]


def plan_id(name):
    return f"{name}-8bit"


class TunedModel:
    """A model under its plan in each math."""

    def __init__(self, folder, name):
        self._folder, self._name, self._models = folder, name, {}

    def load(self, math):
        (path,) = self._folder.glob(f"results/*/tuned/{plan_id(self._name)}.json")
        self._plan = Plan.read(path)
        if math in self._plan.maths:
            self._models[math] = tunebench.load(
                source_of(self._folder, self._name), path, math=math
            )

    def time(self, math):
        if not {math, "fp16"} <= self._models.keys():
            return None
        (entry,) = (x for x in self._plan.entries if (x.batch, x.math) == (BATCH, math))
        arrays = ZOO[self._name].inputs(BATCH)
        kinds = card.cupy_arrays(arrays), card.tensors(arrays), arrays
        cupy, torch, numpy = (partial(self._models[math], *each) for each in kinds)
        return {
            "card": self._plan.host.gpu.name,
            "model": self._name,
            "batch": BATCH,
            "math": math,
            "rel_error": float(timing.relative_error(numpy(), self._models["fp16"](*arrays))),
            "device_ms": timing.sustained_ms(torch),
            "default_ms": entry.default_ms,
            "driver_only_ms": entry.driver_only_ms,
            "call_ms": max(timing.call_ms(cupy), timing.call_ms(torch)),
            "numpy_ms": timing.call_ms(numpy),
        }


class EightBit:
    def __init__(self, folder, names, output):
        self._folder, self._names, self._output = folder, names, output
        self._maths, self._rows, self.tunes = ["fp16", *EIGHT_BIT], {}, {}
        for name in names:
            keys = {"batches": [BATCH], "math": self._maths, "samples": str(self._samples(name))}
            if ZOO[name].is_text:
                keys["sequence_length"] = ZOO[name].shape[0]
            self.tunes[plan_id(name)] = name, keys

    def _samples(self, name):
        return self._folder / "models" / f"{name}-samples.safetensors"

    def start_peers(self):
        for name in self._names:
            keys = ("input_ids", "attention_mask") if ZOO[name].is_text else ("pixels",)
            save_file(dict(zip(keys, ZOO[name].inputs(SAMPLES), strict=True)), self._samples(name))
        folder, threads = self._folder, max(1, CORES // len(self._names))
        self._peers = {
            name: Worker(folder, f"{name}-fp8-peer", Fp8Peer, folder, name, BATCH, PLAIN, threads)
            for name in self._names
            if PLAIN in ZOO[name].layouts  # The others are made of convolutions.
        }
        return self._peers.values()

    def start_plans(self):
        folder = self._folder
        self._plans = {x: Worker(folder, plan_id(x), TunedModel, folder, x) for x in self._names}
        return self._plans.values()

    def warm_up(self):
        for math in self._maths:
            for worker in self._plans.values():
                worker.begin("load", math)
            for worker in self._plans.values():
                worker.wait()

    def measure(self):
        print_header(*PRINTED)
        for name, worker in self._plans.items():
            peer = self._peers[name].ask("time") if name in self._peers else None
            for math in self._maths:
                if not (row := worker.ask("time", math)):
                    continue
                self._rows[name, math] = row
                if math in EIGHT_BIT:
                    row |= peer | {"peer": "inductor_frozen_graph_scaled_mm"} if peer else {}
                    store(self._output, row, COLUMNS, ["card", "model", "batch", "math"])
                print_row(*map(row.get, PRINTED))

    def targets(self):
        gains = {}
        for (name, math), row in self._rows.items():
            if math in EIGHT_BIT and row["rel_error"] <= PRECISIONS[math].model_error:
                gain = self._rows[name, "fp16"]["call_ms"] / row["call_ms"]
                gains[name] = max(gain, gains.get(name, 0))
        yield Target("models with an 8-bit plan", len(gains), "≥", len(self._names))
        mean = geometric_mean(gains.values()) if gains else None
        yield Target("gain of the better one's call over fp16, geometric mean", mean, "≥", 1.25)
        yield Target("the least of those gains", min(gains.values(), default=None), "≥", 1)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--csv", type=Path, default=Path(__file__).parent / "results/zoo.csv")
    options, flags = parser.parse_known_args()
    return run([EightBit(options.folder, options.models, options.csv)], options, flags)


if __name__ == "__main__":
    sys.exit(main())
