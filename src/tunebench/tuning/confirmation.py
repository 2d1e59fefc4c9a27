"""What goes into a confirmation, and the plan entry that comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunebench.ir.graph import WHOLE_MODEL
from tunebench.plan.file import Entry, Step, by_boundary
from tunebench.store.rows import MIXED_BACKEND, Row
from tunebench.store.shard import Shard
from tunebench.tuning.selection import Name

DEFAULT, TUNED, DRIVER_ONLY = "default", "tuned", "driver-only"


@dataclass(frozen=True)
class Finalist:
    backend: str
    candidate: str
    rank: int


@dataclass(frozen=True)
class Shortlist:
    """What `select` hands to `confirm`, by boundary."""

    finalists: dict[str, list[Finalist]]
    last_picks: dict[str, Name]
    last_driver_only_picks: dict[str, Name]


def picks_of(steps: Sequence[Step] | None) -> dict[str, Name]:
    return {name: step.name for name, step in by_boundary(steps or ()).items()}


def whole_rows(rows: Sequence[Row]) -> dict[str | None, Row]:
    """Those of the whole model, by the plan's name."""
    return {row.candidate: row for row in rows if row.boundary == WHOLE_MODEL}


def _decide(whole: Mapping[str | None, Row]) -> tuple[str, str] | None:
    """The tuned steps must be right, and together no slower than the default."""
    times = {name: row.median_ms for name, row in whole.items() if row.median_ms is not None}
    if TUNED in times and DEFAULT in times:
        ratio = times[DEFAULT] / times[TUNED]
        if picks_of(whole[TUNED].plan_steps) == picks_of(whole[DEFAULT].plan_steps):
            return TUNED, "no candidate clearly beats a default, so the two plans are the same"
        if ratio >= 1:
            return TUNED, f"the tuned steps run {ratio:.2f} times as fast as the default"
        longer = f"{1 / ratio - 1:.1%} longer"
        return DEFAULT, f"the default is kept: together the tuned steps take {longer}"
    if TUNED in times:
        return TUNED, f"the default plan was rejected: {whole[DEFAULT].reason}"
    for fallback in (DEFAULT, DRIVER_ONLY):
        if fallback in times:
            why = f"the tuned one was rejected: {whole[TUNED].reason}"
            return fallback, f"the {fallback} plan is kept, since {why}"
    return None


def kept_row(rows: Sequence[Row]) -> Row | None:
    """Among a confirmation's rows, the whole-model row of the plan that is kept."""
    whole = whole_rows(rows)
    decision = _decide(whole)
    return whole[decision[0]] if decision else None


def entry_of(shard: Shard) -> Entry | None:
    whole = whole_rows(shard.rows)
    decision = _decide(whole)
    if decision is None:
        return None
    return _entry(shard, whole[decision[0]], decision[1], whole[DEFAULT], whole.get(DRIVER_ONLY))


def mixed_entry_of(shard: Shard) -> Entry | None:
    """Its `default_ms` is that of the fp32 plan, the other way to meet the limit."""
    rows = {row.candidate: row for row in shard.rows if row.status == "ok"}
    if not {MIXED_BACKEND, "fp32"} <= rows.keys():
        return None
    maths = [step.math for step in rows[MIXED_BACKEND].plan_steps]
    why = (
        f"{maths.count('tf32')} of {len(maths)} boundaries can take tf32 within an error of "
        f"{shard.fingerprint['max_error']}"
    )
    return _entry(shard, rows[MIXED_BACKEND], why, rows["fp32"], None)


def _entry(shard: Shard, kept: Row, why: str, default: Row, own: Row | None) -> Entry:
    header = shard.header
    assert kept.median_ms is not None
    return Entry(
        batch=header.batch,
        math=header.job.math,
        choice=kept.candidate or "",
        why=why,
        median_ms=kept.median_ms,
        default_ms=default.median_ms,
        rel_error=kept.rel_error,
        run_id=header.run_id,
        fingerprint=shard.fingerprint,
        steps=kept.plan_steps,
        driver_only_steps=own.plan_steps if own and own.status == "ok" else None,
        driver_only_ms=own.median_ms if own else None,
    )
