"""Times a pack from the start of a new process to its first result, with an empty cache.

python benchmarks/cold_start.py resnet18.tunebench 1x3x224x224
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

RUNS = 9
SCRIPT = """
import json, sys, time
marks = [time.time()]
import numpy as np
from tunebench import load
marks.append(time.time())
from tunebench.devices import cards
from tunebench.errors import NoUsableGpuError
try:
    cards.open_context(cards.usable_cards()[0])
except NoUsableGpuError:
    pass
marks.append(time.time())
model = load(sys.argv[1])
marks.append(time.time())
model(np.ones(list(map(int, sys.argv[2].split("x"))), np.int64))
print(json.dumps([*marks, time.time()]))
"""
PHASES = "interpreter", "imports", "driver", "load", "first call"


def one_start(pack, shape):
    """Seconds of each phase. The driver starts apart here, where `load` would overlap it."""
    with tempfile.TemporaryDirectory() as cache:
        environment, start = os.environ | {"TUNEBENCH_CACHE": cache}, time.time()
        printed = subprocess.check_output(
            [sys.executable, "-c", SCRIPT, pack, shape], env=environment
        )
    marks = json.loads(printed)
    return {name: b - a for name, a, b in zip(PHASES, [start, *marks], marks, strict=False)}


if __name__ == "__main__":
    starts = [one_start(*sys.argv[1:]) for _ in range(RUNS)]
    for phase in PHASES:
        print(f"{phase:12} {median(each[phase] for each in starts):.3f} s")
    totals = [sum(each.values()) - each["driver"] for each in starts]
    print(f"All but the driver: {median(totals):.3f} s, and at most {max(totals):.3f} s in {RUNS}")
