"""What goes into a confirmation, and the plan entry that comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunebench.config.settings import ACCURACY_LIMITS
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.ir.precision import MATHS, Math, parse_math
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


def maths_in(row: Row) -> list[Math]:
    """Those of a whole-model row's steps, the most precise first."""
    return sorted({step.math for step in row.plan_steps}, key=MATHS.index)


def sources_of(mix: Shard) -> list[str]:
    """The math and run of each confirmation that it drew on, the most precise first."""
    return (mix.fingerprint["measurements"] or "").split(", ")


def _limits_in(mix: Shard) -> str:
    limits = ((what, mix.fingerprint.get(name)) for name, what in ACCURACY_LIMITS.items())
    return " and ".join(f"{what} of {limit}" for what, limit in limits if limit)


def mixed_entry_of(shard: Shard) -> Entry | None:
    """Its `default_ms` is that of the most precise plan, the other way to meet the limit."""
    rows = {row.candidate: row for row in shard.rows if row.status == "ok"}
    precise, *_, loosest = (parse_math(each.split()[0]) for each in sources_of(shard))
    if not {MIXED_BACKEND, precise} <= rows.keys():
        return None
    kept = rows[MIXED_BACKEND]
    maths = [step.math for step in kept.plan_steps]
    counts = (
        f"{maths.count(x)} of {len(maths)} boundaries can take {x}" for x in maths_in(kept)[1:]
    )
    why = f"{', and '.join(counts)} within {_limits_in(shard)}"
    # Its fingerprint has the kernels of that math.
    return replace(_entry(shard, kept, why, rows[precise], None), math=loosest)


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
