"""`tunebench.time`: the tuner's timer, for a caller's own GPU work."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, get_args

from tunebench.devices.base import Launch
from tunebench.devices.cards import usable_cards
from tunebench.devices.sensors import Sensors
from tunebench.errors import ConfigError
from tunebench.measure.inspection import inspector_for
from tunebench.measure.race import StoppingRule, race, warm_up
from tunebench.measure.statistics import Summary
from tunebench.measure.timers import CacheState, timer_for

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

RULE = StoppingRule(precision=0.005, cap_s=0.05)
WARM_UP_S = 0.2


@dataclass(frozen=True)
class Timing:
    """The device time of one call."""

    median_ms: float
    ci_low_ms: float
    ci_high_ms: float
    p95_ms: float
    mad_ms: float
    outliers: int
    samples_ms: tuple[float, ...]
    method: str
    """`graph`, or `wall` for work that cannot be captured; that includes the launch overhead."""
    cache: str
    host_overhead_ms: float | None
    gib_per_s: float | None
    tflop_per_s: float | None
    warning: str | None

    def __str__(self) -> str:
        rates = {"GiB/s": self.gib_per_s, "TFLOP/s": self.tflop_per_s}
        parts = [
            f"{self.median_ms:.5g} ms [{self.ci_low_ms:.5g}, {self.ci_high_ms:.5g}]",
            *(f"{rate:.4g} {unit}" for unit, rate in rates.items() if rate),
            f"{self.method} timer, {self.cache} cache",
        ]
        return ", ".join(parts) + (f" ({self.warning})" if self.warning else "")


_cards = cache(usable_cards)


@cache
def _open(device: int) -> tuple["Gpu", Sensors]:
    (card,) = usable_cards(device)
    from tunebench.devices.gpu import Gpu

    return Gpu(card), Sensors(card)


@cache
def _evictor(gpu: "Gpu") -> Launch:
    return inspector_for(gpu).evictor()


def _frameworks() -> tuple[Any, Any]:
    """CuPy and PyTorch, each where the caller uses it."""
    torch = sys.modules.get("torch")
    return sys.modules.get("cupy"), torch if torch and torch.cuda.is_initialized() else None


def _current_device() -> int:
    _cards()  # Without a GPU, fail with our message rather than a framework's.
    cupy, torch = _frameworks()
    return max(torch.cuda.current_device() if torch else 0, cupy.cuda.Device().id if cupy else 0)


@contextmanager
def _as_current_stream(gpu: "Gpu") -> Iterator[None]:
    from tunebench.devices.interop import as_cupy_stream

    cupy, torch = _frameworks()
    with ExitStack() as stack:
        if cupy:
            stack.enter_context(as_cupy_stream(gpu.stream))
        if torch:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(int(gpu.stream))))
        yield


def time(
    fn: Callable[[], object],
    *,
    bytes: int | None = None,
    flops: int | None = None,
    cache: CacheState = "hot",
) -> Timing:
    """Time a callable that launches GPU work on CuPy's or PyTorch's current stream.

    `fn` runs many times. With `bytes` and `flops` of one call, the result also holds rates.
    With `cache="cold"`, the L2 cache is emptied before each call.
    """
    if cache not in get_args(CacheState):
        raise ConfigError(f"Unknown cache state {cache!r}. Choose hot or cold.")
    if not callable(fn):
        raise ConfigError(
            f"time() takes a callable, not {type(fn).__name__}. Wrap the call in a lambda."
        )

    def launch() -> None:
        fn()

    gpu, sensors = _open(_current_device())
    with gpu.in_use(), _as_current_stream(gpu):
        gpu.synchronize()
        launch()
        timer = timer_for(gpu, launch, _evictor(gpu) if cache == "cold" else None)
        warm_up(timer.draw, sensors.clock_share, WARM_UP_S)
        (lane,) = race([timer.draw], RULE)
    summary = Summary.of(lane.samples)
    gib_per_s, tflop_per_s = summary.rates(bytes, flops)
    return Timing(
        **asdict(summary),
        samples_ms=tuple(lane.samples),
        method=timer.method,
        cache=cache,
        host_overhead_ms=timer.host_overhead_ms,
        gib_per_s=gib_per_s,
        tflop_per_s=tflop_per_s,
        warning=summary.warning,
    )
