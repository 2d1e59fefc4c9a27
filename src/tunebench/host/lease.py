"""One job at a time on each device, across all runs on this machine.

Snakemake's resources neither assign a GPU nor see other runs. The kernel frees a lock when its
process dies, however it dies.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tunebench.devices.cards import Card
from tunebench.errors import StorageError

POLL_S, PATIENT_POLLS = 0.02, 3000


def lock_folder() -> Path:
    # Not TMPDIR, which schedulers set for each job.
    shared = Path("/tmp") if os.access("/tmp", os.W_OK) else Path(tempfile.gettempdir())
    folder = Path(os.environ.get("TUNEBENCH_LOCKS") or shared / "tunebench-locks")
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):  # Another user made it.
        folder.chmod(0o777)
    return folder


def _try_lock(card: Card | None) -> BaseFileLock | None:
    try:
        lock = FileLock(lock_folder() / f"{card.uuid if card else 'cpu'}.lock", mode=0o666)
        lock.acquire(blocking=False)
    except Timeout:
        return None
    except OSError as error:
        raise StorageError(
            f"Cannot lock {error.filename}: {error.strerror}. Set TUNEBENCH_LOCKS to another "
            "folder."
        ) from error
    return lock


def is_leased(card: Card | None) -> bool:
    if lock := _try_lock(card):
        lock.release()
    return lock is None


@contextmanager
def lease(
    cards: Sequence[Card], on_long_wait: Callable[[], None] = lambda: None
) -> Iterator[Card | None]:
    """Wait for any one of `cards`. With none, wait for the CPU."""
    devices: list[Card | None] = [*cards] or [None]
    for attempt in count():
        if attempt == PATIENT_POLLS:
            on_long_wait()
        for card in devices:
            if lock := _try_lock(card):
                try:
                    yield card
                finally:
                    lock.release()
                return
        time.sleep(POLL_S)
