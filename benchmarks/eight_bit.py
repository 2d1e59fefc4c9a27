"""Zoo models at batch 32 in int8 and fp8, beside our own fp16 plan and PyTorch's fp8.

    python benchmarks/eight_bit.py [--models NAME...]

It adds its 8-bit rows to results/zoo.csv. Their weights are seeded and their samples random, so
they say nothing of quality: `rel_error` is the distance from the module's fp32 result. Needs what
zoo.py does. Exits with 1 on a miss.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from harness import timing
from harness.figures import Target, print_header, print_row, store
from harness.fp8_peer import Fp8Peer
from harness.models import CHANNELS_LAST, ZOO
from harness.peers import save_reference
from harness.plans import TunedModel, load_together, with_call_ms
from harness.run import CORES, parser_for, run
from harness.workers import Worker
from safetensors.numpy import save_file
from zoo import COLUMNS, RESULTS

from tunebench.ir.precision import EIGHT_BIT, PRECISIONS

MODELS, BATCH, SAMPLES = ("resnet50", "bert128", "vit", "bert512"), 32, 4
PRINTED = [
    *("model", "math", "device_ms", "call_ms", "numpy_ms", "rel_error"),
    *("peer_device_ms", "peer_call_ms", "peer_error"),
]


def plan_id(name):
    return f"{name}-8bit"


class EightBit:
    def __init__(self, folder, names, output):
        self._folder, self._names, self._output = folder, names, output
        self._maths, self._rows, self.tunes = ["fp16", *EIGHT_BIT], {}, {}
        for name in names:
            keys = {"batches": [BATCH], "math": self._maths, "samples": str(self._samples(name))}
            self.tunes[plan_id(name)] = name, keys | ZOO[name].size_keys

    def _samples(self, name):
        return self._folder / "models" / f"{name}-samples.safetensors"

    def start_peers(self):
        for name in self._names:
            keys = ("input_ids", "attention_mask") if ZOO[name].is_text else ("pixels",)
            save_file(dict(zip(keys, ZOO[name].inputs(SAMPLES), strict=True)), self._samples(name))
        folder, threads = self._folder, max(1, CORES // len(self._names))
        self._peers = {
            name: Worker(folder, f"{name}-fp8-peer", Fp8Peer, folder, name, BATCH, variant, threads)
            for name in self._names
            if (variant := ZOO[name].variants[0]) != CHANNELS_LAST  # The others have no linears.
        }
        references = [
            Worker(folder, f"{name}-reference", save_reference, folder, name, BATCH)
            for name in self._names
            if name not in self._peers  # A peer saves its own.
        ]
        return [*self._peers.values(), *references]

    def start_plans(self):
        folder = self._folder
        self._plans = {
            (name, x): Worker(folder, f"{name}-{x}", TunedModel, folder, name, plan_id(name), x)
            for name in self._names
            for x in self._maths
        }
        return self._plans.values()

    def warm_up(self):
        load_together(self._plans.values())

    def measure(self):
        timers = {case: partial(each.ask, "time", BATCH) for case, each in self._plans.items()}
        peers = {name: partial(each.ask, "time") for name, each in self._peers.items()}
        timed = timing.in_rounds(timers | peers)
        print_header(*PRINTED)
        for name, math in filter(timed.get, self._plans):
            row = self._rows[name, math] = with_call_ms(timed[name, math])
            if math in EIGHT_BIT:
                if peer := timed.get(name):
                    row |= peer | {"peer": f"{ZOO[name].variants[0]}_scaled_mm"}
                store(self._output, row, COLUMNS, ["card", "model", "batch", "math"])
            print_row(*map(row.get, PRINTED))

    def targets(self):
        gains = {}
        for (name, math), row in self._rows.items():
            is_right = row["rel_error"] <= PRECISIONS[math].model_error
            if math in EIGHT_BIT and is_right and (name, "fp16") in self._rows:
                gain = self._rows[name, "fp16"]["call_ms"] / row["call_ms"]
                gains[name] = max(gain, gains.get(name, 0))
        yield Target("models with an 8-bit plan", len(gains), "≥", len(self._names))
        mean = geometric_mean(gains.values()) if gains else None
        yield Target("gain of the better one's call over fp16, geometric mean", mean, "≥", 1.25)
        yield Target("the least of those gains", min(gains.values(), default=None), "≥", 1)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--csv", type=Path, default=RESULTS / "zoo.csv")
    options, flags = parser.parse_known_args()
    return run([EightBit(options.folder, options.models, options.csv)], options, flags)


if __name__ == "__main__":
    sys.exit(main())
