"""Peak private memory (RssAnon) and time of `inspect`, `load` and the float64 reference.

    python benchmarks/host_memory.py

It needs Linux and no GPU. The checkpoints are Llama-shaped, in bf16, and sparse files of zeros.
"""

import sys
import tempfile
from pathlib import Path

from harness.decoders import DECODERS, write_checkpoint
from harness.memory import watched

STOP_AT = 8e9
LOAD = "import sys, tunebench; model = tunebench.load(sys.argv[1], backend='cpu')"
REFERENCE = """
import sys, numpy
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.reference import exact_model
exact_model(open_network(sys.argv[1]).graph(Workload(prompt_tokens=8)), [numpy.ones((1, 8), int)])
"""
WORK = {
    ("8b", "inspect"): ["-m", "tunebench", "inspect"],
    ("300m", "load"): ["-c", LOAD],
    ("300m", "load, and a call on the CPU"): ["-c", f"{LOAD}; model([[1, 2, 3]])"],
    ("300m", "reference"): ["-c", REFERENCE],
    ("1b", "reference"): ["-c", REFERENCE],
}


def main() -> None:
    for (model, work), arguments in WORK.items():
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), DECODERS[model], seeded=False)
            command = [sys.executable, *arguments, folder]
            status, seconds, peak = watched(command, stop_at_bytes=STOP_AT)
        if status and peak <= STOP_AT:
            sys.exit(f"{arguments} failed.")
        print(
            f"{model} {work}: {peak / 1e9:.2f} GB, {peak / DECODERS[model].parameters:.2f} bytes a "
            f"parameter, {seconds:.1f} s{', stopped' * (peak > STOP_AT)}"
        )


if __name__ == "__main__":
    main()
