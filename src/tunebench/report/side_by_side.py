"""The table of several hosts' plans, side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunebench.report.results import HostResults
from tunebench.report.tables import Section, Table, figure, ratio_figure
from tunebench.report.whole_model import NOTHING_CONFIRMED, stale_plans

CAPTION = (
    "Each host's plan, in ms of device time, and the ratio of that to the row's fastest host. A "
    "blank was not measured there."
)
Work = tuple[str, str, int, str, str]
"""A model's id, workload, batch, math and structure."""


@dataclass(frozen=True)
class _Timing:
    ms: float
    marks: list[str]


def _timings(results: HostResults) -> Iterator[tuple[Work, _Timing]]:
    stale = stale_plans(results)
    for plan in results.plans:
        model = plan.model
        rows = {(x.batch, x.math, x.row.median_ms): x.row for x in results.options[model.full_name]}
        for entry in plan.entries:
            row = rows.get((entry.batch, entry.math, entry.median_ms))
            marks = {
                "seeded": model.seeded,
                "stale": (model.full_name, entry.batch, entry.math) in stale,
                "throttled": row and row.throttled,
                "unstable": row and row.warning,
                f"on {entry.choice}": not entry.steps,
            }
            math = entry.math + " (cold cache)" * (entry.fingerprint.get("cache") == "cold")
            work = model.id, model.workload or "", entry.batch, math, model.structure
            yield work, _Timing(entry.median_ms, [mark for mark, holds in marks.items() if holds])


def _cells(work: Work, by_host: dict[str, _Timing], hosts: Sequence[str]) -> dict[str, object]:
    cells: dict[str, object] = dict(zip(("model", "workload", "batch", "math"), work, strict=False))
    fastest = min(timing.ms for timing in by_host.values())
    for host in hosts:
        timing = by_host.get(host)
        cells[f"{host} ms"] = timing and figure(timing.ms)
        cells[f"{host} ratio"] = timing and ratio_figure(timing.ms / fastest) * (len(by_host) > 1)
        cells[f"{host} note"] = timing and ", ".join(timing.marks)
    return cells


def side_by_side(everyone: Sequence[HostResults]) -> list[Section]:
    """Empty for one host. A row is one model's shapes and work."""
    timings: dict[Work, dict[str, _Timing]] = {}
    for results in everyone:
        for work, timing in _timings(results):
            timings.setdefault(work, {})[results.host.name] = timing
    hosts = [results.host.name for results in everyone]
    shared_first = sorted(timings, key=lambda work: (len(timings[work]) == 1, work))
    table = Table.of(_cells(work, timings[work], hosts) for work in shared_first)
    return [Section("Side by side", CAPTION, table, NOTHING_CONFIRMED)] if hosts[1:] else []
