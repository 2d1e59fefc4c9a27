"""Transfers that run beside a device's launches. These do their work at once; a GPU's do not."""

import time
from typing import TYPE_CHECKING, Self

from tunebench.ir.precision import Array

if TYPE_CHECKING:
    from tunebench.devices.base import Buffer, Device


class Mark:
    """A point in a queue. It can be set again once nothing waits for it."""

    reached_s = 0.0

    def synchronize(self) -> None:
        """Wait until its queue has got there."""

    def ms_since(self, earlier: Self) -> float:
        return 1e3 * (self.reached_s - earlier.reached_s)


class Queue:
    """Work in order. An array must be left alone until a later mark is reached."""

    def __init__(self, device: "Device") -> None:
        self.device = device

    def new_mark(self) -> Mark:
        return Mark()

    def set(self, mark: Mark) -> None:
        mark.reached_s = time.perf_counter()

    def wait_for(self, mark: Mark) -> None:
        """Hold later work back until a mark of another queue is reached."""

    def upload(self, target: "Buffer", values: Array) -> None:
        self.device.write(target, values)

    def download(self, values: Array, source: "Buffer") -> None:
        self.device.read_into(values, source)
