"""Tables of whole models: plans, peers, options, phases, mixed precision and history."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tunebench.backends import BACKENDS
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.ir.precision import MATHS
from tunebench.plan.file import Entry, by_boundary
from tunebench.plan.fingerprint import changes
from tunebench.report.results import HostResults
from tunebench.report.tables import (
    Section,
    Table,
    energy_figure,
    error_figure,
    figure,
    memory_figure,
    ratio_figure,
)
from tunebench.store.current import CurrentView
from tunebench.store.rows import Job, Row
from tunebench.tuning.confirmation import DEFAULT, kept_row, maths_in, whole_rows
from tunebench.tuning.recommendation import OWN_BACKENDS, Option, mixes_of, quality_figure

PHASES = "plan", "pack", "upload", "GPU", "readback", "decode", "CPU"
NOTHING_CONFIRMED = "No plan is confirmed yet."
NO_PHASES = "No call was timed end to end in these results, so there are no phases to show."
NO_HISTORY = "There is no earlier run to compare with."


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
            default_ms = whole_rows(shard.rows)[DEFAULT].median_ms
            header, changed = shard.header, "; ".join(changes(before or now, now))
            when = header.run_id, header.measured_at
            runs.append(PastRun(*when, kept.median_ms, default_ms, changed))
            before = now
    return runs if len(runs) > 1 else []


def _case(model: str, of: Job | Option | Entry) -> dict[str, object]:
    math = of.precision if isinstance(of, Option) else of.math
    return {"model": model, "batch": of.batch, "math": math}


def stale_plans(results: HostResults) -> set[tuple[str, int, str]]:
    """The model, batch and math of each."""
    # A plan that rests on a plugin's stale rows is stale by itself, and none rests on a peer's.
    ours = (job for job in results.view.stale if job.backend in (*BACKENDS, *OWN_BACKENDS))
    return {(job.model, job.batch, job.precision) for job in ours}


def plans(results: HostResults) -> Section:
    stale = stale_plans(results)
    entries = [(plan.model, entry) for plan in results.plans for entry in plan.entries]
    table = Table.of(
        {
            "model": results.view.title(model.full_name) + " (seeded)" * model.seeded,
            "batch": entry.batch,
            "math": entry.math + " (cold cache)" * (entry.fingerprint.get("cache") == "cold"),
            "plan": entry.choice
            + " (stale)" * ((model.full_name, entry.batch, entry.math) in stale),
            "ms": figure(entry.median_ms),
            "default ms": figure(entry.default_ms),
            "gain": ratio_figure(entry.default_ms and entry.default_ms / entry.median_ms),
            "driver-only ms": figure(entry.driver_only_ms),
            "error": error_figure(entry.rel_error) if entry.rel_error is not None else "unchecked",
            "load runs": entry.peer and entry.peer.backend,
        }
        for model, entry in entries
    )
    caption = (
        "Median time of the whole model, with its inputs already on the device. The default plan "
        "is what runs with no measurement, and the driver-only plan uses tunebench's own kernels "
        "alone. The error is the relative L2 distance from a float64 reference."
    )
    notes = [
        f"{results.view.title(model.full_name)}, batch {entry.batch}, {entry.math}: {why}."
        for model, entry in entries
        for why in _unusual(entry)
    ]
    return Section("Plans", caption, table, NOTHING_CONFIRMED, [*notes, *_time_caveats(results)])


def _unusual(entry: Entry) -> Iterator[str]:
    if entry.choice != "tuned" or entry.default_ms is None:
        yield entry.why
    if entry.peer and entry.steps:
        yield entry.peer.why


def _time_caveats(results: HostResults) -> list[str]:
    """What a model's times leave out, and which were never checked."""
    said = ((model, x.row.reason) for model, options in results.options.items() for x in options)
    return [f"{results.view.title(model)}: {why}." for model, why in dict.fromkeys(said) if why]


def peers(results: HostResults) -> Section:
    table = Table.of(
        {
            **_case(results.view.title(each.job.model), each.job),
            "fastest peer": f"{each.peer.backend} {each.peer.candidate}",
            "peer ms": figure(each.peer.median_ms),
            "plan ms": figure(each.plan.median_ms),
            "gain": ratio_figure(each.speed_up(each.plan)),
            "driver-only gain": ratio_figure(each.speed_up(each.driver_only)),
            "peer call ms": figure(each.peer.call_ms),
            "plan call ms": figure(each.plan.call_ms),
            "peer MiB": memory_figure(each.peer.model_memory_bytes),
            "plan MiB": memory_figure(each.plan.model_memory_bytes),
            "winner": each.winner,
        }
        for each in results.peer_comparisons
    )
    caption = (
        "Each plan beside the fastest peer on the same weights, inputs, math, accuracy check and "
        "timer. The gain is in device time, and under 1 the peer is faster. A call is on device "
        "arrays, and is waited for. Memory is what each allocates on the GPU."
    )
    return Section("Against the peers", caption, table, "No peer was measured on the same work.")


def options(results: HostResults) -> Section:
    table = Table.of(
        {
            **_case(results.view.title(model), option),
            "option": " ".join(dict.fromkeys((option.backend, option.row.candidate or ""))),
            "device ms": figure(option.row.median_ms),
            "p95 ms": figure(option.row.p95_ms),
            "call ms": figure(option.row.call_ms),
            "end-to-end ms": figure(option.row.end_to_end_ms),
            "end-to-end p95 ms": figure(option.row.end_to_end_p95_ms),
            "mJ/item": energy_figure(option.row.joules_per_item),
            "device items/s": figure(option.items_per_s),
            "MiB": figure(option.memory_mib, 3),
            "error": error_figure(option.error),
        }
        for model, of_model in results.options.items()
        for option in of_model
    )
    caption = (
        "Every option that a recommendation chooses from. Device time starts with the inputs on "
        "the device, and device items/s follows from it. A call is on device arrays, and is "
        "waited for. End to end is a whole call on NumPy arrays."
    )
    optional = {"end-to-end ms": "End-to-end latency", "mJ/item": "Energy"}
    notes = [f"{what} was not measured." for c, what in optional.items() if c not in table.columns]
    return Section("Latency, throughput and energy", caption, table, NOTHING_CONFIRMED, notes)


def phases(results: HostResults) -> Section:
    table = Table.of(
        {
            **_case(results.view.title(model), option),
            "plan": option.row.candidate,
            "end-to-end ms": figure(option.row.end_to_end_ms),
            **{f"{phase} ms": figure(ms, 3) for phase, ms in times.items()},
        }
        for model, of_model in results.options.items()
        for option in of_model
        if any((times := phases_ms(option.row)).values())
    )
    caption = "Where a call spends its time. Phases can overlap, so they need not add up to it."
    return Section("Phases of a call", caption, table, NO_PHASES)


def quality(results: HostResults) -> Section:
    table = Table.of(
        {
            **_case(results.view.title(model), option),
            "device ms": figure(option.row.median_ms),
            "device items/s": figure(option.items_per_s),
            "error": error_figure(option.error),
            **_on_samples(option.row),
            **{k: x * (len(maths_in(option.row)) > 1) for k, x in _precisions(option.row).items()},
        }
        for model, of_model in results.options.items()
        for option in sorted(of_model, key=lambda each: (each.batch, each.items_per_s))
        if option.sample_count
    )
    caption = (
        "Each plan on your samples, beside a float64 reference, from the slowest to the fastest "
        "of each batch. The agreement and cosine of a mixed or 8-bit plan are on those that its "
        "search and calibration did not see. Padded positions are left out of both."
    )
    return Section("Speed against quality", caption, table)


def _on_samples(row: Row) -> dict[str, object]:
    return {
        "top-1 agreement": quality_figure(row.top1_agreement),
        "least cosine": quality_figure(row.least_cosine),
        "samples": row.sample_count,
    }


def _precisions(row: Row) -> dict[str, str]:
    """How many boundaries take each math, and for a mix which stay in the more precise ones."""
    maths = {name: step.math for name, step in by_boundary(row.plan_steps).items()}
    counts, used = Counter(maths.values()), maths_in(row)
    kept = {math: [name for name in maths if maths[name] == math] for math in used[:-1]}
    return {
        "boundaries": ", ".join(f"{counts[math]} in {math}" for math in used),
        **{f"kept in {math}": ", ".join(kept.get(math, ())) for math in MATHS},
    }


def mixed(results: HostResults) -> Section:
    table = Table.of(
        {
            "model": results.view.title(model),
            "batch": shard.header.batch,
            "error limit": shard.fingerprint.get("max_error"),
            "agreement limit": shard.fingerprint.get("min_agreement"),
            "cosine limit": shard.fingerprint.get("min_cosine"),
            "plan": row.candidate,
            "ms": figure(row.median_ms),
            "error": error_figure(row.rel_error),
            "error on samples": error_figure(row.sample_error),
            **_on_samples(row),
            **_precisions(row),
            "note": row.reason,
        }
        for model in results.view.structures
        for shard in mixes_of(results.view, model)
        for row in shard.rows
        if row.boundary == WHOLE_MODEL
    )
    caption = (
        "The plan that gives each boundary its own precision under the limits, beside the plans "
        "of one precision on the same inputs. There is none where the fastest precision meets "
        "them by itself, or where no boundary can gain from a faster one."
    )
    return Section("Mixed precision", caption, table, "No mixed plan was measured.")


def history(results: HostResults) -> Section:
    runs = {job: past_runs(results.view, job) for job in results.view.past_confirmations}
    table = Table.of(
        {
            **_case(results.view.title(job.model), job),
            "run": run.run_id,
            "ms": figure(run.ms),
            "default ms": figure(run.default_ms),
            "gain on the run before": ratio_figure(before.ms / run.ms if before else None),
            "what changed": run.changed,
        }
        for job, of_job in runs.items()
        for before, run in zip([None, *of_job], of_job, strict=False)
    )
    caption = (
        "The kept plan in each run that confirmed it. Times drift from run to run, so let "
        "tunebench compare judge a difference."
    )
    return Section("History", caption, table, NO_HISTORY)
