"""Sizes that were not tuned beside a tune at exactly that size, and text of mixed lengths.

    python benchmarks/any_size.py [--models NAME...]

Each model is tuned in fp16 at the default sizes. An untuned size is timed as a synchronised call on
PyTorch tensors, and its first call in a new process that finds the cache warm. The text goes to
MiniLM, its ONNX export and `torch.compile(dynamic=True)` as NumPy arrays, and is timed after one
pass. It shares zoo.py's folder and needs. Exits with 1 on a miss.
"""

import sys
from functools import partial

import numpy as np
from harness import card, timing
from harness.figures import Target, print_header, print_row
from harness.models import MODELS, TOKEN_IDS, ZOO
from harness.peers import dynamic_peer
from harness.run import load, parser_for, run
from harness.workers import Worker

from tunebench.ir.precision import PRECISIONS

BATCHES, LENGTH, LENGTH_BATCH = (5, 16, 31), 80, 32
TEXT_MODELS = "minilm", "minilm-onnx"
SENTENCES, TEXT_GAINS = {32: 2048, 1: 256}, {32: 4, 1: 8}
"""By the size of a batch."""
CHECKED_BATCHES, COMPILE_THREADS = 4, 4


def exact_id(name, length):
    return f"{name}-seq{length}" if length else f"{name}-exact"


class UntunedSize:
    """One model at one size, under the plan that lacks it and the one that has it."""

    def __init__(self, folder, name, batch, length):
        self._load, self._ids = partial(load, folder, name), (name, exact_id(name, length))
        self._batch, self._arrays = batch, MODELS[name].inputs(batch, length)

    def load(self, compared):
        given, models = card.tensors(self._arrays), [*map(self._load, self._ids[: 1 + compared])]
        self._calls = [partial(model, *given) for model in models]
        if compared:
            if self._batch not in models[1].tuned_batches:
                raise ValueError(f"{self._ids[1]} has no plan for batch {self._batch}.")
            self._error = timing.relative_error(*(call().cpu().numpy() for call in self._calls))

    def time(self):
        untuned_ms, tuned_ms = map(timing.call_ms, self._calls)
        return {"untuned_ms": untuned_ms, "tuned_ms": tuned_ms, "error": self._error}

    def time_first(self):
        return timing.once_ms(self._calls[0])


def mixed_text(size):
    """Token ids and masks, with each batch padded to its longest."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(3.2, 0.6, SENTENCES[size]).round().clip(4, 128).astype(int)
    masks = [(np.arange(x.max()) < x[:, None]).astype(int) for x in lengths.reshape(-1, size)]
    return [(random.integers(*TOKEN_IDS, mask.shape) * mask, mask) for mask in masks]


class MixedText:
    """The text in batches of one size, and what runs it."""

    def __init__(self, size):
        self._batches = mixed_text(size)

    def load(self, make, *arguments):
        self._call = make(*arguments)
        real = [self._call(ids, mask)[mask == 1] for ids, mask in self._batches]
        self._outputs = np.concatenate(real[:CHECKED_BATCHES])

    def time(self):
        return {"rate": timing.sentences_per_s(self._call, self._batches)}

    def outputs(self):
        return self._outputs


class AnySize:
    def __init__(self, folder, names):
        self._folder, self._ratios, self._firsts, self._gains, self._errors = folder, [], [], {}, []
        self._cases = [(name, batch, None) for name in names for batch in BATCHES]
        self.tunes = {name: (name, {}) for name in TEXT_MODELS}
        for name in names:
            keys = ZOO[name].size_keys
            self.tunes.setdefault(name, (name, keys))
            self.tunes[exact_id(name, None)] = name, keys | {"batches": BATCHES}
        for name in dict.fromkeys([*TEXT_MODELS, *(x for x in names if ZOO[x].size_keys)]):
            self._cases.append((name, LENGTH_BATCH, LENGTH))
            keys = {"sequence_length": LENGTH, "batches": [LENGTH_BATCH]}
            self.tunes[exact_id(name, LENGTH)] = name, keys

    def _text_worker(self, name, size):
        return Worker(self._folder, f"text-{name}-{size}", MixedText, size)

    def _size_workers(self, title):
        folder = self._folder
        return [
            Worker(folder, f"{title}-{name}-{batch}", UntunedSize, folder, name, batch, length)
            for name, batch, length in self._cases
        ]

    def start_peers(self):
        self._peers = {size: self._text_worker("peer", size) for size in SENTENCES}
        for peer in self._peers.values():
            peer.begin("load", dynamic_peer, "minilm", COMPILE_THREADS)
        return self._peers.values()

    def start_plans(self):
        self._warm, self._fresh = self._size_workers("warm"), self._size_workers("fresh")
        self._texts = {(n, x): self._text_worker(n, x) for x in SENTENCES for n in TEXT_MODELS}
        return [*self._warm, *self._fresh, *self._texts.values()]

    def warm_up(self):
        for (name, _), worker in self._texts.items():
            worker.begin("load", load, self._folder, name, name)
        for worker in self._warm:
            worker.begin("load", True)
        for warm, fresh in zip(self._warm, self._fresh, strict=True):
            warm.wait()  # It fills the cache.
            fresh.begin("load", False)
        for worker in (*self._fresh, *self._texts.values()):
            worker.wait()

    def measure(self):
        workers = *self._warm, *self._peers.values(), *self._texts.values()
        timed = timing.in_rounds({each: partial(each.ask, "time") for each in workers})
        print_header("model", "batch", "length", "ms", "tuned ms", "ratio", "first ms", "error")
        for case, warm, fresh in zip(self._cases, self._warm, self._fresh, strict=True):
            if timed[warm] and (first_ms := fresh.ask("time_first")):
                untuned_ms, tuned_ms, error = timed[warm].values()
                self._ratios.append(untuned_ms / tuned_ms)
                self._firsts.append(first_ms)
                self._errors.append(error)
                print_row(*case, untuned_ms, tuned_ms, self._ratios[-1], first_ms, error)

        print_header("model", "batch", "sentences/s", "the peer's", "gain", "error")
        for (name, size), worker in self._texts.items():
            if timed[worker]:
                rate, peer, compared = timed[worker]["rate"], self._peers[size], [None] * 3
                if timed[peer]:
                    self._gains[name, size] = gain = rate / timed[peer]["rate"]
                    outputs = worker.ask("outputs"), peer.ask("outputs")
                    self._errors.append(timing.relative_error(*outputs))
                    compared = round(timed[peer]["rate"]), gain, self._errors[-1]
                print_row(name, size, round(rate), *compared)

    def targets(self):
        right = sum(error <= PRECISIONS[card.MATH].model_error for error in self._errors)
        cases = len(self._cases) + len(TEXT_MODELS) * len(SENTENCES)
        yield Target("sizes and texts on which both sides agree", right, "≥", cases)
        ratio, first_ms = max(self._ratios, default=None), max(self._firsts, default=None)
        yield Target("an untuned size over a tune at that size, worst", ratio, "≤", 1.15)
        yield Target("ms of its first call, worst", first_ms, "≤", 50)
        for size, least in TEXT_GAINS.items():
            for name in TEXT_MODELS:
                what = f"gain of {name} on mixed text, {size} at a time"
                yield Target(what, self._gains.get((name, size)), "≥", least)


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=ZOO, default=["minilm", "resnet18"], metavar="NAME"
    )
    options, flags = parser.parse_known_args()
    return run([AnySize(options.folder, options.models)], options, flags)


if __name__ == "__main__":
    sys.exit(main())
