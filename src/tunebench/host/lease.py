"""One job at a time on each device, across all runs on this machine.

Snakemake's resources neither assign a GPU nor see other runs. The kernel frees a lock when its
process dies, however it dies.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tunebench.devices.cards import Card

POLL_S = 0.05


def lock_folder() -> Path:
    # Not TMPDIR, which schedulers set for each job.
    shared = Path("/tmp") if os.access("/tmp", os.W_OK) else Path(tempfile.gettempdir())
    folder = Path(os.environ.get("TUNEBENCH_LOCKS") or shared / "tunebench-locks")
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):  # Another user made it.
        folder.chmod(0o777)
    return folder


def _try_lock(card: Card | None) -> BaseFileLock | None:
    lock = FileLock(lock_folder() / f"{card.uuid if card else 'cpu'}.lock", mode=0o666)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def is_leased(card: Card | None) -> bool:
    if lock := _try_lock(card):
        lock.release()
    return lock is None


@contextmanager
def lease(cards: Sequence[Card]) -> Iterator[Card | None]:
    """Wait for any one of `cards`. With none, wait for the CPU."""
    devices: list[Card | None] = [*cards] or [None]
    while True:
        for card in devices:
            if lock := _try_lock(card):
                try:
                    yield card
                finally:
                    lock.release()
                return
        time.sleep(POLL_S)
