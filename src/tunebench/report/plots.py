"""The plots of one model. Each is a chart, or a sentence that says why there is none."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import polars as pl

from tunebench.backends import BACKENDS, is_plugged
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.ir.precision import MATHS
from tunebench.plan.file import Entry, Step
from tunebench.report.answers import Answer
from tunebench.report.candidates import boundary_label
from tunebench.report.drawing import Axis, Chart, Point
from tunebench.report.provenance import NO_CEILINGS
from tunebench.report.results import HostResults
from tunebench.report.tables import figure
from tunebench.report.whole_model import (
    NO_HISTORY,
    NO_PHASES,
    PHASES,
    PastRun,
    past_runs,
    phases_ms,
)
from tunebench.store.records import Ceilings
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job, Row, is_peer
from tunebench.tuning.confirmation import mixed_entry_of
from tunebench.tuning.recommendation import Option, Recommendation, mixes_of

MOST_BARS, MOST_SAMPLES, MOST_DATES = 11, 100, 5
COLOURS = 8
STYLES = {
    name: f"colour{index % COLOURS}"
    for series in ((*MATHS, MIXED_BACKEND), PHASES, (*BACKENDS, "plugin"))
    for index, name in enumerate(series)
}
"""The CSS class of each precision, phase and backend, which is the same in every plot."""
Plot = Chart | str


@dataclass(frozen=True)
class ModelPlots:
    overall: list[Plot]
    cases: dict[str, list[Plot]]
    """By batch and math."""
    first_case: str


def _name(batch: int, math: str) -> str:
    return f"batch {batch}, {math}"


def _spot(option: Option) -> Point:
    return option.row.p95_ms or option.row.median_ms or 0, option.tokens_per_s or option.items_per_s


def latency_against_throughput(options: Sequence[Option], advice: Recommendation) -> Chart:
    limit = advice.budget.max_latency_ms
    latencies, rates = zip(*map(_spot, options), strict=True)
    unit = "tokens" if options[0].tokens else "items"
    chart = Chart(
        "Latency against throughput",
        "Up and to the left is better. A line joins one precision's plans from batch to batch.",
        Axis.log("p95 latency on the device, ms", [*latencies, *filter(None, [limit])]),
        Axis.log(f"{unit} per second of device time", rates),
    )
    for batch in sorted({option.batch for option in options}):
        spots = sorted(_spot(option) for option in options if option.batch == batch)
        chart.line(spots, "guide")
        chart.label(spots[0], f"batch {batch}", above=True)
    for math in MATHS:
        if spots := [_spot(o) for o in options if (o.backend, o.math) == (PLAN_BACKEND, math)]:
            chart.line(spots, STYLES[math])
            chart.legend[math] = STYLES[math]
    for option in options:
        style = chart.legend[option.precision] = STYLES[option.precision]
        if is_peer(option.backend):
            style, chart.legend["a peer"] = f"{style} hollow", "hollow"
        ms, rate = _spot(option)
        chart.dot((ms, rate), style, f"{option}: {figure(ms)} ms, {figure(rate)} {unit}/s")
    if limit:
        chart.line([(limit, chart.y.low), (limit, chart.y.high)], "limit", f"{limit:g} ms")
        chart.legend["latency limit"] = "limit"
    if advice.best:
        chart.dot(_spot(advice.best), "ring", radius=9)
        chart.legend["recommended"] = "ring"
    return chart


def roofline(timed: pl.DataFrame, ceilings: Ceilings | None) -> Plot:
    rows = timed.filter(
        "selected",
        pl.col("boundary") != WHOLE_MODEL,
        pl.all_horizontal(pl.col("flops", "bytes", "tflop_per_s") > 0),
    ).select("boundary", "batch", "math", pl.col("flops") / pl.col("bytes"), "tflop_per_s")
    if rows.is_empty():
        return "There is no roofline, since no selected boundary has a count of its arithmetic."
    maths = [math for math in MATHS if math in rows["math"]]
    peaks = {m: peak for m in maths if ceilings and (peak := ceilings.tflop_per_s.get(m))}
    slope = ceilings.gib_per_s * 2**30 / 1e12 if ceilings else 0
    ridges = {math: peak / slope for math, peak in peaks.items() if slope}
    roofs = "The roofs are this host's measured ceilings. Cached data can beat the sloped one."
    chart = Chart(
        "Roofline",
        f"The selected kernel of each boundary, at every batch. {roofs if ridges else NO_CEILINGS}",
        Axis.log("FLOPs per byte", [*rows["flops"], *ridges.values()]),
        Axis.log("TFLOP/s", [*rows["tflop_per_s"], *peaks.values()]),
        legend={math: STYLES[math] for math in maths},
    )
    for math, ridge in ridges.items():
        start, peak = max(chart.x.low, chart.y.low / slope), peaks[math]
        corners = [(start, start * slope), (ridge, peak), (chart.x.high, peak)]
        chart.line(corners, f"roof {STYLES[math]}", f"{math}: {figure(peak, 3)} TFLOP/s")
    for boundary, batch, math, intensity, rate in rows.iter_rows():
        tip = f"{boundary}, batch {batch}: {figure(rate, 3)} TFLOP/s"
        chart.dot((intensity, rate), f"{STYLES[math]} faint", tip, radius=3)
    return chart


def time_by_phase(options: Sequence[Option]) -> Plot:
    calls = [o for o in options if any(phases_ms(o.row).values())]
    if not calls:
        return NO_PHASES
    chart = Chart.of_rows(
        "Where the time goes, by phase",
        "A call on NumPy arrays. The figure is its median time from end to end.",
        Axis.linear("share of the time in all phases", [100], "%"),
        [_name(call.batch, call.precision) for call in calls],
    )
    seen: set[str] = set()
    for row, call in enumerate(calls):
        phases = {phase: ms for phase, ms in phases_ms(call.row).items() if ms}
        start, total = 0.0, sum(phases.values())
        for phase, ms in phases.items():
            end = start + 100 * ms / total
            chart.bar(row, start, end, STYLES[phase], f"{phase}: {figure(ms, 3)} ms")
            start = end
        seen.update(phases)
        if call.row.end_to_end_ms:
            chart.label((100, row), f"{figure(call.row.end_to_end_ms, 3)} ms")
    chart.legend = {phase: STYLES[phase] for phase in PHASES if phase in seen}
    return chart


def _origin(step: Step) -> str:
    return "plugin" if is_plugged(step.backend) else step.backend


def time_by_boundary(entry: Entry, case: str) -> Plot:
    alike: dict[tuple[str, float], list[Step]] = {}
    for step in entry.steps:
        if step.median_ms:
            alike.setdefault((step.candidate, step.median_ms), []).append(step)
    if not alike:
        return f"The steps at {case} have no times of their own."
    bars = [
        (
            boundary_label(steps[0].boundaries[0], len(steps)),
            ms * len(steps),
            steps[0].math if entry.choice == MIXED_BACKEND else _origin(steps[0]),
            f"{candidate}, {figure(ms, 3)} ms each",
        )
        for (candidate, ms), steps in alike.items()
    ]
    bars.sort(key=lambda bar: -bar[1])
    total = sum(bar[1] for bar in bars)
    if len(bars) > MOST_BARS:
        bars, rest = bars[: MOST_BARS - 1], bars[MOST_BARS - 1 :]
        bars.append(("all the others", sum(bar[1] for bar in rest), "others", f"{len(rest)} kinds"))
    chart = Chart.of_headed_rows(
        f"Where the time goes, by boundary: {case}",
        f"Timed one by one, the steps add up to {figure(total, 3)} ms. "
        f"Together they take {figure(entry.median_ms, 3)} ms. Names are as under Candidates.",
        Axis.linear("ms", [bar[1] for bar in bars]),
        [bar[0] for bar in bars],
    )
    for row, (name, ms, series, tip) in enumerate(bars):
        chart.bar(row, 0, ms, STYLES.get(series, "others"), f"{name}: {tip}")
        chart.label((ms, row), f"{ms / total:.0%}")
    chart.legend = {name: STYLES[name] for name in sorted({bar[2] for bar in bars} & STYLES.keys())}
    return chart


def _deviations(samples: Sequence[float], median: float) -> list[tuple[int, float]]:
    """Each with its place in time. Of very many, evenly spaced ranks with both extremes."""
    ranked = sorted(enumerate(samples), key=lambda pair: pair[1])
    kept = {*ranked[:: ceil(len(ranked) / MOST_SAMPLES)], ranked[-1]}
    return [(place, 100 * (ms / median - 1)) for place, ms in sorted(kept)]


def sample_distributions(rows: Sequence[Row], case: str) -> Plot:
    sampled = [
        (row, _deviations(row.samples_ms, row.median_ms))
        for row in rows
        if row.samples_ms and row.median_ms
    ]
    if not sampled:
        return f"No samples were kept at {case}."
    spread = [percent for _, deviations in sampled for _, percent in deviations]
    chart = Chart.of_rows(
        f"Samples of the whole model: {case}",
        "A dot is a sample, and the later it was taken the lower it lies in its row. "
        "The figure is the row's median.",
        Axis.linear("distance from the row's median", [-1, 1, *spread], "%"),
        [str(row.backend if is_peer(row.backend) else row.candidate) for row, _ in sampled],
    )
    for index, (row, deviations) in enumerate(sampled):
        count = len(row.samples_ms or ())
        points = [(x, index + 0.6 * ((place + 0.5) / count - 0.5)) for place, x in deviations]
        style = "others" if is_peer(row.backend) else "ours"
        chart.cloud(points, style, f"{row.candidate}: {count} samples")
        chart.label((chart.x.high, index), f"{figure(row.median_ms, 3)} ms")
    return chart


def history(runs: Sequence[PastRun], case: str) -> Plot:
    if not runs:
        return NO_HISTORY
    dates = [run.measured_at[5:16].replace("T", " ") for run in runs]
    chart = Chart(
        f"History: {case}",
        "The whole model in each run. A ring marks a run whose fingerprint had changed.",
        Axis.slots("run, by its date in UTC", dates, every=ceil(len(runs) / MOST_DATES)),
        Axis.linear("median ms", [max(run.ms, run.default_ms or 0) for run in runs]),
        legend={"kept plan": "ours", "default plan": "others"},
    )
    series: dict[str, list[float | None]] = {
        "others": [run.default_ms for run in runs],
        "ours": [run.ms for run in runs],
    }
    for style, times in series.items():
        if points := [(index, ms) for index, ms in enumerate(times) if ms]:
            chart.line(points, style)
            for index, ms in points:
                chart.dot((index, ms), style, f"{runs[index].run_id}: {figure(ms)} ms")
    for index, run in enumerate(runs):
        if run.changed:
            chart.dot((index, run.ms), "ring", run.changed, radius=9)
    return chart


def plots_of(results: HostResults, answer: Answer) -> ModelPlots:
    view, model, advice = results.view, answer.plan.model.full_name, answer.advice
    options = sorted(results.options[model], key=lambda o: (o.batch, MATHS.index(o.math)))
    shards = {shard.header.job: shard for shard in view.confirmations(model)}
    peers: dict[tuple[int, str], list[Row]] = {}
    for option in (option for option in options if is_peer(option.backend)):
        peers.setdefault((option.batch, option.math), []).append(option.row)

    plots: dict[str, list[Plot]] = {}
    for entry in (entry for entry in answer.plan.entries if entry.steps):
        job = Job(view.host, model, PLAN_BACKEND, entry.batch, entry.math)
        name = _name(entry.batch, entry.math)
        rows = [row for row in shards[job].rows if row.boundary == WHOLE_MODEL]
        plots[name] = [
            time_by_boundary(entry, name),
            sample_distributions(rows + peers.pop((entry.batch, entry.math), []), name),
            history(past_runs(view, job), name),
        ]
    for case, rows in peers.items():  # Those that have no plan beside them.
        plots[_name(*case)] = [sample_distributions(rows, _name(*case))]
    for shard in mixes_of(view, model):
        if mix := mixed_entry_of(shard):
            name = _name(mix.batch, MIXED_BACKEND)
            plots[name] = [time_by_boundary(mix, name), sample_distributions(shard.rows, name)]
    favourite = advice.best or advice.runner_up or options[0]
    overall = [
        latency_against_throughput(options, advice),
        roofline(results.timed(model), results.ceilings),
        time_by_phase(options),
    ]
    return ModelPlots(overall, plots, _name(favourite.batch, favourite.precision))
