"""What a host's shards say today: the current rows, and what is stale or missing."""

from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from tunebench.backends import BACKENDS
from tunebench.host.fingerprint import Fingerprint, changes
from tunebench.ledger.parquet import SCHEMA
from tunebench.ledger.records import Request, read_requests
from tunebench.ledger.rows import PLAN_BACKEND, Job
from tunebench.ledger.shard import Shard
from tunebench.ledger.store import History, Store

CANDIDATE_KEY = ("model", "batch", "math", "boundary", "backend", "candidate")


@dataclass(frozen=True)
class Shortfall:
    job: Job
    reason: str
    measured_at: str | None
    """Of the earlier measurement that still stands, if there is one."""


@dataclass(frozen=True)
class Ledger:
    store: Store
    host: str

    @cached_property
    def requests(self) -> dict[Job, Request]:
        return {request.job: request for request in read_requests(self.store, self.host)}

    @cached_property
    def histories(self) -> dict[Job, History]:
        return {
            job: self.store.history(job)
            for job in sorted({*self.store.jobs(self.host), *self.requests})
        }

    @cached_property
    def structures(self) -> dict[str, str | None]:
        measured = {job.model for job, history in self.histories.items() if history.good}
        return {model: self.store.latest_structure(self.host, model) for model in sorted(measured)}

    def confirmations(self, model: str) -> list[Shard]:
        return [
            history.good
            for job, history in self.histories.items()
            if (job.model, job.backend) == (model, PLAN_BACKEND)
            and history.good
            and history.fingerprint["model"] == self.structures[model]
        ]

    def _evidence(self, job: Job) -> list[History]:
        """The measurements that a confirmation draws on."""
        jobs = (replace(job, backend=name) for name in BACKENDS if job.backend == PLAN_BACKEND)
        return [self.histories[each] for each in jobs if each in self.histories]

    @cached_property
    def _conditions(self) -> dict[str, Fingerprint]:
        """For each model, what its latest run found that holds for any of its jobs."""
        conditions = {model: {"model": structure} for model, structure in self.structures.items()}
        for request in self.requests.values():
            general = {k: v for k, v in request.fingerprint.items() if not k.endswith("_kernels")}
            conditions.setdefault(request.job.model, {}).update(general)
        return conditions

    def _unmet(self, job: Job, history: History) -> str | None:
        request, evidence = self.requests.get(job), self._evidence(job)
        if request and request.impossible:
            return f"skipped: {request.impossible}"
        if history.setback_reason:
            return history.setback_reason
        if history.good is None:
            if evidence and all(each.setback and not each.good for each in evidence):
                return "there is no measurement to confirm"
            return "not measured yet; the run was stopped before this job"
        if any(
            each.good and each.good.header.run_id > history.good.header.run_id for each in evidence
        ):
            return "its candidates were measured again, and the run was stopped before this job"
        wanted = request.fingerprint if request else self._conditions[job.model]
        shared = [name for name in wanted if name in history.fingerprint]
        return "; ".join(changes(history.fingerprint, wanted, shared)) or None

    @cached_property
    def shortfalls(self) -> list[Shortfall]:
        return [
            Shortfall(job, reason, history.good.header.measured_at if history.good else None)
            for job, history in self.histories.items()
            if (reason := self._unmet(job, history))
        ]

    def rows(self) -> pl.DataFrame:
        """Each job's latest finished shard and any setback since, less the samples."""
        stale = {each.job: each.reason for each in self.shortfalls if each.measured_at}
        frames = [
            pl.scan_parquet(self.store.path_of(shard), glob=False)
            .drop("samples_ms")
            .with_columns(
                stale_reason=pl.lit(stale.get(job) if shard is history.good else None, pl.String)
            )
            for job, history in self.histories.items()
            for shard in (history.good, history.setback)
            if shard
        ]
        columns = pl.DataFrame(SCHEMA.empty_table()).lazy().drop("samples_ms")
        empty = columns.with_columns(stale_reason=pl.lit(None, pl.String))
        # A shard from before a column was added lacks it.
        table = pl.concat([empty, *frames], how="diagonal_relaxed")
        return table.with_columns(stale=pl.col("stale_reason").is_not_null()).collect()

    def current_rows(self) -> pl.DataFrame:
        """One row for each candidate of each boundary. A finalist's is its time in `confirm`."""
        rows = self.rows().with_row_index("order").with_columns(measured_as=pl.col("boundary"))
        rows = rows.with_columns(
            boundary=pl.col("same_work").fill_null(pl.concat_list("boundary"))
        ).drop("same_work")
        # A finalist keeps its boundary's place in the model's order.
        return (
            rows.explode("boundary", empty_as_null=False)
            .with_columns(pl.col("order").min().over("model", "batch", "math", "boundary"))
            .sort("run_id", pl.col("job_backend") == PLAN_BACKEND)
            .unique(CANDIDATE_KEY, keep="last")
            .sort(
                "model",
                "batch",
                "math",
                pl.col("boundary") == "model",
                "order",
                "boundary",
                "median_ms",
                "backend",
                "candidate",
                nulls_last=True,
            )
            .drop("order")
        )
