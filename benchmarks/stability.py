"""Do independent tunes agree, and does tuning again keep its picks?

    python benchmarks/stability.py [FLAG...]

Tunes ResNet-18 and MiniLM five times into empty folders, then once more over the first. The flags
go to `tunebench tune` in place of USUAL_FLAGS. Exits with 1 on a miss.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RUNS = 5
LATENCY_SPREAD, CHANGED_PICKS = 0.02, 0.02
USUAL_FLAGS = "--id resnet18 --id minilm --batch 1 --batch 32 --math fp16"


def tune(results, flags):
    """Each entry of the plans, by model, batch and math."""
    command = [sys.executable, "-m", "tunebench", "tune"]
    command += ["--energy-seconds", "0", "--no-ceilings"]  # Neither bears on the picks.
    subprocess.run([*command, "--results", results, *flags], check=True, stdout=subprocess.DEVNULL)
    return {
        (path.stem, entry["batch"], entry["math"]): entry
        for path in sorted(results.glob("*/tuned/*.json"))
        for entry in json.loads(path.read_text())["entries"]
    }


def picks(entries):
    return [(step["backend"], step["candidate"]) for e in entries.values() for step in e["steps"]]


def print_disagreements(entries):
    for steps in zip(*(entry["steps"] for entry in entries), strict=True):
        if len({step["candidate"] for step in steps}) > 1:
            print(*steps[0]["boundaries"], *(step["candidate"] for step in steps))


def main(flags):
    with tempfile.TemporaryDirectory() as folder:
        folders = [Path(folder, str(run)) for run in range(RUNS)]
        with ThreadPoolExecutor(2) as pool:  # They take turns on the card.
            started = [pool.submit(tune, results, flags) for results in folders]
            started[0].result()
            again = pool.submit(tune, folders[0], [*flags, "--remeasure"]).result()
        runs = [each.result() for each in started]

    print(
        "| model | batch | math | tuned ms in each run | slowest over fastest "
        "|\n|---|--:|---|---|--:|"
    )
    spreads = []
    for key in runs[0]:
        times = [run[key]["median_ms"] for run in runs]
        spreads.append(max(times) / min(times) - 1)
        print(
            "| {} | {} | {} |".format(*key),
            *(f"{ms:.4f}" for ms in times),
            f"| {spreads[-1]:.1%} |",
        )
    for key, spread in zip(runs[0], spreads, strict=True):
        if spread > LATENCY_SPREAD:
            print("\nThe picks that differ for {} at batch {} in {}:".format(*key))
            print_disagreements([run[key] for run in runs])
    changed = [old != new for old, new in zip(picks(runs[0]), picks(again), strict=True)]
    print(f"\nTuning again changed {sum(changed)} of {len(changed)} picks.")
    return int(max(spreads) > LATENCY_SPREAD or sum(changed) / len(changed) >= CHANGED_PICKS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or USUAL_FLAGS.split()))
