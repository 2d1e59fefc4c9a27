"""Fills and copies large host arrays, which takes longer than the GPU's work on them."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np

from tunebench.devices.identity import usable_cores
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array

PIECE_BYTES = 1 << 20
"""A larger array is copied by several threads, in pieces of at least this much."""
MOST_THREADS, PIECES_A_THREAD = 8, 2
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


class Copier:
    """Copies host arrays, the large ones on several threads. One thread moves only 5 to 10 GB/s."""

    def __init__(self) -> None:
        self._threads = min(MOST_THREADS, usable_cores())

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads, "tunebench-copy")

    def copy(self, target: Array, source: Array, copied: Callable[[Array], None]) -> None:
        """`target` is dense. `copied` gets each piece of it, in order, once that is filled."""
        flat = source.flags.c_contiguous
        source = source.reshape(-1) if flat else source
        target = target.reshape(source.shape)
        count = min(target.nbytes // PIECE_BYTES, PIECES_A_THREAD * self._threads, len(target))
        step, work = -(-len(target) // max(count, 1)), list[Future[None]]()
        pieces = [slice(first, first + step) for first in range(0, len(target), step)]

        def fill(at: slice) -> None:
            np.copyto(target[at], source[at], casting="unsafe")

        with suppress(RuntimeError):  # Once the main thread has ended, a pool takes no more work.
            work += (self._pool.submit(fill, at) for at in pieces if count > 1)
        try:
            for at, started in zip_longest(pieces, work):
                if started:
                    started.result()
                else:
                    fill(at)
                copied(target[at])
        finally:
            if work:
                wait(work)
