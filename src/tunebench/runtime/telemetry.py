"""What a call of a model did, and where its time went."""

import json
import logging
import queue
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import reduce
from operator import add
from typing import Any, Literal, TypeAlias

from tunebench.errors import ConfigError
from tunebench.runtime.call_lock import CallLock

Mode = Literal["gpu", "cpu", "mixed"]
PHASES = ("plan_ms", "pack_ms", "upload_ms", "gpu_ms", "readback_ms", "decode_ms", "cpu_ms")
_TOTALS = ("calls", "items", "batches", "bytes_in", "bytes_out", "wall_ms", *PHASES)


@dataclass(frozen=True)
class Telemetry:
    """One call, or with `+` several. Phases overlap, so together they may exceed `wall_ms`."""

    label: str
    mode: Mode
    calls: int
    items: int
    batches: int
    bytes_in: int
    bytes_out: int
    wall_ms: float
    plan_ms: float
    """Checking the arguments, choosing the batches, and setting up a new size."""
    pack_ms: float
    upload_ms: float
    gpu_ms: float | None
    """None where a call on device arrays returned before the GPU was done."""
    readback_ms: float
    decode_ms: float
    cpu_ms: float
    fallback: str | None = None
    """Why batches fell back to the CPU, if any did."""

    def __add__(self, other: "Telemetry") -> "Telemetry":
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _TOTALS}
        totals: dict[str, Any] = {k: None if None in v else sum(v) for k, v in pairs.items()}
        return Telemetry(
            label=self.label if self.label == other.label else "*",
            mode=self.mode if self.mode == other.mode else "mixed",
            fallback=self.fallback or other.fallback,
            **totals,
        )

    def __str__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return " ".join(f"{key}={_word(value)}" for key, value in values if value is not None)


def _word(value: object) -> str:
    text = f"{value:.3f}" if isinstance(value, float) else str(value)
    return text if re.fullmatch(r"[\w.:/@*+-]+", text) else json.dumps(text)


class Collector:
    """A sink that keeps the latest `limit` records, and the total of all."""

    def __init__(self, limit: int = 1000) -> None:
        if limit < 1:
            raise ConfigError(f"A collector keeps at least 1 record, not {limit}.")
        self._latest: deque[Telemetry] = deque(maxlen=limit)
        self._lock = CallLock()
        self.total: Telemetry | None = None

    def __call__(self, record: Telemetry) -> None:
        with self._lock:
            self._latest.append(record)
            self.total = self.total + record if self.total else record

    def __iter__(self) -> Iterator[Telemetry]:
        with self._lock:
            return iter(list(self._latest))

    def by_label(self) -> dict[str, Telemetry]:
        """The kept records, merged."""
        groups: dict[str, list[Telemetry]] = {}
        for record in self:
            groups.setdefault(record.label, []).append(record)
        return {label: reduce(add, records) for label, records in groups.items()}


Listener = Callable[[Telemetry], object]
Sink: TypeAlias = "logging.Logger | queue.Queue[Telemetry] | Listener"


def listener_for(sink: Sink) -> Listener:
    """Telemetry never blocks or fails a call: a full queue drops it, and an error only warns."""
    send: Any = sink.info if isinstance(sink, logging.Logger) else getattr(sink, "put_nowait", sink)
    if not callable(send):
        raise ConfigError(
            f"telemetry takes a logger, a queue or a callable, not {type(sink).__name__}."
        )

    def listen(record: Telemetry) -> None:
        try:
            with suppress(queue.Full):
                send(record)
        except Exception as error:  # It is the caller's own code.
            warnings.warn(f"The telemetry sink raised {error!r}.", RuntimeWarning, stacklevel=3)

    return listen
