"""Builds a host's plans from its confirmations, and marks the rows that they use."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl

from tunebench.config.settings import Budget
from tunebench.devices.identity import Host
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.ir.precision import EIGHT_BIT, MATHS, PRECISIONS
from tunebench.plan.file import Entry, ModelInfo, Plan, Recommended
from tunebench.store.current import CANDIDATE_KEY, CurrentView
from tunebench.store.records import read_budget
from tunebench.store.rows import PLAN_BACKEND, Header
from tunebench.tuning.confirmation import entry_of, mixed_entry_of
from tunebench.tuning.peer_picks import entries_without_steps, with_winner
from tunebench.tuning.recommendation import OWN_BACKENDS, Option, mixes_of, options_of, recommend


def _info(header: Header, structure: str | None) -> ModelInfo:
    described = header.source, header.seeded, header.architecture, header.workload
    hashes = tuple(header.path_hashes or ())
    return ModelInfo(header.model, *described, structure or "", hashes, bool(header.named_by_size))


def _format(pure: Iterable[Entry], mixed: Sequence[Entry]) -> int:
    """The oldest that can hold these entries."""
    if any(entry.math in EIGHT_BIT for entry in (*pure, *mixed)):
        return 3
    types = {PRECISIONS[step.math].activations for entry in mixed for step in entry.steps}
    return 2 if types - {"float32"} else 1


def empty_plan(view: CurrentView, host: Host, model: str) -> Plan:
    """Describes a model that only peers have run. It is for reports, and is never written."""
    info = _info(view.latest(model).header, view.structures[model])
    return Plan(1, info, host, ())


def plans_of(view: CurrentView, host: Host) -> list[Plan]:
    """One for each workload of each model."""
    plans = []
    for model, structure in sorted(view.structures.items()):
        shards, budget = view.confirmations(model), read_budget(view.store, view.host, model)
        entries = [with_winner(e, each, view, budget) for each in shards if (e := entry_of(each))]
        backends = {*OWN_BACKENDS}
        if not entries:
            shards, entries = view.peer_shards(model), [*entries_without_steps(view, model)]
            backends = {entry.choice for entry in entries}
        if entries:
            entries.sort(key=lambda entry: (entry.batch, MATHS.index(entry.math)))
            latest = max((shard.header for shard in shards), key=lambda header: header.run_id)
            info = _info(latest, structure)
            mixed = tuple(filter(None, map(mixed_entry_of, mixes_of(view, model))))
            options = [each for each in options_of(view, model) if each.backend in backends]
            advice = _recommended(options, budget)
            version = _format(entries, mixed)
            plans.append(Plan(version, info, host, tuple(entries), mixed, advice, budget=budget))
    return plans


def plan_files(plans: list[Plan]) -> list[Plan]:
    """One for each model."""
    by_id: dict[str, list[Plan]] = {}
    for plan in sorted(plans, key=lambda plan: plan.last_run, reverse=True):
        by_id.setdefault(plan.model.id, []).append(plan)
    return [
        replace(
            each[0],
            format_version=max(x.format_version for x in each),
            other_workloads=tuple(each[1:]),
        )
        for _, each in sorted(by_id.items())
    ]


def _recommended(ours: list[Option], budget: Budget) -> Recommended | None:
    """Among our own plans if there are any, since they must hold where a peer is absent."""
    if budget == Budget():
        return None
    found = recommend(ours, budget)
    if (best := found.best) is None:
        return None
    # One loaded model has one type of activations.
    alike = [x for x in ours if PRECISIONS[x.math].activations == PRECISIONS[best.math].activations]
    sizes = {}
    for batch in sorted({option.batch for option in alike if option.batch < best.batch}):
        if fitting := recommend([x for x in alike if x.batch == batch], budget).best:
            sizes[batch] = fitting.precision
    return Recommended(best.batch, best.precision, found.why, sizes | {best.batch: best.precision})


def with_selection(rows: pl.DataFrame, plans: list[Plan]) -> pl.DataFrame:
    """Adds `selected`, and `tie` for the selected rows."""
    chosen = []
    for plan in plans:
        for entry in plan.entries:
            place = plan.model.full_name, entry.batch, entry.math
            chosen.append((*place, WHOLE_MODEL, PLAN_BACKEND, entry.choice, False))
            chosen += [
                (*place, name, s.backend, s.candidate, s.tie)
                for s in entry.steps
                for name in s.boundaries
            ]
    schema = {key: rows.schema[key] for key in CANDIDATE_KEY} | {"tie": pl.Boolean()}
    marks = pl.DataFrame(chosen, schema, orient="row")
    joined = rows.join(marks, list(CANDIDATE_KEY), "left", maintain_order="left")
    return joined.with_columns(selected=pl.col("tie").is_not_null())
