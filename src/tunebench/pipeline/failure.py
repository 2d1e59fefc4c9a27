"""What a run leaves behind: its failure, since Snakemake knows only exit statuses, and its logs."""

import fcntl
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tunebench.errors import StorageError, TunebenchError
from tunebench.files import write_json

FILE, MARKER = "failure.json", "tunebench-run.lock"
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
    """The logs of jobs that met an unexpected error."""
    logs = folder.glob("**/logs/**/*.log")
    return [path for path in logs if CRASH_SIGN.search(path.read_bytes())]


def claim_run(folder: Path) -> int:
    """Marks a new folder as a run's, and as in use until the returned descriptor is closed."""
    folder.mkdir(parents=True, exist_ok=True)
    marker = os.open(folder / MARKER, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    with suppress(OSError):  # Where a file system has no locks, nothing is ever pruned.
        fcntl.flock(marker, fcntl.LOCK_EX)
        os.write(marker, folder.name.encode())
    return marker


def prune_runs(parent: Path) -> None:
    """Deletes the folders of runs that are over and a week old. A renamed one is the user's."""
    for folder in parent.glob("*"):
        with suppress(OSError):
            with (folder / MARKER).open("r+b") as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = marker.read() == os.fsencode(folder.name)
            if is_ours and folder.stat().st_mtime < time.time() - KEEP_LOGS_S:
                shutil.rmtree(folder)
