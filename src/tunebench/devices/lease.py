"""One job at a time on each device, across all runs on this machine.

Snakemake's resources neither assign a GPU nor see other runs. The kernel frees a lock when its
process dies, however it dies.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from tunebench.devices.cards import Card
from tunebench.errors import StorageError

POLL_S, PATIENT_POLLS = 0.02, 3000
ADVICE = "Set TUNEBENCH_LOCKS to a folder that all users of this machine can write."


def lock_folder() -> Path:
    # Not TMPDIR, which schedulers set for each job.
    shared = Path("/tmp") if os.access("/tmp", os.W_OK) else Path(tempfile.gettempdir())
    folder = Path(os.environ.get("TUNEBENCH_LOCKS") or shared / "tunebench-locks")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)  # Like /tmp: anyone adds a lock, and nobody removes another's.
    if folder.is_symlink() and folder.lstat().st_uid not in (os.geteuid(), 0):
        raise StorageError(f"The lock folder {folder} is another user's link. {ADVICE}")
    return folder


def _open(path: Path) -> int:
    """Another user may have put anything there, so no link is followed and nothing is written."""
    # Linux refuses O_CREAT on another user's file in a sticky folder, so making is a step apart.
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o666)
        return descriptor
    access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY  # Only NFS needs the first.
    return os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)


def _try_lock(card: Card | None) -> int | None:
    """The descriptor that holds the lock until it is closed."""
    name = f"{card.uuid if card else 'cpu'}.lock"
    try:
        descriptor = _open(lock_folder() / name)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
    except BlockingIOError:
        return None
    except OSError as error:
        path = error.filename or name
        cause = "it is a link" if os.path.islink(path) else error.strerror  # noqa: PTH114
        raise StorageError(f"Cannot lock {path}: {cause}. {ADVICE}") from error
    return descriptor


def is_leased(card: Card | None) -> bool:
    if (lock := _try_lock(card)) is not None:
        os.close(lock)
    return lock is None


@contextmanager
def lease(
    cards: Sequence[Card],
    on_long_wait: Callable[[], None] = lambda: None,
    accept: Callable[[Card | None], bool] = lambda _: True,
) -> Iterator[Card | None]:
    """Wait for any one of `cards`, or with none for the CPU. `accept` is asked under its lock."""
    devices: list[Card | None] = [*cards] or [None]
    for attempt in count():
        if attempt == PATIENT_POLLS:
            on_long_wait()
        for card in devices:
            if (lock := _try_lock(card)) is not None:
                try:
                    if accept(card):
                        yield card
                        return
                finally:
                    os.close(lock)
        time.sleep(POLL_S)
