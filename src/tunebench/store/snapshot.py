"""A results folder as it stands, or as it stood when one of its runs ended."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from tunebench.errors import ConfigError
from tunebench.store.folder import History, Store
from tunebench.store.records import read_requests
from tunebench.store.rows import Job
from tunebench.store.sizes import at_current_sizes, latest_header

MOST_RUNS_NAMED = 20


@dataclass(frozen=True)
class Snapshot:
    store: Store
    until: str | None = None
    """The id of the last run that counts."""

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

    def _is_latest(self, host: str) -> bool:
        return all(map(self._counts, self._runs[host]))

    def jobs(self, host: str) -> list[Job]:
        """Which sizes an earlier run had dropped is not kept."""
        jobs = self.store.jobs(host)
        return at_current_sizes(self.store, jobs) if self._is_latest(host) else jobs

    def names_by_size(self, host: str) -> dict[tuple[str, str | None], str]:
        """The full name of each id and workload."""
        names = sorted({job.model for job in self.jobs(host)})
        headers = {name: latest_header(self.store, host, name, self.until) for name in names}
        return {(x.model, x.workload): name for name, x in headers.items() if x}

    def refusals(self, host: str) -> dict[Job, str]:
        """Why the latest run could not attempt a job. Of earlier runs that is not kept."""
        requests = read_requests(self.store, host) if self._is_latest(host) else []
        return {request.job: request.impossible for request in requests if request.impossible}

    @cached_property
    def _structure(self) -> Callable[[str, str], str | None]:
        return cache(partial(self.store.latest_structure, until=self.until))

    def history(self, job: Job) -> History:
        """A measurement of shapes that the model no longer has is in no plan, and is left out."""
        found = self.store.history(job, self.until)
        if found.good and found.fingerprint["model"] != self._structure(job.host, job.model):
            return History(None, found.failure)
        return found
