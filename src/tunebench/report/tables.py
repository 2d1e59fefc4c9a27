"""The tables of a host's report, as plain text cells for any renderer."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tunebench.backends import BACKENDS
from tunebench.config.settings import Budget
from tunebench.devices.identity import Host
from tunebench.engines import is_self_timed
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.plan.file import Plan
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.records import Ceilings, read_budget, read_ceilings, read_host
from tunebench.store.rows import PLAN_BACKEND
from tunebench.tuning.peer_comparison import PeerComparison, peer_comparisons
from tunebench.tuning.plans import empty_plan, plans_of, with_selection
from tunebench.tuning.recommendation import (
    OWN_BACKENDS,
    Option,
    Recommendation,
    options_of,
    recommend,
)
from tunebench.tuning.token_rates import Rate, token_rates

SELECTED, TIED = "*", "*="
LEGEND = f"{SELECTED} selected; {TIED} selected, and tied with another"
BOUNDARY_KEY = ("model", "batch", "math", "boundary")
SHOWN_COLUMNS = (
    *("backend", "candidate", "status", "reason", "selected", "tie", "cache", "rel_error"),
    *("median_ms", "ci_low_ms", "ci_high_ms", "host_overhead_ms", "gib_per_s", "tflop_per_s"),
    *("flops", "bytes", "warning", "throttled", "throttle_reasons", "sm_clock_mhz"),
)
IN_USE = pl.col("selected") | (pl.col("boundary") == WHOLE_MODEL)
THROTTLE_REASONS = pl.col("throttle_reasons").list.join(", ").fill_null("").replace("", "low clock")


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]

    def is_numeric(self, column: int) -> bool:
        return all(row[column][:1].isdigit() for row in self.rows if row[column])

    def keeping(self, *columns: str) -> "Table":
        places = [self.columns.index(column) for column in columns]
        return Table(columns, [tuple(row[place] for place in places) for row in self.rows])

    def without_blank_columns(self) -> "Table":
        filled = (name for i, name in enumerate(self.columns) if any(row[i] for row in self.rows))
        return self.keeping(*filled) if self.rows else self


def figure(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 10**digits else f"{value:#.{digits}g}".rstrip(".")


def error_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


def ratio_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def memory_figure(nbytes: int | None) -> str:
    return figure(nbytes and nbytes / 2**20, 3)


def energy_figure(joules: float | None) -> str:
    return figure(joules and 1e3 * joules, 3)


def model_title(plan: Plan) -> str:
    details = [
        plan.model.source,
        plan.model.workload,
        "seeded weights" if plan.model.seeded else None,
    ]
    return f"{plan.model.id} ({', '.join(filter(None, details))})"


@dataclass(frozen=True)
class HostResults:
    host: Host
    view: CurrentView

    @classmethod
    def read(cls, store: Store, name: str) -> "HostResults":
        return cls(read_host(store, name), CurrentView(store, name))

    @cached_property
    def plans(self) -> list[Plan]:
        return plans_of(self.view, self.host)

    @cached_property
    def answerable(self) -> list[Plan]:
        """The plans, and an empty one for each model that only peers have run."""
        planned = {plan.model.full_name: plan for plan in self.plans}
        return [
            planned.get(model) or empty_plan(self.view, self.host, model)
            for model in sorted(self.view.structures)
            if model in planned or self.options[model]
        ]

    def timings_by_model(self) -> Iterator[pl.DataFrame]:
        plans = {plan.model.full_name: [plan] for plan in self.plans}
        for rows in self.view.current_rows_by_model():
            yield with_selection(rows, plans.get(next(iter(rows["model"]), ""), []))

    @cached_property
    def timings(self) -> pl.DataFrame:
        return pl.concat(self.timings_by_model())

    @cached_property
    def measured(self) -> pl.DataFrame:
        """Each measurement once, with the number of boundaries that it stands for."""
        uses = pl.col("boundary").n_unique().over("batch", "math", "measured_as")
        return pl.concat(
            rows.select(*BOUNDARY_KEY, *SHOWN_COLUMNS, uses=uses).filter(
                rows["boundary"] == rows["measured_as"]
            )
            for rows in self.timings_by_model()
        )

    @cached_property
    def _timed(self) -> dict[tuple[str, ...], pl.DataFrame]:
        return self.measured.filter(status="ok").partition_by("model", as_dict=True)

    def timed(self, model: str) -> pl.DataFrame:
        return self._timed.get((model,), self.measured.clear())

    @cached_property
    def options(self) -> dict[str, list[Option]]:
        return {model: list(options_of(self.view, model)) for model in self.view.structures}

    @cached_property
    def peer_comparisons(self) -> list[PeerComparison]:
        return list(peer_comparisons(self.view))

    @cached_property
    def token_rates(self) -> list[Rate]:
        return list(token_rates(self.view))

    @cached_property
    def ceilings(self) -> Ceilings | None:
        return read_ceilings(self.view.store, self.view.host)

    def recommendation(self, model: str, budget: Budget | None = None) -> Recommendation:
        """With no budget, under the one that the model was last tuned with."""
        budget = budget or read_budget(self.view.store, self.view.host, model)
        return recommend(self.options[model], budget)

    def recommendations(self, models: Collection[str], budget: Budget | None = None) -> Table:
        rows = []
        for model in (model for model in self.view.structures if model in models):
            peers = (shard.header.job_backend for shard in self.view.peer_shards(model))
            if any(map(is_self_timed, peers)) and not self.options[model]:
                continue
            advice = self.recommendation(model, budget)
            choice = ("nothing", "", "", "", "", "", "")
            if best := advice.best:
                choice = (
                    str(best),
                    figure(best.row.p95_ms),
                    "" if best.tokens else figure(best.items_per_s),
                    figure(best.tokens_per_s),
                    energy_figure(best.row.joules_per_item),
                    figure(best.memory_mib, 3),
                    error_figure(best.error),
                )
            aim = advice.budget.objective or "throughput"
            runner_up = str(advice.runner_up) if advice.best and advice.runner_up else ""
            rows.append((model, aim, *choice, runner_up, advice.why))
        figures = "p95 ms", "items/s", "tokens/s", "mJ/item", "MiB", "error"
        columns = "model", "for", "deploy", *figures, "runner-up", "why"
        return Table(columns, rows).without_blank_columns()

    def summary(self, plans: list[Plan]) -> Table:
        # A plan that rests on a plugin's stale rows is stale by itself, and none rests on a peer's.
        ours = (job for job in self.view.stale if job.backend in (*BACKENDS, *OWN_BACKENDS))
        stale = {(job.model, job.batch, job.precision) for job in ours}
        rows = [
            (
                plan.model.full_name + " (seeded)" * plan.model.seeded,
                str(entry.batch),
                entry.math + " (cold cache)" * (entry.fingerprint.get("cache") == "cold"),
                entry.choice
                + " (stale)" * ((plan.model.full_name, entry.batch, entry.math) in stale),
                figure(entry.median_ms),
                figure(entry.default_ms),
                ratio_figure(entry.default_ms and entry.default_ms / entry.median_ms),
                figure(entry.driver_only_ms),
                error_figure(entry.rel_error),
            )
            for plan in plans
            for entry in plan.entries
        ]
        return Table(
            (
                "model",
                "batch",
                "math",
                "plan",
                "ms",
                "default ms",
                "gain",
                "driver-only ms",
                "error",
            ),
            rows,
        )

    @property
    def peers_title(self) -> str:
        others = any(not each.peer.backend.startswith("torch") for each in self.peer_comparisons)
        return "Against the peers" if others else "Against PyTorch"

    def against_peers(self, models: Collection[str]) -> Table:
        rows = [
            (
                each.job.model,
                str(each.job.batch),
                each.job.math,
                f"{each.peer.backend} {each.peer.candidate}",
                figure(each.peer.median_ms),
                figure(each.plan.median_ms),
                ratio_figure(each.speed_up(each.plan)),
                ratio_figure(each.speed_up(each.driver_only)),
                memory_figure(each.peer.model_memory_bytes),
                memory_figure(each.plan.model_memory_bytes),
                each.winner,
            )
            for each in self.peer_comparisons
            if each.job.model in models
        ]
        columns = "model", "batch", "math", "fastest peer", "peer ms", "plan ms", "gain"
        return Table((*columns, "driver-only gain", "peer MiB", "plan MiB", "winner"), rows)

    def candidates(self, model: str, everything: bool = False) -> Table:
        """For each boundary: the selected candidate, the two fastest, and each backend's best."""
        timed = self.timed(model)
        if not everything:
            place = pl.col("median_ms").rank("ordinal")
            leads = (place.over(BOUNDARY_KEY) <= 2) | (place.over(*BOUNDARY_KEY, "backend") == 1)
            timed = timed.filter(IN_USE | leads)
        rows = [
            (
                row["boundary"] + (f" x{row['uses']}" if row["uses"] > 1 else ""),
                str(row["batch"]),
                row["math"] + " (cold cache)" * (row["cache"] == "cold"),
                row["backend"],
                row["candidate"],
                figure(row["median_ms"]),
                (TIED if row["tie"] else SELECTED) * row["selected"],
                figure((row["ci_high_ms"] - row["ci_low_ms"]) / 2, 2),
                figure(row["host_overhead_ms"], 2),
                figure(row["gib_per_s"], 3),
                figure(row["tflop_per_s"], 3),
                error_figure(row["rel_error"]),
            )
            for row in timed.iter_rows(named=True)
        ]
        columns = (
            "boundary",
            "batch",
            "math",
            "backend",
            "candidate",
            "median ms",
            "pick",
            "± ms",
            "host ms",
            "GiB/s",
            "TFLOP/s",
            "error",
        )
        return Table(columns, rows)

    def missing_work(self) -> Table:
        rows = [
            (
                str(each.job),
                f"stale, measured {each.measured_at[:10]}" if each.measured_at else "missing",
                each.reason,
            )
            for each in self.view.missing_work
        ]
        return Table(("job", "state", "why"), rows)

    def _notes(self, rows: pl.DataFrame, note: pl.Expr) -> Table:
        columns = ("model", "batch", "math", "boundary", "backend", "candidate")
        return Table(
            (*columns, "note"),
            rows.select(pl.col(columns).cast(pl.String), note.alias("note")).rows(),
        )

    def rejections(self) -> Table:
        rejected = self.measured.filter(
            ~pl.col("status").is_in(["ok", "unsupported"]), pl.col("candidate").is_not_null()
        )
        return self._notes(rejected, pl.format("{}: {}", "status", "reason"))

    def doubts(self) -> Table:
        """Selected and whole-model rows that were unstable or throttled."""
        used = self.measured.filter(IN_USE)
        throttle = pl.when("throttled").then(
            pl.format(
                "throttled ({}) at {} MHz",
                THROTTLE_REASONS,
                pl.col("sm_clock_mhz").cast(pl.String).fill_null("unknown"),
            )
        )
        doubtful = used.filter(
            pl.col("warning").is_not_null() | pl.col("throttled").fill_null(False)
        )
        return self._notes(
            doubtful, pl.concat_str("warning", throttle, separator="; ", ignore_nulls=True)
        )

    def set_up_costs(self) -> Table:
        per_backend = (
            self.view.rows()
            .select("job_backend", "status", "backend", "backend_setup_ms", "setup_ms")
            .filter(pl.col("job_backend") != PLAN_BACKEND, status="ok")
            .group_by("backend")
            .agg(
                pl.col("backend_setup_ms").median(),
                pl.col("setup_ms").median(),
                slowest=pl.col("setup_ms").max(),
            )
            .sort("backend")
        )
        rows = [
            (backend, *(figure(value, 3) for value in values))
            for backend, *values in per_backend.iter_rows()
        ]
        return Table(
            ("backend", "load and handles, ms", "a candidate, median ms", "slowest, ms"), rows
        )
