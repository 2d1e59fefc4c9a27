"""Moves batches of host arrays through a device, and times each phase."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from queue import LifoQueue

import numpy as np

from tunebench.devices.base import Buffer, Device
from tunebench.devices.identity import usable_cores
from tunebench.errors import CallError
from tunebench.ir.precision import Array, numpy_type
from tunebench.ir.problem import Layout
from tunebench.runtime.call_lock import CallLock
from tunebench.runtime.executable import Executable

PIECE_BYTES = 1 << 20
"""A larger array is copied by several threads, in pieces of at least this much."""
MOST_THREADS, PIECES_A_THREAD = 8, 2
DIRECT_BYTES = 1 << 16
"""From here on, it pays to ask whether the caller's array is pinned."""
CALLS_AT_ONCE = 4


class Phases(defaultdict[str, float]):
    """Milliseconds, by the fields of `Telemetry`."""

    def __init__(self) -> None:
        super().__init__(float)
        self._since = time.perf_counter()

    def lap(self, phase: str | None) -> None:
        """Counts the time since the last lap as this phase, or as none."""
        now = time.perf_counter()
        if phase:
            self[phase] += 1e3 * (now - self._since)
        self._since = now


@dataclass(frozen=True)
class Batch:
    """Some items of a call, as host arrays."""

    items: slice
    executable: Callable[[], Executable]
    inputs: Sequence[Array]
    result: Array
    unpack: Callable[[Array], None] | None = None
    """Fills the result from the executable's output, where the two differ."""
    meanwhile: Callable[[], None] | None = None
    """Host work that must precede that, and that the device need not wait for."""


Rescue = Callable[[Batch, CallError], None]


def run_on_cpu(batch: Batch, device: Device, phases: Phases) -> None:
    executable = batch.executable()
    phases.lap("plan_ms")
    *layouts, last = executable.layouts
    given = zip(batch.inputs, layouts, strict=True)
    inputs = [np.ascontiguousarray(x, numpy_type(layout.element)) for x, layout in given]
    output = np.empty(last.shape, np.float32) if batch.unpack else batch.result
    phases.lap("pack_ms")
    executable.run(device.main_queue(), [x.ctypes.data for x in (*inputs, output)])
    phases.lap("cpu_ms")
    if batch.meanwhile:
        batch.meanwhile()
    if batch.unpack:
        batch.unpack(output)
    phases.lap("decode_ms")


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
        if count < 2:
            np.copyto(target, source, casting="unsafe")
            return copied(target)
        step = -(-len(target) // count)
        pieces = [slice(start, start + step) for start in range(0, len(target), step)]
        work = [self._pool.submit(np.copyto, target[at], source[at], "unsafe") for at in pieces]
        try:
            for at, each in zip(pieces, work, strict=True):
                each.result()
                copied(target[at])
        finally:
            wait(work)
        return None


class _Slot:
    """Carries one batch at a time, on a queue of its own and through memory that it keeps."""

    def __init__(self, device: Device, copier: Copier, lock: CallLock) -> None:
        self._device, self._queue, self._copier, self._lock = (
            device,
            device.new_queue(),
            copier,
            lock,
        )
        self._marks = [self._queue.new_mark() for _ in range(5)]
        self._pinned: dict[int, Array] = {}
        self._buffers: dict[int, Buffer] = {}
        self._output: Array | None = None

    def _on_host(self, port: int, layout: Layout) -> Array:
        if port not in self._pinned or self._pinned[port].nbytes < layout.nbytes:
            with self._lock:  # Freeing the old one waits for the device, which a capture forbids.
                self._pinned[port] = self._device.allocate_host(layout.nbytes)
        return self._pinned[port][: layout.nbytes].view(numpy_type(layout.element))

    def _on_device(self, port: int, nbytes: int) -> Buffer:
        if port not in self._buffers or self._buffers[port].nbytes < nbytes:
            with self._lock:
                self._buffers[port] = self._device.allocate(nbytes)
        return self._buffers[port].part(0, nbytes)

    def _is_direct(self, values: Array, layout: Layout) -> bool:
        fits = values.nbytes >= DIRECT_BYTES and values.dtype == numpy_type(layout.element)
        return fits and values.flags.c_contiguous and self._device.is_pinned(values)

    def _upload_piece(self, buffer: Buffer, whole: Array, piece: Array) -> None:
        offset = piece.ctypes.data - whole.ctypes.data if piece.size < whole.size else 0
        self._queue.upload(buffer.part(offset, piece.nbytes), piece)

    def send(self, batch: Batch, phases: Phases) -> None:
        executable, queue = batch.executable(), self._queue
        *layouts, last = executable.layouts
        buffers = [self._on_device(port, x.nbytes) for port, x in enumerate(executable.layouts)]
        phases.lap("plan_ms")

        uploading, uploaded, computing, computed, downloaded = self._marks
        queue.set(uploading)
        for port, (values, layout) in enumerate(zip(batch.inputs, layouts, strict=True)):
            if self._is_direct(values, layout):
                queue.upload(buffers[port], values)
            else:
                staged = self._on_host(port, layout)
                self._copier.copy(
                    staged, values, partial(self._upload_piece, buffers[port], staged)
                )
        queue.set(uploaded)
        phases.lap("pack_ms")

        with self._lock:
            queue.wait_for(executable.done)
            queue.set(computing)
            executable.run(queue, [buffer.address for buffer in buffers])
        queue.set(computed)
        direct = not batch.unpack and self._is_direct(batch.result, last)
        self._output = None if direct else self._on_host(-1, last)
        queue.download(batch.result if self._output is None else self._output, buffers[-1])
        queue.set(downloaded)
        phases.lap(None)

    def receive(self, batch: Batch, phases: Phases) -> None:
        uploading, uploaded, computing, computed, downloaded = self._marks
        if batch.meanwhile:
            batch.meanwhile()
            phases.lap("decode_ms")
        computed.synchronize()
        phases["upload_ms"] += uploaded.ms_since(uploading)
        phases["gpu_ms"] += computed.ms_since(computing)
        downloaded.synchronize()
        phases["readback_ms"] += downloaded.ms_since(computed)
        phases.lap(None)
        if self._output is not None and batch.unpack:
            batch.unpack(self._output)
        elif self._output is not None:
            self._copier.copy(batch.result, self._output, lambda _: None)
        phases.lap("decode_ms")

    def abandon(self) -> None:
        """Its memory and the caller's must not be reused, or freed, under a transfer."""
        with suppress(CallError):
            self._queue.set(self._marks[-1])
            self._marks[-1].synchronize()


class TransferPipeline:
    """While one batch computes, the next is packed and uploaded, and the last is read back.

    Calls from several threads each have slots of their own, and take turns only to launch.
    """

    def __init__(self, device: Device, lock: CallLock) -> None:
        self._new_slot = partial(_Slot, device, Copier(), lock)
        self._idle: LifoQueue[list[_Slot]] = LifoQueue()
        for _ in range(CALLS_AT_ONCE):
            self._idle.put([])

    def run(self, batches: Iterable[Batch], phases: Phases, rescue: Rescue) -> int:
        """Gives the number of batches."""
        slots, sent, count = self._idle.get(), deque[tuple[_Slot, Batch]](), 0

        def receive_oldest() -> None:
            slot, batch = sent.popleft()
            try:
                slot.receive(batch, phases)
            except CallError as error:
                rescue(batch, error)

        try:
            for batch in batches:
                count += 1
                if len(sent) == 2:
                    receive_oldest()
                try:
                    if len(slots) == len(sent):
                        slots.append(self._new_slot())
                    slot = next(each for each in slots if not sent or each is not sent[0][0])
                    slot.send(batch, phases)
                    sent.append((slot, batch))
                except CallError as error:
                    rescue(batch, error)
            while sent:
                receive_oldest()
        except BaseException:
            for slot in slots:
                slot.abandon()
            raise
        finally:
            self._idle.put(slots)
        return count
