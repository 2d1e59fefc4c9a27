"""Copies large host arrays, which takes longer than the GPU's work on them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from tunebench.cores import usable_cores

PIECE_BYTES, MOST_THREADS = 4 << 20, 8
"""Waking a thread costs as much as copying a megabyte, so each gets one large piece."""


class CopyThreads:
    """One thread copies only about 12 GB/s, a quarter of what the bus carries."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MOST_THREADS, "tunebench-copy")
        self._most = min(MOST_THREADS, usable_cores())

    def count_for(self, nbytes: int) -> int:
        return max(1, min(self._most, nbytes // PIECE_BYTES))

    def spread(self, rows: int, nbytes: int, work: Callable[[slice], None]) -> None:
        """Has `work` done on each piece of an array's rows, and waits for them all."""
        step = -(-rows // self.count_for(nbytes))
        first, *others = (slice(at, at + step) for at in range(0, rows, step))
        started: list[Future[None]] = []
        with suppress(RuntimeError):  # Once the main thread has ended, a pool takes no more work.
            started += (self._pool.submit(work, piece) for piece in others)
        try:
            for piece in (first, *others[len(started) :]):
                work(piece)
        finally:
            wait(started)
        for each in started:
            each.result()
