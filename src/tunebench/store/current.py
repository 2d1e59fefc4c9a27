"""What a host's shards say today: the current rows, and what is stale or missing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from tunebench.backends import BACKENDS, is_plugged
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.names import MARK, TOKEN_WORKLOAD, id_of
from tunebench.plan.fingerprint import Fingerprint, changes
from tunebench.store.folder import History, Store
from tunebench.store.parquet import SCHEMA
from tunebench.store.records import Request, read_requests
from tunebench.store.rows import PLAN_BACKEND, Job, is_peer
from tunebench.store.shard import Shard
from tunebench.store.sizes import at_current_sizes

CANDIDATE_KEY = ("model", "batch", "math", "boundary", "backend", "candidate")
SHARD_KEY = ("host", "model", "job_backend", "batch", "math", "outcome")
FULL_NAME = (
    pl.when(pl.col("named_by_size") | pl.col("workload").str.contains(TOKEN_WORKLOAD))
    .then(pl.concat_str("model", "workload", separator=MARK))
    .otherwise("model")
)


@dataclass(frozen=True)
class MissingWork:
    job: Job
    reason: str
    measured_at: str | None
    """Of the earlier measurement that still stands, if there is one."""


def _run_wide(fingerprint: Fingerprint) -> Fingerprint:
    """The fields that are the same for all jobs of one model in one run."""
    own = ("gguf", "cache") if "gguf" in fingerprint else ()  # Such a job's cache is always hot.
    return {k: v for k, v in fingerprint.items() if k not in own and not k.endswith("_kernels")}


def _current_places(keys: pl.DataFrame) -> pl.DataFrame:
    """Of one model: which row stands for each candidate of each boundary, in the order to show."""
    case = "batch", "math"
    return (
        keys.lazy()
        .sort(*case, "job_backend", maintain_order=True)
        .with_row_index("order")
        .with_columns(boundary=pl.col("same_work").fill_null(pl.concat_list("boundary")))
        .drop("same_work")
        .explode("boundary", empty_as_null=False)
        # A finalist keeps its boundary's place in the model's order.
        .with_columns(pl.col("order").min().over(*case, "boundary"))
        .sort("run_id", pl.col("job_backend") == PLAN_BACKEND, maintain_order=True)
        .unique(CANDIDATE_KEY, keep="last")
        .sort(
            *case,
            pl.col("boundary") == WHOLE_MODEL,
            *("order", "boundary", "median_ms", "backend", "candidate"),
            nulls_last=True,
        )
        .select("row", "boundary")
        .collect(engine="in-memory")
    )


@dataclass(frozen=True)
class CurrentView:
    store: Store
    host: str

    @cached_property
    def requests(self) -> dict[Job, Request]:
        return {request.job: request for request in read_requests(self.store, self.host)}

    @cached_property
    def _latest_shards(self) -> tuple[dict[Job, History], list[pl.DataFrame]]:
        """Reads every job's newest shard, and goes further back for those that did not finish."""
        jobs = at_current_sizes(self.store, sorted({*self.store.jobs(self.host), *self.requests}))
        histories = dict.fromkeys(jobs, History(None, None))
        unread = {job: self.store.paths(job) for job in jobs}
        tables, newest = [], True
        while places := [(job, paths.pop(0)) for job, paths in unread.items() if paths]:
            for shards, table in self.store.read_many(places):
                tables.append(table if newest else table.filter(outcome="ok"))
                for shard in shards:
                    job = shard.header.job
                    if shard.header.outcome == "ok":
                        histories[job] = replace(histories[job], good=shard)
                        del unread[job]
                    elif newest:
                        histories[job] = History(None, shard)
            newest = False
        return histories, tables

    @property
    def histories(self) -> dict[Job, History]:
        """Their shards are abridged: of the rows, only the whole model's are sure to be there."""
        return self._latest_shards[0]

    @cached_property
    def _finished(self) -> dict[str, list[Shard]]:
        by_model: dict[str, list[Shard]] = {}
        for job, history in self.histories.items():
            if history.good:
                by_model.setdefault(job.model, []).append(history.good)
        return by_model

    @cached_property
    def structures(self) -> dict[str, str | None]:
        """Each model's shapes when it was last measured."""
        return {
            model: max(shards, key=lambda shard: shard.header.run_id).fingerprint["model"]
            for model, shards in self._finished.items()
        }

    @cached_property
    def _with_named_sizes(self) -> set[str]:
        return {id_of(model) for model in self._finished if MARK in model}

    def title(self, model: str) -> str:
        """For tables. A size that is filed under the plain id is shown as the others are."""
        named = model in self._with_named_sizes and model in self._finished
        workload = self.latest(model).header.workload if named else None
        return f"{model}{MARK}{workload}" if workload else model

    def finished(self, model: str, backend: str) -> list[Shard]:
        """The latest finished shard of each such job."""
        return [s for s in self._finished.get(model, []) if s.header.job_backend == backend]

    def latest(self, model: str) -> Shard:
        return max(self._finished[model], key=lambda shard: shard.header.run_id)

    def peer_shards(self, model: str) -> list[Shard]:
        """The latest finished shard of each peer's job."""
        return [s for s in self._finished.get(model, []) if is_peer(s.header.job_backend)]

    def confirmations(self, model: str) -> list[Shard]:
        shards = self.finished(model, PLAN_BACKEND)
        return [s for s in shards if s.fingerprint["model"] == self.structures[model]]

    @cached_property
    def past_confirmations(self) -> dict[Job, list[Shard]]:
        """Every finished confirmation of each job, abridged, the oldest first."""
        latest = {s.header.job: s for model in self.structures for s in self.confirmations(model)}
        places = [
            (job, path)
            for job, shard in latest.items()
            for path in reversed(self.store.paths(job))
            if path.stem < shard.header.run_id
        ]
        earlier: dict[Job, list[Shard]] = {job: [] for job in latest}
        for shards, _ in self.store.read_many(places):
            for shard in (shard for shard in shards if shard.header.outcome == "ok"):
                earlier[shard.header.job].append(shard)
        return {job: [*earlier[job], shard] for job, shard in latest.items()}

    @cached_property
    def _plugged(self) -> set[str]:
        return {job.backend for job in self.requests if is_plugged(job.backend)}

    def _evidence(self, job: Job) -> list[History]:
        """The measurements that a confirmation draws on."""
        names = (*BACKENDS, *self._plugged) if job.backend == PLAN_BACKEND else ()
        jobs = (replace(job, backend=name) for name in names)
        return [self.histories[each] for each in jobs if each in self.histories]

    @cached_property
    def _conditions(self) -> dict[str, Fingerprint]:
        """For each model, what its latest run found that holds for any of its jobs."""
        conditions = {model: {"model": structure} for model, structure in self.structures.items()}
        for request in (each for each in self.requests.values() if not each.impossible):
            general = _run_wide(request.fingerprint)
            conditions.setdefault(request.job.model, {}).update(general)
        return conditions

    def _why_outdated(self, job: Job, history: History) -> str | None:
        request, evidence = self.requests.get(job), self._evidence(job)
        if request and request.impossible:
            return f"skipped: {request.impossible}"
        if history.failure_reason:
            return history.failure_reason
        if history.good is None:
            if evidence and all(each.failure and not each.good for each in evidence):
                return "there is no measurement to confirm"
            return "not measured yet; the run was stopped before this job"
        confirmed_in = history.good.header.run_id
        if any(each.good and each.good.header.run_id > confirmed_in for each in evidence):
            return "its candidates were measured again, and the run was stopped before this job"
        wanted = request.fingerprint if request else self._conditions[job.model]
        had = history.fingerprint if request else _run_wide(history.fingerprint)
        shared = [name for name in wanted if name in had]
        return "; ".join(changes(history.fingerprint, wanted, shared)) or None

    @cached_property
    def missing_work(self) -> list[MissingWork]:
        return [
            MissingWork(job, reason, history.good.header.measured_at if history.good else None)
            for job, history in self.histories.items()
            if (reason := self._why_outdated(job, history))
        ]

    @cached_property
    def stale(self) -> dict[Job, str]:
        """Why each measurement that still stands is out of date."""
        return {each.job: each.reason for each in self.missing_work if each.measured_at}

    def rows(self) -> pl.DataFrame:
        """Each job's latest finished shard and any failure since, without the samples.

        Here `model` holds the full name, as it does in a job.
        """
        empty = pl.DataFrame(SCHEMA.empty_table()).drop("samples_ms")
        table = pl.concat([empty, *self._latest_shards[1]])
        if any(MARK in job.model for job in self.histories):
            table = table.with_columns(model=FULL_NAME)
        stale = pl.DataFrame(
            [
                (job.host, job.model, job.backend, job.batch, job.precision, "ok", reason)
                for job, reason in self.stale.items()
            ],
            {name: empty.schema[name] for name in SHARD_KEY} | {"stale_reason": pl.String()},
            orient="row",
        )
        reasons = table.select(SHARD_KEY).join(stale, SHARD_KEY, "left", maintain_order="left")
        reason = reasons["stale_reason"]
        return table.with_columns(reason, stale=reason.is_not_null())

    @cached_property
    def _places(self) -> list[pl.DataFrame]:
        keys = self.rows().select(*CANDIDATE_KEY, "run_id", "job_backend", "median_ms", "same_work")
        keys = keys.with_row_index("row").sort("model", maintain_order=True)
        return [_current_places(each) for each in keys.partition_by("model") or [keys]]

    def current_rows_by_model(self) -> Iterator[pl.DataFrame]:
        """One row for each candidate of each boundary. A finalist's is its time in `confirm`.

        They come in pieces, since at once they would double the memory that is in use.
        """
        rows = self.rows().drop("same_work")
        for places in self._places:
            # A gather is only quick on the few chunks that hold this model.
            first, last = places.select(first=pl.min("row"), last=pl.max("row")).fill_null(0).row(0)
            current = rows[first : last + 1][places["row"] - first]
            yield current.with_columns(places["boundary"], measured_as=pl.col("boundary"))
