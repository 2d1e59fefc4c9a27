import os

import numpy as np
import pytest
from support.doubles.lazy_gpu import LazyGpu

from tunebench.devices.cpu import Cpu
from tunebench.errors import OutOfMemoryError
from tunebench.runtime import result_pool
from tunebench.runtime.call_lock import CallLock
from tunebench.runtime.result_pool import ResultPool

SHAPE, BLOCK_BYTES = (300, 1000), 2 << 20


class PinningGpu(LazyGpu):
    def __init__(self):
        super().__init__()
        self.pinned = []

    def allocate_result(self, nbytes):
        block = super().allocate_result(nbytes)
        self.pinned.append(block.ctypes.data)
        return block


def test_a_results_memory_is_reused_only_once_nothing_sees_it():
    pool = ResultPool(Cpu(), CallLock())
    first = pool.empty(SHAPE)
    address, corner = first.ctypes.data, first[5:, ::2]
    del first
    second = pool.empty(SHAPE)
    assert not np.shares_memory(second, corner)
    del corner
    third = pool.empty((290, 1000))
    assert (third.ctypes.data, third.shape, third.flags.writeable) == (address, (290, 1000), True)


def test_a_loop_that_drops_its_results_pins_two_blocks_and_one_that_keeps_them_none():
    pool = ResultPool(gpu := PinningGpu(), CallLock())
    _kept = [pool.empty(SHAPE) for _ in range(5)]
    assert not gpu.pinned
    for _ in range(9):
        latest = pool.empty(SHAPE)
    assert len(gpu.pinned) == 2
    assert latest.ctypes.data in gpu.pinned


def test_pinned_memory_is_bounded_however_results_are_kept(monkeypatch):
    monkeypatch.setattr(result_pool, "MOST_PINNED_BYTES", 3 * BLOCK_BYTES)
    pool, kept = ResultPool(gpu := PinningGpu(), CallLock()), []
    for _ in range(9):
        pool.empty(SHAPE)
        kept.append(pool.empty(SHAPE))
    assert len(gpu.pinned) == 3
    assert len({each.ctypes.data for each in kept}) == 9


def test_small_results_pin_few_blocks_and_idle_ones_make_room_for_another_size():
    pool, kept, small = ResultPool(gpu := PinningGpu(), CallLock()), [], (1 << 14,)
    for _ in range(200):
        pool.empty(small)
        kept.append(pool.empty(small))
    assert len(gpu.pinned) == result_pool.MOST_PINNED_BLOCKS
    kept.clear()
    pool.empty(SHAPE)
    assert pool.empty(SHAPE).ctypes.data == gpu.pinned[result_pool.MOST_PINNED_BLOCKS]


def test_memory_that_cannot_be_pinned_serves_as_it_is(monkeypatch):
    def refuse(nbytes):
        raise OutOfMemoryError("cuMemHostRegister", "CUDA_ERROR_OUT_OF_MEMORY (2)")

    monkeypatch.setattr(gpu := LazyGpu(), "allocate_result", refuse)
    pool = ResultPool(gpu, CallLock())
    assert len({pool.empty(SHAPE).ctypes.data for _ in range(3)}) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_what_was_pinned_before_a_fork_is_not_written_again():
    pool = ResultPool(gpu := PinningGpu(), CallLock())
    pool.empty(SHAPE)
    pool.empty(SHAPE)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    pool.empty(SHAPE)
    pool.empty(SHAPE)
    assert len(gpu.pinned) == 2
