"""Runs a job's work in a child process, and starts a new one after a candidate takes it down."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import psutil

from tunebench.devices.cards import Card
from tunebench.errors import ExecutionError, TunebenchError
from tunebench.measure.processes import kill_tree
from tunebench.store.rows import Row, Status

SET_UP_PATIENCE = 10
"""Between candidates, the worker may be silent for this many timeouts."""


class CandidateId(NamedTuple):
    boundary: str
    backend: str
    candidate: str


class Verdict(NamedTuple):
    """Why a candidate is not to be run again."""

    status: Status
    reason: str


class SpoiledError(Exception):
    """The running candidate corrupted memory or lost the device, so the worker must end."""

    def __init__(self, status: Status, reason: str) -> None:
        self.verdict = Verdict(status, reason)


class WorkerError(ExecutionError):
    """The worker died, and no candidate is to blame."""


@dataclass
class Progress:
    """What survives from one worker to the next."""

    rows: list[Row] = field(default_factory=list)
    banned: dict[CandidateId, Verdict] = field(default_factory=dict)


@dataclass
class SupervisorLink:
    """The worker's end of its pipe to the supervisor."""

    progress: Progress
    send: Callable[[object], None]
    receive: Callable[[], Card | None] = lambda: None

    @contextmanager
    def awaiting_device(self) -> Iterator[Card | None]:
        """Gives the card, or None for the CPU, once the job has it to itself.

        Open it within. The host is being checked meanwhile, and timing may begin on leaving.
        """
        self.send(_READY)
        card = self.receive()
        try:
            yield card
        finally:
            self.receive()

    def working_on(self, current: CandidateId | None) -> None:
        self.send(current)

    def deliver(self, rows: list[Row]) -> None:
        self.progress.rows += rows
        self.send(rows)

    def has_delivered(self, boundary: str) -> bool:
        return any(row.boundary == boundary for row in self.progress.rows)


@dataclass(frozen=True)
class HeldDevice:
    """A job's device, on the supervisor's side."""

    card: Card | None = None
    await_quiet: Callable[[], None] = lambda: None
    on_delivery: Callable[[], None] = lambda: None


Work = Callable[[SupervisorLink], None]
DeviceSlot = Callable[[], HeldDevice]
"""Waits for a device the first time, and gives the same one from then on."""
_READY, _FINISHED = "ready", "finished"


def _die_with(parent: BaseProcess) -> None:
    parent.join()
    for child in psutil.Process().children():
        kill_tree(child)
    os._exit(1)


def _serve(work: Work, progress: Progress, pipe: Connection) -> None:
    threading.Thread(target=_die_with, args=[multiprocessing.parent_process()], daemon=True).start()
    try:
        work(SupervisorLink(progress, pipe.send, pipe.recv))
        pipe.send(_FINISHED)
    except SpoiledError as error:
        pipe.send(error.verdict)
    except TunebenchError as error:
        pipe.send(error)
    os._exit(0)  # A lost CUDA context can hang the usual shutdown.


def supervise(work: Work, slot: DeviceSlot, timeout_s: float) -> list[Row]:
    progress, spawn = Progress(), multiprocessing.get_context("spawn")
    while True:
        ours, theirs = spawn.Pipe()
        worker = spawn.Process(target=_serve, args=(work, progress, theirs))
        worker.start()
        theirs.close()
        try:
            if _follow(worker, ours, progress, slot, timeout_s):
                return progress.rows
        finally:
            if worker.is_alive():  # A program that it started would keep the device busy.
                kill_tree(psutil.Process(worker.pid))
            worker.join()
            ours.close()


def _follow(
    worker: BaseProcess, pipe: Connection, progress: Progress, slot: DeviceSlot, timeout_s: float
) -> bool:
    """True once the work is done; false after banning the candidate that ended this worker."""
    current: CandidateId | None = None
    while True:
        message = _receive(worker, pipe, timeout_s if current else timeout_s * SET_UP_PATIENCE)
        match message:
            case CandidateId() | None:
                current = message
            case str() if message == _READY:
                _tell(pipe, slot().card)
                slot().await_quiet()
                _tell(pipe, None)
            case list():
                progress.rows += message
                slot().on_delivery()
            case TunebenchError():
                raise message
            case Verdict() if current:
                progress.banned[current] = message
                return False
            case Verdict():
                raise WorkerError(
                    f"The worker failed outside any candidate: {message.reason}. See the job's log."
                )
            case _:
                return True


def _tell(pipe: Connection, card: Card | None) -> None:
    with suppress(ConnectionError):  # The worker's death is noticed at the next message.
        pipe.send(card)


def _receive(worker: BaseProcess, pipe: Connection, timeout_s: float) -> object:
    if not pipe.poll(timeout_s):
        return Verdict("timeout", f"it did not return within {timeout_s:g} s")
    try:
        return pipe.recv()
    except (EOFError, ConnectionResetError):
        worker.join(timeout_s)
        code = worker.exitcode or 0
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return Verdict("crashed", f"the process ended with {how}")
