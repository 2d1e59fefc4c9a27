"""How long Snakemake takes to list 5,000 due jobs. It needs no GPU. Exits with 1 on a miss."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT_S = 15
CONFIG = {
    "models": [{"id": f"net{n}", "source": "builtin://segmentation"} for n in range(10)],
    "backends": ["cpu"],
    "batches": list(range(1, 251)),  # A measurement and a confirmation for each.
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        command = [sys.executable, "-m", "snakemake", "tune", "--dry-run", "--directory", folder]
        command += ["--configfile", f"{folder}/config.json"]
        start = time.perf_counter()
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True
        )
        seconds = time.perf_counter() - start
    jobs = int(re.findall(r"^total\s+(\d+)", done.stdout + done.stderr, re.MULTILINE)[0])
    print(f"A dry run of {jobs} jobs took {seconds:.1f} s.")
    return int(jobs < 5000 or seconds >= LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
