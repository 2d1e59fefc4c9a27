"""The table of a model's timed candidates, boundary by boundary."""

from typing import Any

import polars as pl

from tunebench.ir.graph import WHOLE_MODEL
from tunebench.plan.file import Entry, by_boundary
from tunebench.report.results import BOUNDARY_KEY, IN_USE, HostResults
from tunebench.report.tables import Section, Table, error_figure, figure
from tunebench.store.rows import PLAN_BACKEND, is_peer
from tunebench.tuning.confirmation import DEFAULT, DRIVER_ONLY

SELECTED, TIED = "*", "*="
LEGEND = f"{SELECTED} selected; {TIED} selected, and tied with another"
CAPTION = (
    f"The leading candidates; timings.parquet has all. In the pick column, {LEGEND}. x3 stands "
    "for three boundaries of equal work. ± ms is half the median's 95% interval, and host ms "
    "the cost of a launch outside a CUDA graph. A pick that is not the fastest says why."
)


def boundary_label(first: str, count: int) -> str:
    """Of boundaries of equal work."""
    return f"{first} x{count}" if count > 1 else first


def _why_picked(row: dict[str, Any], fastest: dict[str, Any], entry: Entry) -> str:
    if row["boundary"] == WHOLE_MODEL:
        if is_peer(fastest["backend"]):
            return f"that is {fastest['backend']}, and the star is among tunebench's own plans"
        if fastest["candidate"] == DRIVER_ONLY and entry.choice != DEFAULT:
            return "that plan is taken only if it clearly wins when the two are timed in turns"
        return entry.why
    if entry.choice == DEFAULT:
        return entry.why
    if fastest["job_backend"] != PLAN_BACKEND:
        return "that time is from an earlier job, and only the finalists are timed side by side"
    why = by_boundary(entry.steps)[row["boundary"]].why.replace("with it ", "with the pick ")
    if fastest["candidate"] in why or not why.startswith("takes "):
        return why
    if entry.steps == entry.driver_only_steps:
        return "the whole model is fastest on tunebench's own kernels alone"
    return f"{why}; the faster one gains too little in the whole model, or is slow to load"


def _why_not_the_fastest(row: dict[str, Any], entries: dict[tuple[int, str], Entry]) -> str:
    fastest = row["fastest"]
    if not (row["selected"] and figure(row["median_ms"]) != figure(fastest["median_ms"])):
        return ""
    behind = row["median_ms"] / fastest["median_ms"] - 1
    why = _why_picked(row, fastest, entries[row["batch"], row["math"]])
    return f"{behind:.1%} slower than {fastest['candidate']}: {why}"


def candidates(results: HostResults, model: str, everything: bool = False) -> Section:
    """For each boundary: the selected candidate, the two fastest, and each backend's best."""
    place = pl.col("median_ms").rank("ordinal")
    leads = (place.over(BOUNDARY_KEY) <= 2) | (place.over(*BOUNDARY_KEY, "backend") == 1)
    fastest = pl.struct("backend", "job_backend", "candidate", "median_ms").sort_by("median_ms")
    rows = results.timed(model).with_columns(fastest=fastest.first().over(BOUNDARY_KEY))
    plans = (plan for plan in results.plans if plan.model.full_name == model)
    entries = {(entry.batch, str(entry.math)): entry for plan in plans for entry in plan.entries}
    table = Table.of(
        {
            "boundary": boundary_label(row["boundary"], row["uses"]),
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
            "why": _why_not_the_fastest(row, entries),
        }
        for row in rows.filter(IN_USE | leads | everything).to_dicts()
    )
    return Section(f"Candidates of {model}", CAPTION, table)
