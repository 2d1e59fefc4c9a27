"""Checks the candidates of one case, times those that are right, and makes their rows."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import inf

from tunebench.devices.base import Device, Launch
from tunebench.devices.sensors import Sensors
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
from tunebench.measure.bound import BoundCandidate
from tunebench.measure.case import Case
from tunebench.measure.race import SampleSeries, StoppingRule, race, warm_up
from tunebench.measure.statistics import Summary
from tunebench.measure.supervisor import CandidateId, SpoiledError, SupervisorLink
from tunebench.measure.timers import Timer
from tunebench.store.rows import Row, Status

REJECTIONS: dict[type[Exception], Status] = {
    UnimplementedError: "unsupported",
    NoKernelError: "unsupported",
    CompileError: "compile_error",
    ModuleLoadError: "compile_error",
    OutOfMemoryError: "out_of_memory",
    MemoryError: "out_of_memory",
}
FIRST_WARM_UP_S, LATER_WARM_UP_S = 0.5, 0.05
SUSTAINED_LOAD_S = 0.2
"""A card lowers its clock to meet its power limit only once a load has lasted."""


@dataclass(frozen=True)
class UnboundCandidate:
    """A candidate that is yet to be set up on the device."""

    row: Row
    """Names it, and holds whatever is known before it runs."""
    bind: Callable[[], Launch | BoundCandidate]
    effort: int = 1

    @property
    def id(self) -> CandidateId:
        return CandidateId(self.row.boundary, self.row.backend, self.row.candidate or "")


@dataclass(frozen=True)
class SearchLimit:
    """How many candidates to measure. The search goes past it until one is found to be right."""

    width: float = inf
    """The most effort to spend on those that do not decline."""
    deadline: float = inf
    """By `time.monotonic`."""


@dataclass
class Bench:
    """Checks and times candidates on one device, inside the supervised worker."""

    device: Device
    link: SupervisorLink
    sensors: Sensors
    evict: Launch | None = None
    _warm_up_s: float = FIRST_WARM_UP_S

    def measure(
        self,
        case: Case,
        candidates: Iterable[UnboundCandidate],
        rule: StoppingRule,
        search_limit: SearchLimit = SearchLimit(),
    ) -> list[Row]:
        """A row for each candidate within the limit."""
        passed: list[tuple[UnboundCandidate, Timer]] = []
        rejected, spent = [], 0
        for unbound in candidates:
            if spent and spent + unbound.effort > search_limit.width:
                continue
            if passed and time.monotonic() > search_limit.deadline:
                break
            row, timer = self._check_or_reject(case, unbound)
            if timer:
                passed.append((replace(unbound, row=row), timer))
            else:
                rejected.append(row)
            spent += unbound.effort * (row.status != "unsupported")
        timed = self._race(passed, rule) if passed else []
        self.link.working_on(None)
        return timed + rejected

    def compare(
        self, case: Case, candidates: Sequence[UnboundCandidate], rule: StoppingRule
    ) -> list[Summary | None]:
        """Quick timings of whole models whose steps have each passed. None for one that fails."""
        timers = {i: timer for i, each in enumerate(candidates) if (timer := self._try(case, each))}
        draws = [partial(self._draw, candidates[i], timer) for i, timer in timers.items()]
        series = dict(zip(timers, race(draws, rule), strict=True))
        self.link.working_on(None)
        return [
            Summary.of(series[i].samples) if i in series else None for i in range(len(candidates))
        ]

    def _try(self, case: Case, unbound: UnboundCandidate) -> Timer | None:
        if unbound.id in self.link.progress.banned:
            return None
        with suppress(*REJECTIONS, CallError), self._blaming(unbound):
            timer = self._bind(unbound).timer(self.evict)
            return None if case.fault(case.deviation_of(timer.run)) else timer
        return None

    def _bind(self, unbound: UnboundCandidate) -> BoundCandidate:
        bound = unbound.bind()
        return bound if isinstance(bound, BoundCandidate) else BoundCandidate(self.device, bound)

    def _check_or_reject(self, case: Case, unbound: UnboundCandidate) -> tuple[Row, Timer | None]:
        if verdict := self.link.progress.banned.get(unbound.id):
            return replace(unbound.row, **verdict._asdict()), None
        try:
            with self._blaming(unbound):
                return self._check(case, unbound)
        except (SpoiledError, InvalidGeometryError, IndexOverflowError):
            raise
        except Exception as error:  # Whatever a candidate raises, the others still get their turn.
            status: Status = next(
                (s for kind, s in REJECTIONS.items() if isinstance(error, kind)), "crashed"
            )
            return replace(unbound.row, status=status, reason=_describe(error)), None

    def _check(self, case: Case, unbound: UnboundCandidate) -> tuple[Row, Timer | None]:
        start = time.perf_counter()
        bound = self._bind(unbound)
        setup_ms = 1e3 * (time.perf_counter() - start)

        deviation, timer = case.deviation_of(bound.into_output(bound.launch)), None
        if not case.fault(deviation):
            timer = bound.timer(self.evict)
            deviation = case.deviation_of(bound.into_output(timer.run))
        if not case.intact():
            raise SpoiledError("wrong", "it altered its input, or wrote outside its output")

        row = replace(
            unbound.row,
            setup_ms=setup_ms,
            rel_error=deviation.overall,
            worst_error=deviation.worst,
        )
        if fault := case.fault(deviation):
            return replace(row, status="wrong", reason=fault), None
        assert timer
        backend, device = bound.observe(timer)
        seen = replace(row, backend_active=backend, device_active=device)
        return replace(seen, model_memory_bytes=bound.memory_bytes), timer

    @contextmanager
    def _blaming(self, unbound: UnboundCandidate) -> Iterator[None]:
        """Tell the supervisor who is at work, and give up the process if the device is lost."""
        self.link.working_on(unbound.id)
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

    def _draw(self, unbound: UnboundCandidate, timer: Timer) -> list[float]:
        self.link.working_on(unbound.id)
        try:
            return timer.draw()
        except Exception as error:
            raise SpoiledError("crashed", _describe(error)) from error

    def _race(self, passed: list[tuple[UnboundCandidate, Timer]], rule: StoppingRule) -> list[Row]:
        draws = [partial(self._draw, unbound, timer) for unbound, timer in passed]
        warm_up(draws[0], self.sensors.clock_share, self._warm_up_s)
        self._warm_up_s = LATER_WARM_UP_S
        if whole_models := [
            draw for draw, (_, x) in zip(draws, passed, strict=True) if x.sustain()
        ]:
            end = time.perf_counter() + SUSTAINED_LOAD_S
            while time.perf_counter() < end:
                whole_models[-1]()  # The first is the default or the eager one, and a lighter load.
        series = race(draws, rule)
        conditions = {**asdict(self.sensors.read()), "peak_memory_bytes": self.device.used_bytes()}
        return [
            replace(_timed(unbound.row, timer, each), **conditions)
            for (unbound, timer), each in zip(passed, series, strict=True)
        ]


def _timed(row: Row, timer: Timer, series: SampleSeries) -> Row:
    summary = Summary.of(series.samples)
    gib_per_s, tflop_per_s = summary.rates(row.bytes, row.flops)
    return replace(
        row,
        **asdict(summary),
        samples_ms=series.samples,
        stopped=series.stop,
        warning=summary.warning,
        method=timer.method,
        launches_per_sample=timer.repeats,
        host_overhead_ms=timer.host_overhead_ms,
        gib_per_s=gib_per_s,
        tflop_per_s=tflop_per_s,
    )


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, TunebenchError) else f"{type(error).__name__}: {error}"
