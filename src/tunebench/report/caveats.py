"""Tables of the caveats that are too many for the terminal."""

import polars as pl

from tunebench.report.tables import IN_USE, THROTTLE_REASONS, HostResults, Table


def _as_table(frame: pl.DataFrame) -> Table:
    return Table(tuple(frame.columns), frame.cast(pl.String).fill_null("").rows())


def ties(results: HostResults) -> Table:
    """Boundaries that tied alike share a row."""
    tied: dict[tuple[str, ...], list[str]] = {}
    for plan in results.plans:
        for entry in plan.entries:
            for step in (step for step in entry.steps if step.tie):
                key = plan.model.full_name, str(entry.batch), entry.math, step.candidate, step.why
                tied.setdefault(key, []).extend(step.boundaries)
    rows = [(*key[:3], ", ".join(names), *key[3:]) for key, names in tied.items()]
    return Table(("model", "batch", "math", "boundaries", "selected", "why"), rows)


def declined(results: HostResults) -> Table:
    key = "model", "backend", "reason"
    counts = results.measured.filter(status="unsupported").group_by(key).len("candidates")
    return _as_table(counts.sort(key).select("model", "backend", "candidates", why="reason"))


def doubtful_losers(results: HostResults) -> Table:
    """Counts the unstable and throttled rows that `HostResults.doubts` leaves out."""
    key = "model", "batch", "math"
    unstable, throttled = pl.col("warning").is_not_null(), pl.col("throttled").fill_null(False)
    notes = (
        results.measured.filter(~IN_USE, unstable | throttled)
        .with_columns(cause=pl.when(throttled).then(THROTTLE_REASONS))
        .group_by(key)
        .agg(
            unstable.sum().alias("unstable"),
            throttled.sum().alias("throttled"),
            pl.col("cause").drop_nulls().unique().sort().str.join("; ").alias("throttled by"),
            pl.col("warning").min().alias("a warning"),
        )
    )
    return _as_table(notes.sort(key)).without_blank_columns()
