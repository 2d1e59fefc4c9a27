"""The table of a host's language models: tokens per second for each engine, and the gaps."""

from collections.abc import Collection
from dataclasses import astuple

import polars as pl

from tunebench.engines import engine_of, is_self_timed
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.ir.precision import MATHS
from tunebench.names import id_of
from tunebench.report.results import HostResults
from tunebench.report.tables import Section, Table, figure
from tunebench.store.current import CANDIDATE_KEY
from tunebench.store.rows import PLAN_BACKEND
from tunebench.tuning.token_rates import Estimate, Rate

GAP = (
    "The gap is tunebench's tokens/s over that engine's, both by the wall clock, so under 1 "
    "tunebench is slower."
)
CAPTION = (
    "ppN is one pass over N tokens and tgN is N steps of one token, summed over the batch. "
    "With -dN, N tokens are in the cache before it. "
    "tokens/s is by the wall clock: at each step the host sends the tokens and waits for the "
    f"logits. Device tokens/s leaves that out. {GAP} It is given only at the same math and batch. "
    "± is half the median's 95% interval, or half the range where there are under six samples. "
    "The gap's range is the widest that both intervals allow."
)
BRIEF = (
    *("test", "batch", "math", "engine", "tokens/s", "±", "device tokens/s"),
    *("gap", "gap range", "note"),
)


def _order(rate: Rate) -> tuple[object, ...]:
    job, workload = rate.job, rate.workload
    math = len(MATHS) if job.quantisation else MATHS.index(job.math)
    test = workload.depth, bool(workload.generated_tokens), workload.tokens
    return id_of(job.model), test, job.batch, math, job.precision, job.backend != PLAN_BACKEND


def _half_width(rate: Estimate) -> str:
    return figure((rate.high - rate.low) / 2, 2) if rate.low and rate.high else ""


def _range(gap: Estimate) -> str:
    return f"{figure(gap.low, 3)} to {figure(gap.high, 3)}" if gap.low else "unknown"


def _cells(rate: Rate, stale: bool) -> dict[str, object]:
    header, row, gap = rate.shard.header, rate.row, rate.gap
    flags = {
        rate.why_no_gap: rate.why_no_gap and not header.why_no_plan,
        "within the noise": gap and gap.low and gap.high and gap.low <= 1 <= gap.high,
        "stale": stale,
        "unstable": row.warning,
        "throttled": row.throttled,
        "cold cache": header.cache == "cold",
    }
    return {
        "model": header.model + " (seeded)" * header.seeded,
        "name": header.model_name,
        "test": header.workload,
        "batch": header.batch,
        "math": header.math,
        "engine": "tunebench" if row.backend == PLAN_BACKEND else row.backend,
        "variant": row.candidate,
        "tokens/s": rate.wall and figure(rate.wall.value),
        "±": rate.wall and _half_width(rate.wall),
        "device tokens/s": rate.device and figure(rate.device.value),
        "gap": gap and f"{figure(gap.value, 3)}x",
        "gap range": gap and _range(gap),
        "what differs": "; ".join(rate.differences),
        "samples": len(row.samples_ms or ()),
        "note": ", ".join(text for text, holds in flags.items() if holds),
    }


def _notes(results: HostResults) -> list[str]:
    theirs = [rate for rate in results.token_rates if is_self_timed(rate.job.backend)]
    builds = (f"{r.row.method} {r.row.build} ran on {r.row.device_name}." for r in theirs)
    skipped = (
        f"{rate.shard.header.model}: {row.reason}."
        for rate in theirs
        for row in rate.shard.rows
        if row.status == "skipped"
    )
    caveats = (engine_of(rate.job.backend).caveat for rate in theirs)
    return list(dict.fromkeys([*builds, *skipped, *caveats]))


def rates(results: HostResults, models: Collection[str] | None = None) -> Section:
    shown = (rate for rate in results.token_rates if models is None or rate.job.model in models)
    in_order = sorted(shown, key=_order)
    table = Table.of(_cells(rate, rate.job in results.view.stale) for rate in in_order)
    return Section("Tokens a second", CAPTION, table, notes=_notes(results))


def differences(table: Table) -> str:
    """Its column of what differs as sentences, for where that does not fit."""
    said = (row for row in table.keeping("engine", "math", "what differs").rows if any(row[2:]))
    return "".join(dict.fromkeys(" Beside {} in {}: {}.".format(*row) for row in said))


def gaps(results: HostResults) -> pl.DataFrame:
    """The rates by the wall clock and the gaps, to be joined to the current rows."""
    records = []
    for rate in results.token_rates:
        if wall := rate.wall:
            case = rate.job.model, rate.job.batch, rate.job.precision, WHOLE_MODEL
            gap = astuple(rate.gap) if rate.gap else (None,) * 3
            records.append((*case, rate.job.backend, rate.row.candidate, wall.value, *gap))
    keys = {name: pl.Int64 if name == "batch" else pl.String for name in CANDIDATE_KEY}
    figures = dict.fromkeys(("wall_tokens_per_s", "gap", "gap_low", "gap_high"), pl.Float64)
    return pl.DataFrame(records, {**keys, **figures}, orient="row")
