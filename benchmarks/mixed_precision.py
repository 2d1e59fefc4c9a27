"""A limit on the error that all-tf32 fails, and that a mixed plan meets while beating all-fp32.

    python benchmarks/mixed_precision.py [SOURCE]

Tunes batch 32 in fp32 and tf32, and then again with half of tf32's error as the limit. Needs a GPU
from sm80 on. Exits with 1 on a miss.
"""

import subprocess
import sys
import tempfile

import polars as pl


def whole_models(source, results, *flags):
    command = [sys.executable, "-m", "tunebench", "tune", source, "--results", results, *flags]
    command += ["--batch", "32", "--math", "fp32", "--math", "tf32"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return pl.read_parquet(f"{results}/*/timings.parquet").filter(boundary="model", status="ok")


def main(source="hf://timm/resnet18.a1_in1k"):
    with tempfile.TemporaryDirectory() as results:
        limit = whole_models(source, results).filter("selected", math="tf32")["rel_error"][0] / 2
        rows = whole_models(source, results, "--max-error", str(limit)).filter(backend="mixed")
    found = {row["candidate"]: row for row in rows.iter_rows(named=True)}
    print(f"The limit is {limit:.1e}.\n\n| plan | ms | error |\n|---|--:|--:|")
    for name, row in found.items():
        print(f"| {name} | {row['median_ms']:.3f} | {row['rel_error']:.1e} |")
    if "mixed" not in found:
        return 1
    within = found["mixed"]["rel_error"] <= limit < found["tf32"]["rel_error"]
    return int(not within or found["mixed"]["ci_high_ms"] >= found["fp32"]["ci_low_ms"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
