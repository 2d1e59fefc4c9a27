"""Moves batches of host arrays through a device, and times each phase."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import numpy as np

from tunebench.backends.cuda.spreading import spread_tokens
from tunebench.devices.base import Buffer, Device
from tunebench.devices.launches import INDEX_LIMIT
from tunebench.errors import CallError
from tunebench.ir.precision import Array
from tunebench.runtime.call_lock import CallLock
from tunebench.runtime.executable import Executable
from tunebench.runtime.host_memory import CopyThreads
from tunebench.runtime.packed_layout import PackedLayout

SMALL_BYTES = 1 << 16
"""Inputs of fewer bytes go up together, and such a result comes down without being waited for."""
SPREAD_BYTES = 1 << 20
"""From this size on, padding a packed result is worth a kernel."""
CALLS_AT_ONCE = 4


class Phases(defaultdict[str, float]):
    """Milliseconds, by the fields of `Telemetry`."""

    def __init__(self, start: float) -> None:
        """`start` is that of the call, by `time.perf_counter`."""
        super().__init__(float)
        self.start = self._since = start

    def lap(self, phase: str | None) -> None:
        """Counts the time since the last lap as this phase, or as none."""
        now = time.perf_counter()
        if phase:
            self[phase] += 1e3 * (now - self._since)
        self._since = now


@dataclass(slots=True)
class Batch:
    """Some items of a call, as host arrays."""

    items: slice
    executable: Callable[[], Executable]
    inputs: Sequence[Array]
    result: Array
    packing: PackedLayout | None = None
    """Where the executable runs on packed tokens, and its output is not yet the result."""


Rescue = Callable[[Batch, CallError], None]


def run_on_cpu(batch: Batch, device: Device, phases: Phases) -> None:
    executable = batch.executable()
    phases.lap("plan_ms")
    inputs = list(map(np.ascontiguousarray, batch.inputs, executable.input_types))
    shape = executable.layouts[-1].shape
    output = np.empty(shape, np.float32) if batch.packing else batch.result
    phases.lap("pack_ms")
    executable.run(device.main_queue(), tuple(x.ctypes.data for x in (*inputs, output)))
    phases.lap("cpu_ms")
    if batch.packing:
        batch.packing.clear(batch.result)
        batch.packing.unpack(batch.result, output)
    phases.lap("decode_ms")


class _Slot:
    """Carries one batch at a time, on a queue of its own and through memory that it keeps."""

    def __init__(self, device: Device, threads: CopyThreads, lock: CallLock) -> None:
        self._device, self._threads, self._lock = device, threads, lock
        self._queue = device.new_queue()
        self._marks = [self._queue.new_mark() for _ in range(5)]
        self._pinned: dict[bool, Array] = {}
        self._memory: dict[str, Buffer] = {}
        self._output: Array | Buffer | None = None
        """Of the batch that was sent: on its way to the host, or still on the device. With
        neither, the device is writing the result itself."""

    def _on_host(self, nbytes: int, upward: bool) -> Array:
        if upward not in self._pinned or self._pinned[upward].nbytes < nbytes:
            with self._lock:  # Freeing the old one waits for the device, which a capture forbids.
                self._pinned[upward] = self._device.allocate_host(nbytes)
        return self._pinned[upward][:nbytes]

    def _on_device(self, use: str, nbytes: int) -> Buffer:
        if use not in self._memory or self._memory[use].nbytes < nbytes:
            with self._lock:
                self._memory.pop(use, None)
                self._memory[use] = self._device.allocate(nbytes)
        return self._memory[use]

    def _is_direct(self, values: Array, kind: np.dtype) -> bool:
        """Whether to hand it to the driver, which does as well as one thread of ours."""
        if values.dtype != kind or not values.flags.c_contiguous:
            return False
        return self._threads.count_for(values.nbytes) == 1 or bool(self._device.mapped(values))

    def _staged_upload(self, values: Array, staged: Array, there: Buffer) -> None:
        if values.flags.c_contiguous:
            values, staged = values.reshape(-1), staged.reshape(-1)

        def work(rows: slice) -> None:
            np.copyto(piece := staged[rows], values[rows], casting="unsafe")
            with self._device.in_use():
                self._queue.upload(there.part(rows.start * staged.strides[0], piece.nbytes), piece)

        self._threads.spread(len(values), staged.nbytes, work)

    def _staged_download(self, values: Array, there: Buffer) -> None:
        staged = self._on_host(there.nbytes, upward=False).view(np.float32)

        def work(rows: slice) -> None:
            piece = staged[rows]
            with self._device.in_use():
                self._queue.download(piece, there.part(4 * rows.start, piece.nbytes))
                self._queue.set(arrived := self._queue.new_mark(timed=False))
                arrived.synchronize()
            values.reshape(-1)[rows] = piece

        self._threads.spread(len(staged), staged.nbytes, work)

    def _upload(self, inputs: Sequence[Array], executable: Executable, memory: Buffer) -> None:
        """The pinned memory is laid out as the device's is."""
        nbytes = executable.offsets[-1]
        placed = zip(inputs, executable.input_types, executable.offsets, strict=False)
        if nbytes < SMALL_BYTES:
            staging = self._on_host(nbytes, upward=True)
            for values, kind, start in placed:
                np.ndarray(values.shape, kind, staging, start)[...] = values
            self._queue.upload(memory.part(0, nbytes), staging)
            return
        for values, kind, start in (each for each in placed if each[0].size):
            if self._is_direct(values, kind):
                self._queue.upload(memory.part(start, values.nbytes), values)
                continue
            staging = self._on_host(nbytes, upward=True)
            staged = np.ndarray(values.shape, kind, staging.data, start)
            self._staged_upload(values, staged, memory.part(start, staged.nbytes))

    def _spread(self, packing: PackedLayout, output: Buffer, result: Buffer, items: int) -> None:
        """The GPU writes padded rows over the bus several times as fast as a core fills them."""
        columns = list(packing.sources())
        nbytes = sum(tokens.nbytes for _, tokens in columns)
        staged, there = self._on_host(nbytes, upward=False), self._on_device("sources", nbytes)
        np.concatenate([tokens.ravel() for _, tokens in columns], out=staged.view(np.int32))
        self._queue.upload(there := there.part(0, nbytes), staged)
        pitches = output.nbytes // 4 // packing.tokens, result.nbytes // 4 // items
        for span, tokens in columns:
            shape = *tokens.shape, span.stop - span.start
            with self._lock:  # A capture counts the kernels that are launched.
                spread_tokens(
                    self._queue, output.after(4 * span.start), there, result, shape, *pitches
                )
            there, result = there.after(tokens.nbytes), result.after(4 * shape[1] * shape[2])

    def send(self, batch: Batch, phases: Phases) -> None:
        executable, queue = batch.executable(), self._queue
        start, nbytes = executable.offsets[-1], executable.homes[-1].nbytes
        memory = self._on_device("ports", start + nbytes)
        phases.lap("plan_ms")

        uploading, uploaded, computing, computed, downloaded = self._marks
        queue.set(uploading)
        self._upload(batch.inputs, executable, memory)
        queue.set(uploaded)
        phases.lap("pack_ms")

        executable.run(queue, tuple([memory.address + x for x in executable.offsets]), computing)
        queue.set(computed)
        self._output = self._start_download(batch, memory.part(start, nbytes))
        if not isinstance(self._output, Buffer):
            queue.set(downloaded)
        phases.lap(None)

    def _start_download(self, batch: Batch, output: Buffer) -> Array | Buffer | None:
        packing, result = batch.packing, batch.result
        is_small = result.nbytes < (SPREAD_BYTES if packing else SMALL_BYTES)
        is_direct = not (is_small or (packing and packing.sequences))
        mapped = self._device.mapped(result) if is_direct else None
        if mapped and not packing:
            self._queue.download(result, output)
        elif mapped and packing and result.size < INDEX_LIMIT:
            self._spread(packing, output, mapped, len(result))
        elif packing or is_small:
            staged = self._on_host(output.nbytes, upward=False).view(np.float32)
            self._queue.download(staged, output)
            return staged
        else:
            return output  # Copying to pageable memory would block the next batch's upload.
        return None

    def receive(self, batch: Batch, phases: Phases) -> None:
        uploading, uploaded, computing, computed, downloaded = self._marks
        output, self._output = self._output, None
        if batch.packing and output is not None:
            batch.packing.clear(batch.result)  # While the device works.
            phases.lap("decode_ms")
        if isinstance(output, Buffer):
            if self._threads.count_for(output.nbytes) == 1:
                self._queue.download(batch.result, output)
            else:
                self._staged_download(batch.result, output)
            self._queue.set(downloaded)
        computed.synchronize()
        phases["upload_ms"] += uploaded.ms_since(uploading)
        phases["gpu_ms"] += computed.ms_since(computing)
        downloaded.synchronize()
        phases["readback_ms"] += downloaded.ms_since(computed)
        phases.lap(None)
        if isinstance(output, np.ndarray) and batch.packing:
            batch.packing.unpack(batch.result, output)
        elif isinstance(output, np.ndarray):
            batch.result.reshape(-1)[...] = output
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
        self._threads = CopyThreads()
        self._new_slot = partial(_Slot, device, self._threads, lock)
        self._idle: list[list[_Slot]] = [[] for _ in range(CALLS_AT_ONCE)]
        self._permits = SimpleQueue[None]()  # It is quicker than a semaphore.
        for _ in self._idle:
            self._permits.put(None)

    def run(self, batches: Iterable[Batch], phases: Phases, rescue: Rescue) -> int:
        """Gives the number of batches."""
        sent: deque[tuple[_Slot, Batch]] = deque()
        self._permits.get()
        slots, count = self._idle.pop(), 0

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
                    slot = slots[1] if sent and sent[0][0] is slots[0] else slots[0]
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
            self._idle.append(slots)
            self._permits.put(None)
        return count
