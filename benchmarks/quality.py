"""What 8 bits cost a trained model under a budget, and what they gain, at batch 32.

    python benchmarks/quality.py SOURCE SAMPLES UNSEEN --min-agreement 0.98
    python benchmarks/quality.py SOURCE SAMPLES UNSEEN --min-cosine 0.98 --task embedding

SAMPLES go to the tune. Each plan is then compared with fp32 on UNSEEN, which is a .safetensors file
of other real inputs. The row `chosen` is what `load` runs unasked. Needs a GPU and PyTorch. Exits
with 1 on a miss.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from harness import card, timing
from harness.figures import Target, print_header, print_row, print_targets
from harness.flags import tuning_parser
from safetensors.numpy import load_file

import tunebench
from tunebench.plan.file import Plan

BATCH, MATHS = 32, ("fp16", "int8", "fp8")


def figures(found, wanted):
    lengths = np.linalg.norm(found, axis=-1) * np.linalg.norm(wanted, axis=-1)
    cosines = (found * wanted).sum(-1) / lengths
    agreeing = found.argmax(-1) == wanted.argmax(-1)
    return float(agreeing.mean()), float(cosines.mean()), float(cosines.min())


def times(model, tensors):
    call = partial(model, **tensors)
    return {"device_ms": timing.sustained_ms(call), "call_ms": timing.call_ms(call)}


def main():
    parser = tuning_parser(__doc__)
    for name in ("source", "samples", "unseen"):
        parser.add_argument(name)
    parser.add_argument("--task", default="auto")
    parser.add_argument("--results", type=Path, default=".tunebench/quality")
    parser.add_argument("--math", nargs="+", default=MATHS)
    options, flags = parser.parse_known_args()

    command = [sys.executable, "-m", "tunebench", "tune", options.source, "--id", "model", *flags]
    command += ["--task", options.task, "--samples", options.samples, "--batch", str(BATCH)]
    command += ["--math", ",".join(options.math), "--results", options.results]
    subprocess.run(command, stdout=sys.stderr, check=True)

    (path,) = options.results.glob("*/tuned/model.json")
    load = partial(tunebench.load, options.source, task=options.task)
    inputs = load_file(options.unseen)
    maths = [*options.math, *["mixed"] * bool(Plan.read(path).mixed)]
    models = {math: load(path, math=math) for math in maths} | {"chosen": load(path)}
    batch = dict(zip(inputs, card.tensors(x[:BATCH] for x in inputs.values()), strict=True))
    timed = timing.in_rounds({name: partial(times, each, batch) for name, each in models.items()})
    wanted = load(math="fp32")(**inputs)
    found = {name: figures(model(**inputs), wanted) for name, model in models.items()}

    print(f"On {len(wanted)} unseen inputs:")
    print_header("plan", "math", "device_ms", "call_ms", "agreement", "mean cosine", "least cosine")
    for name, model in models.items():
        print_row(name, model.math, *timed[name].values(), *found[name])
    agreement, cosine, _ = found["chosen"]
    if options.task == "embedding":
        return print_targets([Target("mean cosine of the chosen plan", cosine, "≥", 0.99)])
    return print_targets([Target("top-1 agreement of the chosen plan", agreement, "≥", 0.98)])


if __name__ == "__main__":
    sys.exit(main())
