"""The results folder. Shards are only ever added, each in one atomic step."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tunebench.errors import ShardError
from tunebench.files import write_atomically
from tunebench.ledger.rows import Job
from tunebench.ledger.shard import Shard
from tunebench.names import id_of

if TYPE_CHECKING:
    import polars as pl

SHARDS_AT_ONCE = 250
CASE_FOLDER = re.compile(r"b(\d+)-([a-z][a-z0-9_]*)")


def new_run_id() -> str:
    """Run ids sort by time."""
    return datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")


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
    setback: Shard | None
    """The latest attempt, if that was skipped or failed."""

    @property
    def fingerprint(self) -> dict[str, str | None]:
        return self.good.fingerprint if self.good else {}

    @property
    def setback_reason(self) -> str | None:
        if self.setback is None:
            return None
        return f"{self.setback.header.outcome}: {self.setback.rows[0].reason}"


@dataclass(frozen=True)
class Store:
    root: Path

    def hosts(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob("*/host.json"))

    def plan_path(self, host: str, model: str) -> Path:
        return self.root / host / "tuned" / f"{id_of(model)}.json"

    def is_published(self, host: str, models: Sequence[str] = ()) -> bool:
        """Whether its reports, and these models' plans, are there and newer than every shard."""
        folder = self.root / host
        files = [self.root / "RESULTS.md", self.root / "index.html"]
        files += [folder / name for name in ("report.md", "report.html", "timings.parquet")]
        files += [self.plan_path(host, model) for model in models]
        shards = folder.glob("shards/*/*/*/*.parquet")
        newest = max((path.stat().st_mtime for path in shards), default=0)
        return all(path.exists() and path.stat().st_mtime >= newest for path in files)

    def _folder(self, job: Job) -> Path:
        case = f"b{job.batch}-{job.precision}"
        return self.root / job.host / "shards" / job.model / job.backend / case

    def path_of(self, shard: Shard) -> Path:
        return self._folder(shard.header.job) / f"{shard.header.run_id}.parquet"

    def add(self, shard: Shard) -> Path:
        from tunebench.ledger import parquet  # Workers never need Arrow, so they are spared it.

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
        for folder in {
            path.parent for path in (self.root / host / "shards").glob("*/*/*/*.parquet")
        }:
            if not (case := CASE_FOLDER.fullmatch(folder.name)):
                raise ShardError(
                    f"{folder} is not the folder of a job. Move it away and run again."
                )
            jobs.append(Job.of(host, folder.parts[-3], folder.parts[-2], int(case[1]), case[2]))
        return sorted(jobs)

    def paths(self, job: Job) -> list[Path]:
        """Of its shards, the newest first."""
        return sorted(self._folder(job).glob("*.parquet"), reverse=True)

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
        from tunebench.ledger import parquet

        for start in range(0, len(places), SHARDS_AT_ONCE):
            portion = places[start : start + SHARDS_AT_ONCE]
            shards, table = parquet.read_many([path for _, path in portion])
            for (job, path), shard in zip(portion, shards, strict=True):
                shard.check_labels(str(path))
                _check_place(shard, job, path)
            yield shards, table

    def latest_structure(self, host: str, model: str) -> str | None:
        """The model's shapes when it was last measured. Its plan holds only entries for those."""
        paths = (self.root / host / "shards" / model).glob("*/*/*.parquet")
        for path in sorted(paths, key=lambda path: path.name, reverse=True):
            if (shard := self._read(path)).header.outcome == "ok":
                return shard.fingerprint["model"]
        return None

    @staticmethod
    def _read(path: Path) -> Shard:
        from tunebench.ledger import parquet

        shard = parquet.read(path)
        shard.check_labels(str(path))
        return shard

    def history(self, job: Job) -> History:
        setback = None
        for shard in self.shards(job):
            if shard.header.outcome == "ok":
                return History(shard, setback)
            setback = setback or shard
        return History(None, setback)
