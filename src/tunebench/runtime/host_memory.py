"""Fills and copies large host arrays, which takes longer than the GPU's work on them."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from tunebench.devices.identity import usable_cores
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array

PIECE_BYTES, MOST_THREADS = 4 << 20, 8
"""Waking a thread costs as much as copying a megabyte, so each gets one large piece."""
POOLED_BYTES, SPARE_BLOCKS = range(1 << 20, 1 << 28), 3


class ResultPool:
    """Reuses the memory of results that the caller has dropped.

    New memory costs a page fault every 4 KiB, and more to give back than to fill.
    """

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=SPARE_BLOCKS)

    def empty(self, shape: Shape) -> Array:
        nbytes = 4 * prod(shape)
        if nbytes not in POOLED_BYTES:
            return np.empty(shape, np.float32)
        block = self._take(1 << (nbytes - 1).bit_length())
        lease: Any = (ctypes.c_char * len(block)).from_buffer(block.data)
        weakref.finalize(lease, self._spare.append, block).atexit = False
        return np.frombuffer(lease, np.float32, nbytes // 4).reshape(shape)

    def _take(self, nbytes: int) -> Array:
        with suppress(IndexError):  # Another thread took the last.
            for _ in range(len(self._spare)):
                if len(block := self._spare.pop()) == nbytes:
                    return block
                self._spare.appendleft(block)
        return np.empty(nbytes, np.uint8)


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
