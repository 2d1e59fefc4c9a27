"""The results folder. Shards are only ever added, each in one atomic step."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from tunebench.devices.identity import Host
from tunebench.errors import ConfigError, ShardError
from tunebench.files import expand_user, write_atomically
from tunebench.names import id_of
from tunebench.store.rows import Job
from tunebench.store.shard import Shard

if TYPE_CHECKING:
    import polars as pl

T = TypeVar("T")
SHARDS_AT_ONCE = 250
CASE_FOLDER = re.compile(r"b\d+-[a-z][a-z0-9_]*")
SHARD_FILE = "[!.]*.parquet"
"""macOS puts a `._` file beside each file that it copies."""
EXPORTS = "exports"
"""The folder of modules' exports, where a cluster's nodes can read them, and `load` later."""
RUN_ID = "%Y%m%d-%H%M%S-%f"


def new_run_id() -> str:
    """Run ids sort by time."""
    return datetime.now(UTC).strftime(RUN_ID)


def read_record(path: Path, kind: type[T]) -> T | None:
    """None if the JSON file is absent or damaged."""
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except (OSError, ValueError, msgspec.MsgspecError):
        return None


def _check_place(shard: Shard, job: Job, path: Path) -> None:
    if shard.header.job != job:
        raise ShardError(
            f"Shard {path} is refused: it lies under {job.key} but holds "
            f"{shard.header.job.key}. Move it away and run again."
        )


@dataclass(frozen=True)
class History:
    """Where a job stands."""

    good: Shard | None
    """Its latest finished measurement."""
    failure: Shard | None
    """The latest attempt, if that was skipped or failed."""

    @property
    def fingerprint(self) -> dict[str, str | None]:
        return self.good.fingerprint if self.good else {}

    @property
    def failure_reason(self) -> str | None:
        if self.failure is None:
            return None
        return f"{self.failure.header.outcome}: {self.failure.rows[0].reason}"


@dataclass(frozen=True)
class Store:
    root: Path

    @classmethod
    def existing(cls, folder: Path) -> "Store":
        """The results folder that a command names."""
        if not (store := cls(expand_user(folder))).hosts():
            raise ConfigError(
                f"{folder} holds no results. Run `tunebench tune`, or pass --results."
            )
        return store

    def hosts(self) -> list[str]:
        """The folder may hold the user's own things too."""
        return sorted(path.name for path in self.root.glob("*/") if self.has_host(path.name))

    def has_host(self, name: str) -> bool:
        described = self.root / name / "host.json"
        return any(self.shard_paths(name)) or bool(read_record(described, Host))

    def shard_paths(self, host: str, model: str = "*") -> Iterator[Path]:
        with suppress(PermissionError):  # Such as that of lost+found.
            yield from (self.root / host).glob(f"shards/{model}/*/*/{SHARD_FILE}")

    def run_id_after_all(self, run_id: str, hosts: Iterable[str]) -> str:
        """The latest run counts, so a new one must sort last even if a clock is or was wrong."""
        stored = {path.stem for host in hosts for path in self.shard_paths(host)}
        for later in sorted((each for each in stored if each >= run_id), reverse=True):
            with suppress(ValueError):
                # The clock's microseconds keep two runs that start together apart.
                step = timedelta(microseconds=1 + datetime.now(UTC).microsecond)
                return (datetime.strptime(later, RUN_ID) + step).strftime(RUN_ID)
        return run_id

    def plan_path(self, host: str, model: str) -> Path:
        return self.root / host / "tuned" / f"{id_of(model)}.json"

    def _folder(self, job: Job) -> Path:
        return self.root / job.host / "shards" / job.key.partition("/")[2]

    def path_of(self, shard: Shard) -> Path:
        return self._folder(shard.header.job) / f"{shard.header.run_id}.parquet"

    def add(self, shard: Shard) -> Path:
        from tunebench.store import parquet  # Workers never need Arrow, so they are spared it.

        path = self.path_of(shard)
        shard.check_labels(str(path))
        if path.exists():
            raise ShardError(
                f"{path} exists, and measurements are never replaced. Start a new run."
            )
        write_atomically(path, parquet.encode(shard))
        return path

    def jobs(self, host: str) -> list[Job]:
        jobs = []
        for folder in {path.parent for path in self.shard_paths(host)}:
            if not CASE_FOLDER.fullmatch(folder.name):
                raise ShardError(
                    f"{folder} is not the folder of a job. Move it away and run again."
                )
            jobs.append(Job.from_key("/".join((host, *folder.parts[-3:]))))
        return sorted(jobs)

    def paths(self, job: Job) -> list[Path]:
        """Of its shards, the newest first."""
        return sorted(self._folder(job).glob(SHARD_FILE), reverse=True)

    def shards(self, job: Job) -> Iterator[Shard]:
        """The newest first."""
        for path in self.paths(job):
            shard = self._read(path)
            _check_place(shard, job, path)
            yield shard

    @staticmethod
    def read_many(
        places: Sequence[tuple[Job, Path]],
    ) -> Iterator[tuple[list[Shard], "pl.DataFrame"]]:
        """`parquet.read_many`, checked, and in portions that keep the memory low."""
        from tunebench.store import parquet

        for start in range(0, len(places), SHARDS_AT_ONCE):
            portion = places[start : start + SHARDS_AT_ONCE]
            shards, table = parquet.read_many([path for _, path in portion])
            for (job, path), shard in zip(portion, shards, strict=True):
                shard.check_labels(str(path))
                _check_place(shard, job, path)
            yield shards, table

    def finished_shards(self, host: str, *models: str, until: str | None = None) -> Iterator[Shard]:
        """The newest first, of the models that match these patterns, up to the run `until`."""
        paths = (path for model in models for path in self.shard_paths(host, model))
        for path in sorted(paths, key=lambda path: path.name, reverse=True):
            if path.stem <= (until or path.stem):
                shard = self._read(path)
                if shard.header.outcome == "ok":
                    yield shard

    def latest_structure(self, host: str, model: str, until: str | None = None) -> str | None:
        """The model's shapes when it was last measured. Its plan holds only entries for those."""
        shards = self.finished_shards(host, model, until=until)
        return next((shard.fingerprint["model"] for shard in shards), None)

    @staticmethod
    def _read(path: Path) -> Shard:
        from tunebench.store import parquet

        shard = parquet.read(path)
        shard.check_labels(str(path))
        return shard

    def history(self, job: Job, until: str | None = None) -> History:
        """As it stands, or as it stood after the run `until`."""
        failure = None
        for shard in (s for s in self.shards(job) if until is None or s.header.run_id <= until):
            if shard.header.outcome == "ok":
                return History(shard, failure)
            failure = failure or shard
        return History(None, failure)
