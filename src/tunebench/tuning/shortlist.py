"""Names the finalists that a confirmation times again."""

from collections.abc import Collection
from dataclasses import fields

import polars as pl

from tunebench.plan.file import Entry
from tunebench.tuning.confirmation import Finalist, Shortlist, picks_of
from tunebench.tuning.selection import Result, finalists

RESULT_COLUMNS = [field.name for field in fields(Result) if field.name != "preferred"]


def shortlist_of(
    rows: pl.DataFrame, backends: Collection[str], last: Entry | None, is_step: bool
) -> Shortlist:
    """`rows` are those of one model, batch and math."""
    own = picks_of(last.driver_only_steps if last else None)
    picks = picks_of(last.steps if last else None)
    picks = {
        name: pick if pick[0] in backends else own.get(name, pick) for name, pick in picks.items()
    }
    timed = rows.filter(pl.col("job_backend").is_in(list(backends)), status="ok", outcome="ok")
    chosen = {}
    for (boundary,), group in timed.group_by("boundary"):
        results = [Result(*row) for row in group.select(RESULT_COLUMNS).iter_rows()]
        earlier = [each[boundary] for each in (picks, own) if boundary in each]
        chosen[boundary] = [
            Finalist(r.backend, r.candidate, r.rank) for r in finalists(results, earlier, is_step)
        ]
    return Shortlist(chosen, picks, own)
