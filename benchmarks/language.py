"""A decoder's plans against the fastest PyTorch, and its decode against the bandwidth floor.

    tunebench tune --config config/language.yaml && python benchmarks/language.py [RESULTS]

The floor is the time to move each step's bytes once, at the bandwidth that the run measured.
Needs that card. Exits with 1 on a miss.
"""

import sys
import time
from pathlib import Path

import numpy as np

import tunebench
from tunebench.devices.cards import usable_cards
from tunebench.devices.identity import identify
from tunebench.frontends.network import Workload
from tunebench.names import full_name
from tunebench.report.results import HostResults
from tunebench.report.tables import figure
from tunebench.store.folder import Store
from tunebench.tuning.peer_comparison import peer_comparisons

MODEL, SOURCE, MATH = "smollm2", "builtin://smollm2", "fp16"
TARGETS = {"pp512": 1.0, "tg128": 1.5}


def generate_tokens_per_s(folder, count=128):
    """Whole calls, which also read each step's logits and choose a token on the host."""
    model, prompt = tunebench.load(SOURCE, folder, math=MATH, strict=True), np.ones((1, 1), int)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        model.generate(prompt, count, eos_token_id=[])
        seconds.append(time.perf_counter() - start)
    return count / np.median(seconds[1:])


def main(folder="results"):
    results = HostResults.read(Store(Path(folder)), identify(usable_cards()[0]).name)
    found = {(c.job.model, c.job.batch, c.job.math): c for c in peer_comparisons(results.view)}
    cases = {label: found.get((full_name(MODEL, label), 1, MATH)) for label in TARGETS}
    if not all(cases.values()) or not results.ceilings:
        sys.exit(f"{folder} lacks a plan, a peer or the ceilings. Run config/language.yaml first.")

    print("| workload | fastest peer | peer tokens/s | plan tokens/s | gain |", end="")
    print(" driver-only gain | target |\n|---|---|" + "--:|" * 5)
    for label, case in cases.items():
        tokens = Workload.from_label(label).tokens
        rates = (f"{1e3 * tokens / row.median_ms:,.0f}" for row in (case.peer, case.plan))
        gains = (figure(case.speed_up(row), 3) for row in (case.plan, case.driver_only))
        cells = label, case.peer.candidate, *rates, *gains, f"≥ {TARGETS[label]}"
        print("|", " | ".join(cells), "|")

    decode, bandwidth = cases["tg128"].plan, results.ceilings.gib_per_s * 2**30
    step_us, step_bytes = 1e3 * decode.median_ms / 128, decode.bytes / 128
    floor_us = 1e6 * step_bytes / bandwidth
    print(
        f"\nA step moves {step_bytes / 1e6:.0f} MB, which takes {floor_us:.0f} µs at "
        f"{bandwidth / 1e12:.2f} TB/s. It runs in {step_us:.0f} µs, {step_us / floor_us:.1f} times "
        "that floor."
    )
    print(f"`generate` gives {generate_tokens_per_s(folder):,.0f} tokens/s.")
    return any(case.speed_up(case.plan) < TARGETS[label] for label, case in cases.items())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
