"""A GPU whose queues run late and in a random order, as far as their marks allow. It uses NumPy."""

import random
from collections import deque
from functools import partial

from tunebench.devices.base import Mark, Queue
from tunebench.devices.cpu import Cpu
from tunebench.errors import CallError, OutOfMemoryError


class LazyMark(Mark):
    def __init__(self, gpu):
        self.gpu, self.times_set, self.times_reached = gpu, 0, 0

    def synchronize(self):
        self.gpu.run_until(lambda: self.times_reached == self.times_set)


class LazyQueue(Queue):
    def __init__(self, gpu):
        super().__init__(gpu)
        self.work = deque()
        gpu.queues.append(self)

    def add(self, action, ready=lambda: True):
        self.work.append((ready, action))

    def new_mark(self, timed=True):
        return LazyMark(self.device)

    def set(self, mark):
        def reach():
            mark.times_reached += 1
            Queue.set(self, mark)

        mark.times_set += 1
        self.add(reach)

    def wait_for(self, mark):
        self.add(lambda: None, lambda wanted=mark.times_set: mark.times_reached >= wanted)

    def upload(self, target, values):
        self.device.log.append("upload")
        self.add(partial(Cpu().write, target, values))

    def download(self, values, source):
        self.add(partial(Cpu().read_into, values, source))

    def copy(self, target, source):
        self.add(partial(Cpu().copy, target, source))

    def launch(self, recording):
        def run():
            self.device.log.append("run")
            if self.device.runs_left is not None:
                self.device.runs_left -= 1
            recording()

        self.add(run)


class LazyGpu(Cpu):
    """`log` has each upload as it is queued, and each run as it happens."""

    kind = "cuda"

    def __init__(self, seed=0, largest_block=None, runs_left=None):
        self.random, self.queues, self.log = random.Random(seed), [], []
        self.largest_block, self.runs_left = largest_block, runs_left
        self._main = LazyQueue(self)

    def run_until(self, done):
        while not done():
            ready = [queue for queue in self.queues if queue.work and queue.work[0][0]()]
            self.random.choice(ready).work.popleft()[1]()
        self._check()

    def _check(self):
        if self.runs_left is not None and self.runs_left < 0:
            raise CallError("cuEventSynchronize", "CUDA_ERROR_LAUNCH_FAILED (719)")

    def main_queue(self):
        return self._main

    def new_queue(self):
        return LazyQueue(self)

    def synchronize(self):
        self.run_until(lambda: not self._main.work)

    def allocate(self, nbytes):
        if self.largest_block and nbytes > self.largest_block:
            raise OutOfMemoryError("cuMemAlloc", "CUDA_ERROR_OUT_OF_MEMORY (2)")
        return super().allocate(nbytes)
