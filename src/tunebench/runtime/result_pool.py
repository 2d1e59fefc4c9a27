"""The host memory of results, which is reused once the caller has dropped them."""

import ctypes
import os
import weakref
from collections import deque
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from tunebench.devices.base import Device
from tunebench.errors import CallError
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.runtime.call_lock import CallLock

POOLED_BYTES, SPARE_BLOCKS = range(1 << 16, 1 << 28), 3
MOST_PINNED_BYTES, MOST_PINNED_BLOCKS = 1 << 29, 48

_pools: "weakref.WeakSet[ResultPool]" = weakref.WeakSet()


def _take(blocks: deque[Array], nbytes: int) -> Array | None:
    with suppress(IndexError):  # Another thread took the last.
        for _ in range(len(blocks)):
            if len(block := blocks.pop()) == nbytes:
                return block
            blocks.appendleft(block)
    return None


class ResultPool:
    """New memory costs a page fault every 4 KiB, and a GPU cannot write straight to it.

    A block is pinned only in place of one that came back, so a caller who keeps results pins none.
    """

    def __init__(self, device: Device, lock: CallLock) -> None:
        self._device, self._lock = device, lock
        self._spare: deque[Array] = deque(maxlen=SPARE_BLOCKS)
        self._pinned: deque[Array] = deque()
        self._most_bytes = MOST_PINNED_BYTES if device.kind == "cuda" else 0
        self._alive = weakref.WeakValueDictionary[int, Array]()
        """All its pinned blocks, in use or not."""
        self._forked = False
        _pools.add(self)

    def empty(self, shape: Shape) -> Array:
        nbytes = 4 * prod(shape)
        if nbytes not in POOLED_BYTES:
            return np.empty(shape, np.float32)
        block, home = self._block(1 << (nbytes - 1).bit_length())
        lease: Any = (ctypes.c_char * len(block)).from_buffer(block.data)
        weakref.finalize(lease, home.append, block).atexit = False
        return np.frombuffer(lease, np.float32, nbytes // 4).reshape(shape)

    def _block(self, nbytes: int) -> tuple[Array, deque[Array]]:
        """With where it goes back to."""
        if self._forked:
            # A page may since have been copied, and the GPU would write to the child's.
            with self._lock:  # Unpinning waits for the device, which a capture forbids.
                self._pinned, self._forked = deque(), False
        home = self._pinned
        if (block := _take(home, nbytes)) is not None:
            return block, home
        if (block := _take(self._spare, nbytes)) is None:
            return np.empty(nbytes, np.uint8), self._spare
        with self._lock:
            if len(self._alive) >= MOST_PINNED_BLOCKS:
                with suppress(IndexError):
                    home.pop()  # One that is idle, and of another size.
            is_full = len(self._alive) >= MOST_PINNED_BLOCKS
            if is_full or nbytes + sum(map(len, self._alive.values())) > self._most_bytes:
                return block, self._spare
            try:
                pinned = self._device.allocate_result(nbytes)
            except CallError:
                self._most_bytes = 0
                return block, self._spare
            self._alive[id(pinned)] = pinned
        return pinned, home


def _note_a_fork() -> None:
    for pool in list(_pools):
        pool._forked = True


os.register_at_fork(before=_note_a_fork)
