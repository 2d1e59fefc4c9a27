"""The table of a model's timed candidates, boundary by boundary."""

import polars as pl

from tunebench.report.results import BOUNDARY_KEY, IN_USE, HostResults
from tunebench.report.tables import Section, Table, error_figure, figure

SELECTED, TIED = "*", "*="
LEGEND = f"{SELECTED} selected; {TIED} selected, and tied with another"
CAPTION = (
    f"The leading candidates; timings.parquet has all. In the pick column, {LEGEND}. x3 stands "
    "for three boundaries of equal work. ± ms is half the median's 95% interval, and host ms "
    "the cost of a launch outside a CUDA graph."
)


def candidates(results: HostResults, model: str, everything: bool = False) -> Section:
    """For each boundary: the selected candidate, the two fastest, and each backend's best."""
    place = pl.col("median_ms").rank("ordinal")
    leads = (place.over(BOUNDARY_KEY) <= 2) | (place.over(*BOUNDARY_KEY, "backend") == 1)
    table = Table.of(
        {
            "boundary": row["boundary"] + (f" x{row['uses']}" if row["uses"] > 1 else ""),
            "batch": row["batch"],
            "math": row["math"] + " (cold cache)" * (row["cache"] == "cold"),
            "backend": row["backend"],
            "candidate": row["candidate"],
            "median ms": figure(row["median_ms"]),
            "pick": (TIED if row["tie"] else SELECTED) * row["selected"],
            "± ms": figure((row["ci_high_ms"] - row["ci_low_ms"]) / 2, 2),
            "host ms": figure(row["host_overhead_ms"], 2),
            "GiB/s": figure(row["gib_per_s"], 3),
            "TFLOP/s": figure(row["tflop_per_s"], 3),
            "error": error_figure(row["rel_error"]),
        }
        for row in results.timed(model).filter(IN_USE | leads | everything).to_dicts()
    )
    return Section(f"Candidates of {model}", CAPTION, table)
