"""Tables of whole-model rows: every option, the phases of a call, mixed precision and history."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from tunebench.ir.graph import WHOLE_MODEL
from tunebench.plan.file import Step, by_boundary
from tunebench.plan.fingerprint import changes
from tunebench.report.tables import (
    HostResults,
    Table,
    energy_figure,
    error_figure,
    figure,
    ratio_figure,
)
from tunebench.store.current import CurrentView
from tunebench.store.rows import Job, Row
from tunebench.tuning.confirmation import DEFAULT, kept_row
from tunebench.tuning.recommendation import Option, mixes_of

PHASES = "plan", "pack", "upload", "GPU", "readback", "decode", "CPU"
CASE = "model", "batch", "math"


@dataclass(frozen=True)
class PastRun:
    run_id: str
    measured_at: str
    ms: float
    default_ms: float | None
    changed: str
    """In the fingerprint, since the run before."""


def phases_ms(row: Row) -> dict[str, float | None]:
    times = row.plan_ms, row.pack_ms, row.upload_ms, row.gpu_ms, row.readback_ms, row.decode_ms
    return dict(zip(PHASES, (*times, row.cpu_ms), strict=True))


def past_runs(view: CurrentView, job: Job) -> list[PastRun]:
    """The oldest first, or none if there is just one. A run of other shapes is left out."""
    if len(shards := view.past_confirmations[job]) < 2:
        return []
    runs: list[PastRun] = []
    before = None
    for shard in shards:
        now, kept = shard.fingerprint, kept_row(shard.rows)
        if kept and kept.median_ms and now["model"] == view.structures[job.model]:
            now.pop("measurements", None)  # Their run ids, which always differ.
            whole = {r.candidate: r.median_ms for r in shard.rows if r.boundary == WHOLE_MODEL}
            header, changed = shard.header, "; ".join(changes(before or now, now))
            runs.append(
                PastRun(header.run_id, header.measured_at, kept.median_ms, whole[DEFAULT], changed)
            )
            before = now
    return runs if len(runs) > 1 else []


def _options(results: HostResults) -> Iterator[tuple[tuple[str, str, str], Option]]:
    for model, options in results.options.items():
        for option in options:
            yield (model, str(option.batch), option.math), option


def options_table(results: HostResults) -> Table:
    rows = [
        (
            *case,
            " ".join(dict.fromkeys((option.backend, option.row.candidate or ""))),
            figure(option.row.median_ms),
            figure(option.row.p95_ms),
            figure(option.row.end_to_end_ms),
            figure(option.row.end_to_end_p95_ms),
            energy_figure(option.row.joules_per_item),
            figure(option.items_per_s),
            figure(option.memory_mib, 3),
            error_figure(option.error),
        )
        for case, option in _options(results)
    ]
    times = "device ms", "p95 ms", "end-to-end ms", "end-to-end p95 ms"
    columns = *CASE, "option", *times, "mJ/item", "items/s", "MiB", "error"
    return Table(columns, rows).without_blank_columns()


def phases_table(results: HostResults) -> Table:
    rows = [
        (
            *case,
            option.row.candidate or "",
            figure(option.row.end_to_end_ms),
            *(figure(ms, 3) for ms in phases.values()),
        )
        for case, option in _options(results)
        if any((phases := phases_ms(option.row)).values())
    ]
    columns = *CASE, "plan", "end-to-end ms", *(f"{phase} ms" for phase in PHASES)
    return Table(columns, rows).without_blank_columns()


def _precisions(row: Row) -> tuple[str, str]:
    """How many boundaries take each math, and for a mix which stay in fp32."""
    steps = msgspec.json.decode(row.steps or "[]", type=list[Step])
    maths = {name: step.math for name, step in by_boundary(steps).items()}
    counts = sorted(Counter(maths.values()).items())
    precise = (name for name, math in maths.items() if math == "fp32" and len(counts) > 1)
    return ", ".join(f"{count} in {math}" for math, count in counts), ", ".join(precise)


def mixed_table(view: CurrentView) -> Table:
    rows = [
        (
            model,
            str(shard.header.batch),
            shard.fingerprint.get("max_error") or "",
            row.candidate or "",
            figure(row.median_ms),
            error_figure(row.rel_error),
            error_figure(row.sample_error),
            *_precisions(row),
            row.reason or "",
        )
        for model in view.structures
        for shard in mixes_of(view, model)
        for row in shard.rows
        if row.boundary == WHOLE_MODEL
    ]
    columns = "model", "batch", "error limit", "plan", "ms", "error", "error on samples"
    return Table((*columns, "boundaries", "kept in fp32", "note"), rows).without_blank_columns()


def history_table(view: CurrentView) -> Table:
    rows: list[tuple[str, ...]] = []
    for job in view.past_confirmations:
        if runs := past_runs(view, job):
            rows += [
                (
                    job.model,
                    str(job.batch),
                    job.math,
                    run.run_id,
                    figure(run.ms),
                    figure(run.default_ms),
                    ratio_figure(before.ms / run.ms if before else None),
                    run.changed,
                )
                for before, run in zip([None, *runs], runs, strict=False)
            ]
    columns = *CASE, "run", "ms", "default ms", "gain on the run before", "what changed"
    return Table(columns, rows).without_blank_columns()
