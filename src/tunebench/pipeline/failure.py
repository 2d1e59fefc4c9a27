"""Carries an expected failure out of Snakemake, which knows only that a job did not exit with 0."""

import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tunebench.errors import StorageError, TunebenchError
from tunebench.files import write_json

FILE = "failure.json"
KEEP_LOGS_S = 7 * 24 * 3600
CRASH_SIGN = re.compile(b"Traceback|The worker failed")


@dataclass(frozen=True)
class Failure:
    message: str
    exit_status: int


def record_failure(folder: Path, error: TunebenchError) -> None:
    with suppress(StorageError):
        write_json(folder / FILE, Failure(str(error), error.exit_status))


def read_failure(folder: Path) -> Failure | None:
    path = next(folder.rglob(FILE), None)
    return msgspec.json.decode(path.read_bytes(), type=Failure) if path else None


def crash_logs(folder: Path) -> list[Path]:
    """The logs of jobs that met an error that nobody expected."""
    logs = folder.glob("**/logs/**/*.log")
    return [path for path in logs if CRASH_SIGN.search(path.read_bytes())]


def prune_runs(parent: Path) -> None:
    for earlier in parent.iterdir():
        with suppress(OSError):  # Another run may be pruning too.
            if earlier.stat().st_mtime < time.time() - KEEP_LOGS_S:
                shutil.rmtree(earlier)
