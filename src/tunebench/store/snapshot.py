"""A results folder as it stands, or as it stood when one of its runs ended."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tunebench.errors import ConfigError
from tunebench.store.folder import History, Store
from tunebench.store.records import read_requests
from tunebench.store.rows import Job

MOST_RUNS_NAMED = 20


@dataclass(frozen=True)
class Snapshot:
    store: Store
    until: str | None = None
    """The id of the last run that counts."""
    _structures: dict[tuple[str, str], str | None] = field(default_factory=dict, compare=False)

    @classmethod
    def named(cls, name: str) -> "Snapshot":
        """From `FOLDER` or `FOLDER@RUN_ID`. A folder's own name may hold an `@`."""
        folder, _, run_id = name.rpartition("@")
        whole = not folder or Path(name).is_dir()
        root = Path(name if whole else folder)
        if not name or not root.is_dir():
            tried = repr(name) if whole else f"{name!r} or {folder!r}"
            raise ConfigError(
                f"There is no folder {tried}. Name a results folder, or FOLDER@RUN_ID."
            )
        snapshot = cls(Store(root), None if whole else run_id)
        runs = sorted({run for each in snapshot._runs.values() for run in each})
        if not runs:
            raise ConfigError(
                f"{root} holds no measurements. Name the folder that has RESULTS.md in it, "
                "or run `tunebench tune` first."
            )
        if not whole and run_id not in runs:
            earlier = len(runs) - MOST_RUNS_NAMED
            raise ConfigError(
                f"{root} has no run {run_id!r}. Name one of {', '.join(runs[-MOST_RUNS_NAMED:])}"
                + (f", or of the {earlier} before them." if earlier > 0 else ".")
            )
        return snapshot

    def __str__(self) -> str:
        return f"{self.store.root}@{self.until}" if self.until else str(self.store.root)

    @cached_property
    def _runs(self) -> dict[str, set[str]]:
        return {
            host: {path.stem for path in self.store.shard_paths(host)}
            for host in self.store.hosts()
        }

    def _counts(self, run_id: str) -> bool:
        return self.until is None or run_id <= self.until

    def hosts(self) -> list[str]:
        return [host for host, runs in self._runs.items() if any(map(self._counts, runs))]

    def refusals(self, host: str) -> dict[Job, str]:
        """Why the latest run could not attempt a job. Of earlier runs that is not kept."""
        latest = all(map(self._counts, self._runs[host]))
        requests = read_requests(self.store, host) if latest else []
        return {request.job: request.impossible for request in requests if request.impossible}

    def _structure(self, host: str, model: str) -> str | None:
        if (host, model) not in self._structures:
            self._structures[host, model] = self.store.latest_structure(host, model, self.until)
        return self._structures[host, model]

    def history(self, job: Job) -> History:
        """A measurement of shapes that the model no longer has is in no plan, and is left out."""
        failure = None
        for shard in self.store.shards(job):
            if self._counts(shard.header.run_id):
                if shard.header.outcome == "ok":
                    current = shard.fingerprint["model"] == self._structure(job.host, job.model)
                    return History(shard if current else None, failure)
                failure = failure or shard
        return History(None, failure)
