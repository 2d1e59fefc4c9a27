"""Admits the candidates of one case, races those that are right, and makes their rows."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import inf

from tunebench.devices.base import Device, Launch
from tunebench.errors import (
    CallError,
    CompileError,
    IndexOverflowError,
    InvalidGeometryError,
    ModuleLoadError,
    NoKernelError,
    OutOfMemoryError,
    TunebenchError,
    UnimplementedError,
)
from tunebench.host.sensors import Sensors
from tunebench.ledger.rows import Row, Status
from tunebench.measure.case import Case
from tunebench.measure.contenders import Contender
from tunebench.measure.race import Lane, StoppingRule, race, warm_up
from tunebench.measure.statistics import Summary
from tunebench.measure.supervisor import Link, SpoiledError, Suspect
from tunebench.measure.timers import Timer

REJECTIONS: dict[type[Exception], Status] = {
    UnimplementedError: "unsupported",
    NoKernelError: "unsupported",
    CompileError: "compile_error",
    ModuleLoadError: "compile_error",
    OutOfMemoryError: "out_of_memory",
    MemoryError: "out_of_memory",
}
FIRST_WARM_UP_S, LATER_WARM_UP_S = 0.5, 0.05


@dataclass(frozen=True)
class Entrant:
    row: Row
    """Names it, and holds whatever is known before it runs."""
    bind: Callable[[], Launch | Contender]
    effort: int = 1

    @property
    def suspect(self) -> Suspect:
        return Suspect(self.row.boundary, self.row.backend, self.row.candidate or "")


@dataclass(frozen=True)
class Reach:
    """How far down a list of entrants to go. One that is right is always sought."""

    width: float = inf
    """The most effort to spend on those that do not decline."""
    deadline: float = inf
    """By `time.monotonic`."""


@dataclass
class Bench:
    device: Device
    link: Link
    sensors: Sensors
    evict: Launch | None = None
    _warm_up_s: float = FIRST_WARM_UP_S

    def measure(
        self, case: Case, entrants: Iterable[Entrant], rule: StoppingRule, reach: Reach = Reach()
    ) -> list[Row]:
        """A row for each entrant within reach."""
        admitted: list[tuple[Entrant, Timer]] = []
        rejected, spent = [], 0
        for entrant in entrants:
            if spent and spent + entrant.effort > reach.width:
                continue
            if admitted and time.monotonic() > reach.deadline:
                break
            row, timer = self._admit(case, entrant)
            if timer:
                admitted.append((replace(entrant, row=row), timer))
            else:
                rejected.append(row)
            spent += entrant.effort * (row.status != "unsupported")
        timed = self._race(admitted, rule) if admitted else []
        self.link.working_on(None)
        return timed + rejected

    def compare(
        self, case: Case, entrants: Sequence[Entrant], rule: StoppingRule
    ) -> list[Summary | None]:
        """A quick race of whole models whose steps have each passed. None for one that fails."""
        timers = {i: timer for i, each in enumerate(entrants) if (timer := self._try(case, each))}
        draws = [partial(self._draw, entrants[i], timer) for i, timer in timers.items()]
        lanes = dict(zip(timers, race(draws, rule), strict=True))
        self.link.working_on(None)
        return [Summary.of(lanes[i].samples) if i in lanes else None for i in range(len(entrants))]

    def _try(self, case: Case, entrant: Entrant) -> Timer | None:
        if entrant.suspect in self.link.progress.banned:
            return None
        with suppress(*REJECTIONS, CallError), self._blaming(entrant):
            timer = self._contender(entrant).timer(self.evict)
            return None if case.fault(case.deviation_of(timer.run)) else timer
        return None

    def _contender(self, entrant: Entrant) -> Contender:
        bound = entrant.bind()
        return bound if isinstance(bound, Contender) else Contender(self.device, bound)

    def _admit(self, case: Case, entrant: Entrant) -> tuple[Row, Timer | None]:
        if verdict := self.link.progress.banned.get(entrant.suspect):
            return replace(entrant.row, **verdict._asdict()), None
        try:
            with self._blaming(entrant):
                return self._check(case, entrant)
        except (SpoiledError, InvalidGeometryError, IndexOverflowError):
            raise
        except Exception as error:  # Whatever a candidate raises, the others still get their turn.
            status: Status = next(
                (s for kind, s in REJECTIONS.items() if isinstance(error, kind)), "crashed"
            )
            return replace(entrant.row, status=status, reason=_describe(error)), None

    def _check(self, case: Case, entrant: Entrant) -> tuple[Row, Timer | None]:
        start = time.perf_counter()
        contender = self._contender(entrant)
        setup_ms = 1e3 * (time.perf_counter() - start)

        deviation, timer = case.deviation_of(contender.into_output(contender.launch)), None
        if not case.fault(deviation):
            timer = contender.timer(self.evict)
            deviation = case.deviation_of(contender.into_output(timer.run))
        if not case.intact():
            raise SpoiledError("wrong", "it altered its input, or wrote outside its output")

        row = replace(
            entrant.row,
            setup_ms=setup_ms,
            rel_error=deviation.relative,
            worst_error=deviation.worst,
        )
        if fault := case.fault(deviation):
            return replace(row, status="wrong", reason=fault), None
        assert timer
        backend, device = contender.observe(timer)
        seen = replace(row, backend_active=backend, device_active=device)
        return replace(seen, model_memory_bytes=contender.memory_bytes), timer

    @contextmanager
    def _blaming(self, entrant: Entrant) -> Iterator[None]:
        """Tell the supervisor who is at work, and give up the process if the device is lost."""
        self.link.working_on(entrant.suspect)
        try:
            yield
        except SpoiledError:
            raise
        except Exception:
            try:
                self.device.synchronize()
            except TunebenchError as lost:
                raise SpoiledError("crashed", _describe(lost)) from lost
            raise

    def _draw(self, entrant: Entrant, timer: Timer) -> list[float]:
        self.link.working_on(entrant.suspect)
        try:
            return timer.draw()
        except Exception as error:
            raise SpoiledError("crashed", _describe(error)) from error

    def _race(self, admitted: list[tuple[Entrant, Timer]], rule: StoppingRule) -> list[Row]:
        draws = [partial(self._draw, entrant, timer) for entrant, timer in admitted]
        warm_up(draws[0], self.sensors.clock_share, self._warm_up_s)
        self._warm_up_s = LATER_WARM_UP_S
        lanes = race(draws, rule)
        conditions = {**asdict(self.sensors.read()), "peak_memory_bytes": self.device.used_bytes()}
        return [
            replace(_timed(entrant.row, timer, lane), **conditions)
            for (entrant, timer), lane in zip(admitted, lanes, strict=True)
        ]


def _timed(row: Row, timer: Timer, lane: Lane) -> Row:
    summary = Summary.of(lane.samples)
    gib_per_s, tflop_per_s = summary.rates(row.bytes, row.flops)
    return replace(
        row,
        **asdict(summary),
        samples_ms=lane.samples,
        stopped=lane.stop,
        warning=summary.warning,
        method=timer.method,
        launches_per_sample=timer.repeats,
        host_overhead_ms=timer.host_overhead_ms,
        gib_per_s=gib_per_s,
        tflop_per_s=tflop_per_s,
    )


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, TunebenchError) else f"{type(error).__name__}: {error}"
