"""The tables and sentences of a comparison: what changed, and what changed around it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from tunebench.plan.file import by_boundary
from tunebench.report.tables import Section, Table, error_figure, figure, memory_figure
from tunebench.store.call_comparison import MEMORY_MARGIN, CallComparison
from tunebench.store.comparison import (
    Comparison,
    GroupVerdict,
    HostComparison,
    RowVerdict,
    Verdict,
    grown_error,
)
from tunebench.store.drift import RULED_OUT_BY_SAME
from tunebench.store.gate import Gate
from tunebench.store.pairing import Pair, Pairing
from tunebench.store.rows import PLAN_BACKEND, Job, Row

CHANGED: tuple[Verdict, ...] = (
    *("broken", "slower", "less accurate", "larger", "missing"),
    *("faster", "smaller", "fixed"),
)
VERDICTS: tuple[Verdict, ...] = (*CHANGED, "cannot tell", "same", "only in A", "only in B")
FAULTS = {
    "broken": "fails where A worked",
    "slower": "is slower than A",
    "less accurate": "is less accurate than A",
    "larger": "takes more memory than A",
    "missing": "lacks work that A has",
    "cannot tell": "cannot be shown to be as fast as A",
}
CALL_FIGURES = {
    "call_ms": "call on the device, ms",
    "end_to_end_ms": "call from NumPy, ms",
    "model_memory_bytes": "memory, MiB",
    "peak_memory_bytes": "memory of the process, MiB",
}
MOST_ROWS = 12
NOTABLE_CLOCK_CHANGE = 0.02


def _change(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio - 1:+.1%}"


def _margin(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio - 1:.1%}"


def _picks(row: Row) -> dict[str, tuple[str, str, str]]:
    return {name: (*s.name, s.math) for name, s in by_boundary(row.plan_steps).items()}


def _note(pair: Pair) -> str:
    sides = {"A": pair.before, "B": pair.after}
    notes = [
        f"{row.status} in {side}" + (f": {row.reason}" if row.reason else "")
        for side, row in sides.items()
        if row and row.status != "ok"
    ]
    if notes or not (pair.before and pair.after):
        return "; ".join(notes)
    old, new = _picks(pair.before), _picks(pair.after)
    if errors := grown_error(pair):
        notes.append("the error grew from {} to {}".format(*map(error_figure, errors)))
    if pair.other_model:
        notes.append("the model changed")
    elif old and new:
        changed = sum(old.get(boundary) != pick for boundary, pick in new.items())
        notes.append(f"{changed} of {len(new)} picks changed" if changed else "same picks")
    if pair.before.method != pair.after.method:
        notes.append(f"timed by {pair.before.method}, then by {pair.after.method}")
    if bool(pair.before.throttled) != bool(pair.after.throttled):
        notes.append(f"throttled in {'B' if pair.after.throttled else 'A'}")
    return "; ".join(notes)


def _worst_first(each: RowVerdict | GroupVerdict | CallComparison) -> tuple[int, float]:
    ratio = each.ratio or 1
    return VERDICTS.index(each.verdict), -max(ratio, 1 / ratio)


def _row_table(verdicts: Iterable[RowVerdict], whole: bool) -> Table:
    def cells(each: RowVerdict) -> tuple[str, ...]:
        pair, job, row = each.pair, each.pair.job, each.pair.row
        stage = "confirm" if job.backend == PLAN_BACKEND else "search"
        return (
            each.verdict,
            f"{job.model} b{job.batch} {job.precision}",
            *(() if whole else (row.boundary, stage)),
            f"{row.backend} {row.candidate}",
            *(figure(side.median_ms if side else None) for side in (pair.before, pair.after)),
            _change(each.ratio),
            _margin(each.margin),
            _note(pair),
        )

    place = ("case",) if whole else ("case", "boundary", "stage")
    columns = ("verdict", *place, "candidate", "A ms", "B ms", "change", "margin", "note")
    return Table(columns, [cells(each) for each in sorted(verdicts, key=_worst_first)])


def _call_table(calls: Iterable[CallComparison]) -> Table:
    def cells(each: CallComparison) -> tuple[str, ...]:
        is_memory, sides = each.column in MEMORY_MARGIN, (each.before, each.after)
        figures = (memory_figure(int(x)) if is_memory else figure(x) for x in sides)
        what = each.verdict, str(each.job), CALL_FIGURES[each.column]
        return *what, *figures, _change(each.ratio), _margin(each.margin)

    columns = "verdict", "job", "figure", "A", "B", "change", "margin"
    return Table(columns, [cells(each) for each in sorted(calls, key=_worst_first)])


def _group_table(groups: Iterable[GroupVerdict]) -> Table:
    ordered = sorted(groups, key=lambda each: (each.job is not None, _worst_first(each)))
    rows = [
        (g.verdict, str(g.job or "all"), str(g.rows), _change(g.ratio), _margin(g.margin))
        for g in ordered
    ]
    return Table(("verdict", "job", "rows", "median change", "margin"), rows)


def _gap_table(pairing: Pairing, everything: bool) -> Table:
    """In brief, a model's jobs that share a reason share a line."""
    alike: dict[tuple[Job | str, str], list[Job]] = defaultdict(list)
    for gap in sorted(pairing.gaps, key=lambda g: (not g.verdict, g.reason.startswith("only"))):
        reason = f"{gap.verdict}: {gap.reason}" if gap.verdict else gap.reason
        alike[gap.job if everything else gap.job.model, reason].append(gap.job)
    rows = [
        (f"{first.model}, {1 + len(others)} jobs" if others else str(first), reason)
        for (_, reason), (first, *others) in alike.items()
    ]
    return Table(("job", "why"), rows)


def _values(values: Iterable[str | None]) -> str:
    first, *others = dict.fromkeys(value or "none" for value in values)
    return f"{first} and {len(others)} more" if others else first


def _throttling(rows: Sequence[Row]) -> str:
    throttled = [row for row in rows if row.throttled]
    reasons = sorted({reason for row in throttled for reason in row.throttle_reasons or ()})
    share = f"{len(throttled)} of {len(rows)} rows" if throttled else "none"
    return f"{share} ({', '.join(reasons)})" if reasons else share


def _environment_table(pairing: Pairing) -> Table:
    rows = []
    if pairing.before_host != pairing.after_host:
        rows.append(("host", pairing.before_host, pairing.after_host, ""))
    for name, values in pairing.changed_fields.items():
        old, new = zip(*values, strict=True)
        rows.append((name, _values(old), _values(new), str(len(values))))

    both = [(pair.before, pair.after) for pair in pairing.pairs if pair.before and pair.after]
    timed = [(a, b) for a, b in both if a.status == b.status == "ok"]
    before, after = [a for a, _ in timed], [b for _, b in timed]
    if _throttling(before) != _throttling(after):
        rows.append(("throttled", _throttling(before), _throttling(after), ""))
    clocks = [[row.sm_clock_mhz for row in side if row.sm_clock_mhz] for side in (before, after)]
    if all(clocks):
        old_mhz, new_mhz = (median(side) for side in clocks)
        if abs(new_mhz / old_mhz - 1) > NOTABLE_CLOCK_CHANGE:
            rows.append(("median clock", f"{old_mhz:.0f} MHz", f"{new_mhz:.0f} MHz", ""))
    return Table(("field", "A", "B", "jobs"), rows)


def _tally(verdicts: Iterable[Verdict]) -> str:
    counts = Counter(verdicts)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def host_lines(host: HostComparison) -> list[str]:
    pairing = host.pairing
    tallies = {
        "Whole models": _tally(each.verdict for each in host.models),
        "Calls and memory": _tally(each.verdict for each in host.calls),
        "Jobs": _tally(
            [each.verdict for each in host.groups if each.job]
            + [gap.verdict for gap in pairing.gaps if gap.verdict]
        ),
        "Kernels": _tally(each.verdict for each in host.kernels),
    }
    lines = [f"{name}: {tally}." for name, tally in tallies.items() if tally]
    if pairing.gaps:
        lines.append(f"Jobs not compared: {len({gap.job for gap in pairing.gaps})}.")
    if pairing.shared_jobs:
        lines.append(f"Jobs left out, as A and B hold the same shard: {pairing.shared_jobs}.")
    if pairing.pairs and not pairing.changed_fields:
        lines.append("No fingerprint field changed in the jobs compared.")
    margins = [each.margin for each in host.models + host.groups if each.margin]
    if margins and min(margins) > RULED_OUT_BY_SAME:
        lines.append(
            f"These timings are too noisy or too few to show a change under {min(margins) - 1:.0%}."
            " Measure both again on a quiet host, with --remeasure."
        )
    return lines


def host_sections(host: HostComparison, everything: bool) -> list[Section]:
    """Those that have rows."""

    def cut(title: str, table: Table) -> Section:
        rows = table.rows if everything else table.rows[:MOST_ROWS]
        more = len(table.rows) - len(rows)
        caption = f"{more} more; --all prints them." if more else ""
        return Section(title, caption, Table(table.columns, rows))

    models = [each for each in host.models if everything or each.verdict != "same"]
    calls = [each for each in host.calls if everything or each.verdict in CHANGED]
    groups = [each for each in host.groups if everything or not each.job or each.verdict in CHANGED]
    kernels = [each for each in host.kernels if everything or each.verdict in CHANGED]
    sections = [
        cut("Whole models", _row_table(models, whole=True)),
        cut("Calls and memory", _call_table(calls)),
        cut("Rows taken together", _group_table(groups)),
        cut("Kernels", _row_table(kernels, whole=False)),
        cut("Not compared", _gap_table(host.pairing, everything)),
        Section("Changes in the environment", "", _environment_table(host.pairing)),
    ]
    return [each for each in sections if each.table.rows]


def closing_lines(comparison: Comparison) -> list[str]:
    sides = {"A": comparison.hosts_only_before, "B": comparison.hosts_only_after}
    return [f"Hosts only in {side}: {', '.join(hosts)}." for side, hosts in sides.items() if hosts]


def conclusion(comparison: Comparison, gate: Gate) -> str:
    if regressions := gate.regressions(comparison):
        advice = " If that is meant, pass --allow-missing." * ("missing" in regressions)
        return f"Regression: B {', and '.join(FAULTS[each] for each in regressions)}.{advice}"
    if not comparison.verdicts:
        return "Nothing to judge: the measurements that A and B have in common are the same ones."
    if "slower" in comparison.verdicts:
        return (
            f"No regression found: what is slower is within the threshold of {gate.threshold:g}%."
        )
    return "No regression found."
