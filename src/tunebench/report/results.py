"""A host's results, each read or worked out once for all of its tables and plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tunebench.config.settings import Budget
from tunebench.devices.identity import Host
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.plan.file import Plan
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.records import Ceilings, read_budget, read_ceilings, read_host
from tunebench.tuning.peer_comparison import PeerComparison, peer_comparisons
from tunebench.tuning.plans import empty_plan, plans_of, with_selection
from tunebench.tuning.recommendation import Option, Recommendation, options_of, recommend
from tunebench.tuning.token_rates import Rate, token_rates

BOUNDARY_KEY = ("model", "batch", "math", "boundary")
SHOWN_COLUMNS = (
    *("backend", "candidate", "status", "reason", "selected", "tie", "cache", "rel_error"),
    *("median_ms", "ci_low_ms", "ci_high_ms", "host_overhead_ms", "gib_per_s", "tflop_per_s"),
    *("flops", "bytes", "warning", "throttled", "throttle_reasons", "sm_clock_mhz"),
    "job_backend",
)
IN_USE = pl.col("selected") | (pl.col("boundary") == WHOLE_MODEL)
"""The rows whose times the report quotes."""


def model_title(plan: Plan) -> str:
    details = plan.model.source, plan.model.workload, "seeded weights" * plan.model.seeded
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
