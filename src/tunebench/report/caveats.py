"""What a reader should know before trusting a figure: gaps, rejections, doubts and ties."""

import polars as pl

from tunebench.report.results import BOUNDARY_KEY, IN_USE, HostResults
from tunebench.report.tables import Section, Table
from tunebench.store.rows import PLAN_BACKEND, Job

CANDIDATE = *BOUNDARY_KEY, "backend", "candidate"
UNSTABLE, THROTTLED = pl.col("warning").is_not_null(), pl.col("throttled").fill_null(False)
THROTTLE_REASONS = pl.col("throttle_reasons").list.join(", ").fill_null("").replace("", "low clock")
STATUS_WORDS = {
    "compile_error": "did not compile",
    "timeout": "took too long",
    "out_of_memory": "ran out of memory",
}
LIBRARY_WORDS = {
    r"cuDNN declines: Deselecting execution plan.*": (
        "this cuDNN plan rounds more than the math allows, or its results vary from run to run"
    ),
    r"cuDNN declines: CUDNN_STATUS_NOT_SUPPORTED.*": (
        "cuDNN cannot run this plan on these shapes, types or this GPU"
    ),
}
"""What cuDNN's messages mean. The shards keep them as they came."""


def _plain_reason() -> pl.Expr:
    reason = pl.col("reason")
    for message, meaning in LIBRARY_WORDS.items():
        reason = reason.str.replace(message, meaning)
    return reason


def missing_work(results: HostResults) -> Section:
    stood_in = {  # Where a peer is the plan, no confirmation is missing.
        Job(results.view.host, plan.model.full_name, PLAN_BACKEND, entry.batch, entry.math)
        for plan in results.plans
        for entry in plan.entries
        if not entry.steps
    }
    table = Table.of(
        {
            "job": each.job,
            "state": f"stale, measured {each.measured_at[:10]}" if each.measured_at else "missing",
            "why": each.reason,
        }
        for each in results.view.missing_work
        if each.job not in stood_in
    )
    caption = "Jobs that were skipped, failed or are out of date. The next run tries them again."
    return Section("Stale or missing", caption, table)


def rejections(results: HostResults) -> Section:
    rows = results.measured.filter(
        ~pl.col("status").is_in(["ok", "unsupported"]), pl.col("candidate").is_not_null()
    ).select(
        *CANDIDATE,
        note=pl.format("{}: {}", pl.col("status").replace(STATUS_WORDS), _plain_reason()),
    )
    caption = "None of these was timed. A run with --remeasure tries them again."
    return Section("Rejected candidates", caption, Table.of(rows.to_dicts()))


def doubts(results: HostResults) -> Section:
    clock = pl.col("sm_clock_mhz").cast(pl.String).fill_null("unknown")
    throttle = pl.when(THROTTLED).then(
        pl.format("throttled ({}) at {} MHz", THROTTLE_REASONS, clock)
    )
    note = pl.concat_str("warning", throttle, separator="; ", ignore_nulls=True)
    rows = results.measured.filter(IN_USE, UNSTABLE | THROTTLED).select(*CANDIDATE, note=note)
    caption = "Selected and whole-model rows. Quote these with care."
    return Section("Unstable or throttled", caption, Table.of(rows.to_dicts()))


def unselected_doubts(results: HostResults) -> Section:
    key = "model", "batch", "math"
    groups = results.measured.filter(~IN_USE, UNSTABLE | THROTTLED).group_by(key)
    counts = groups.agg(
        UNSTABLE.sum().alias("unstable"),
        THROTTLED.sum().alias("throttled"),
        THROTTLE_REASONS.filter(THROTTLED).unique().sort().str.join("; ").alias("throttled by"),
        pl.col("warning").min().alias("a warning"),
    )
    caption = "Counts of the other unstable or throttled candidates. timings.parquet names each."
    table = Table.of(counts.sort(key).to_dicts())
    return Section("Unstable or throttled, and not selected", caption, table)


def ties(results: HostResults) -> Section:
    tied: dict[tuple[str, ...], list[str]] = {}  # Boundaries that tied alike share a row.
    for plan in results.plans:
        for entry in plan.entries:
            for step in (step for step in entry.steps if step.tie):
                key = plan.model.full_name, str(entry.batch), entry.math, step.candidate, step.why
                tied.setdefault(key, []).extend(step.boundaries)
    rows = [(*key[:3], ", ".join(names), *key[3:]) for key, names in tied.items()]
    table = Table(("model", "batch", "math", "boundaries", "selected", "why"), rows)
    return Section("Ties", "The selected candidate is not clearly faster than another.", table)


def unsupported(results: HostResults) -> Section:
    key = "model", "backend", "reason"
    declined = results.measured.filter(status="unsupported").with_columns(_plain_reason())
    counts = declined.group_by(key).len("candidates")
    rows = counts.sort(key).select("model", "backend", "candidates", why="reason")
    caption = "Their backend declined them. timings.parquet names each."
    return Section("Unsupported candidates", caption, Table.of(rows.to_dicts()))


SECTIONS = missing_work, rejections, doubts, unselected_doubts, ties, unsupported
