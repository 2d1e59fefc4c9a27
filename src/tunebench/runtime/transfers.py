"""Moves batches of host arrays through a device, and times each phase."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from tunebench.devices.base import Buffer, Device
from tunebench.devices.cpu import view
from tunebench.errors import CallError
from tunebench.ir.precision import Array, numpy_type
from tunebench.ir.problem import Layout
from tunebench.runtime.executable import Executable


class Phases(defaultdict[str, float]):
    """Milliseconds, by the fields of `Telemetry`."""

    def __init__(self) -> None:
        super().__init__(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self[phase] += 1e3 * (time.perf_counter() - start)


@dataclass(frozen=True)
class Batch:
    """Views of the caller's arrays, with the items along their first axis."""

    inputs: Sequence[Array]
    result: Array
    executable: Callable[[], Executable]
    """It may have room for more items. Spare places keep older ones, which harms no other item."""


Rescue = Callable[[Batch, CallError], None]


def run_on_cpu(batch: Batch, executable: Executable, phases: Phases) -> None:
    count = len(batch.result)
    *inputs, output = (view(*port)[:count] for port in executable.ports)
    with phases.timing("pack_ms"):
        _pack(inputs, batch.inputs)
    with phases.timing("cpu_ms"):
        executable.run()
    with phases.timing("decode_ms"):
        batch.result[...] = output


def _pack(targets: Sequence[Array], given: Sequence[Array]) -> None:
    for target, values in zip(targets, given, strict=True):
        np.copyto(target.reshape(values.shape), values, casting="unsafe")


class _Slot:
    """Carries one batch at a time, on a queue of its own and through memory that it keeps."""

    def __init__(self, device: Device) -> None:
        self._device, self._main, self._own = device, device.main_queue(), device.new_queue()
        self._marks = [self._own.new_mark() for _ in range(6)]
        self._pinned: dict[int, Array] = {}
        self._staged: dict[int, Buffer] = {}
        self.batch: Batch | None = None

    def _on_host(self, port: int, layout: Layout, count: int) -> Array:
        if port not in self._pinned or self._pinned[port].nbytes < layout.nbytes:
            self._pinned[port] = self._device.allocate_host(layout.nbytes)
        whole = self._pinned[port][: layout.nbytes].view(numpy_type(layout.element))
        return whole.reshape(layout.shape)[:count]

    def _on_device(self, port: int, nbytes: int) -> Buffer:
        if port not in self._staged or self._staged[port].nbytes < nbytes:
            self._staged[port] = self._device.allocate(nbytes)
        return self._staged[port].part(0, nbytes)

    def send(self, batch: Batch, alone: bool, phases: Phases) -> None:
        """A batch that is `alone` has nothing to overlap with, and goes straight to its ports."""
        with phases.timing("plan_ms"):
            executable, count = batch.executable(), len(batch.result)
            ports = list(enumerate(executable.ports))
            arrays = [self._on_host(port, layout, count) for port, (_, layout) in ports]
            bound = [buffer.part(0, arrays[port].nbytes) for port, (buffer, _) in ports]
            staged = bound if alone else [self._on_device(i, b.nbytes) for i, b in enumerate(bound)]
        with phases.timing("pack_ms"):
            _pack(arrays[:-1], batch.inputs)

        main, transfers = self._main, self._main if alone else self._own
        uploading, uploaded, computing, computed, downloading, downloaded = self._marks
        transfers.set(uploading)
        for target, values in zip(staged[:-1], arrays[:-1], strict=True):
            transfers.upload(target, values)
        transfers.set(uploaded)

        main.wait_for(uploaded)
        main.set(computing)
        for target, source in () if alone else zip(bound[:-1], staged[:-1], strict=True):
            self._device.copy(target, source)
        executable.run()
        if not alone:
            self._device.copy(staged[-1], bound[-1])
        main.set(computed)

        transfers.wait_for(computed)
        transfers.set(downloading)
        transfers.download(arrays[-1], staged[-1])
        transfers.set(downloaded)
        self.batch, self._output = batch, arrays[-1]

    def receive(self, batch: Batch, phases: Phases) -> None:
        self._marks[-1].synchronize()
        for index, phase in enumerate(("upload_ms", "gpu_ms", "readback_ms")):
            phases[phase] += self._marks[2 * index + 1].ms_since(self._marks[2 * index])
        with phases.timing("decode_ms"):
            batch.result[...] = self._output

    def abandon(self) -> None:
        """Its memory must not be reused, or freed, under a transfer."""
        if self.batch:
            self.batch = None
            with suppress(CallError):
                self._marks[-1].synchronize()


class TransferPipeline:
    """While one batch computes, the next is packed and uploaded, and the last is read back."""

    def __init__(self, device: Device) -> None:
        self._slots = _Slot(device), _Slot(device)

    def run(self, batches: Sequence[Batch], phases: Phases, rescue: Rescue) -> None:
        turns = [*batches, *[None] * len(self._slots)]
        try:
            for batch, slot in zip(turns, cycle(self._slots)):
                if earlier := slot.batch:
                    with _rescuing(earlier, rescue):
                        slot.receive(earlier, phases)
                    slot.batch = None
                if batch:
                    with _rescuing(batch, rescue):
                        slot.send(batch, len(batches) == 1, phases)
        finally:
            for slot in self._slots:
                slot.abandon()


@contextmanager
def _rescuing(batch: Batch, rescue: Rescue) -> Iterator[None]:
    try:
        yield
    except CallError as error:
        rescue(batch, error)
