"""Turns a launch into samples of its duration. docs/method.md explains the choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from math import ceil
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Literal, cast

from tunebench.devices.base import Device, Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Geometry
from tunebench.errors import CaptureError

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

CacheState = Literal["hot", "cold"]

SAMPLE_MS = 0.25
"""Short launches are repeated to fill this, so that the events' own cost is under 1%."""
MOST_REPEATS, MOST_COLD_REPEATS = 64, 8
SAMPLES_A_DRAW = 3
LONG_MS, LONG_WALL_MS = 1.5, 20
"""A launch this long needs no lead-in, and one of it is a whole draw."""
SUSTAINED_LEAD_IN_MS, SUSTAINED_ALONE_MS = 2, 50
"""Replays of this length precede a sustained draw, unless one replay is a long load by itself."""
PAUSE, PAUSE_CYCLES = Kernel.of(Path(__file__).with_name("kernels") / "pause.cu"), 150_000


class Timer(ABC):
    method: str
    repeats: int
    host_overhead_ms: float | None = None
    """What it costs the calling thread to start one launch."""
    run: Launch
    """The very work that a sample times, so that its output can be checked."""

    @abstractmethod
    def draw(self) -> list[float]: ...

    def sustain(self) -> bool:
        """From now on, keeps the card under load between samples. False if this timer cannot."""
        return False


def _wall_ms(launch: Launch) -> float:
    start = time.perf_counter()
    launch()
    return 1e3 * (time.perf_counter() - start)


@cache
def _pause(gpu: "Gpu") -> Launch:
    """Keeps the GPU busy, and its cache as it is, while the host queues what is to be timed."""
    return gpu.launcher(PAUSE, Geometry((1,), 32, overlap=False), PAUSE_CYCLES)


class ReplayTimer(Timer):
    """CUDA events around replays of one graph, queued behind one another.

    This is how a loaded model runs, so whole models are timed with it, ours and the peers'.
    """

    method, repeats = "graph", 1

    def __init__(self, gpu: "Gpu", replay: Launch, evict: Launch | None) -> None:
        self._gpu, self.run, self._evict = gpu, replay, evict
        self._latest_ms, self._sustained = 0.0, False

    def sustain(self) -> bool:
        self._sustained = not self._evict
        return self._sustained

    def draw(self) -> list[float]:
        long = self._latest_ms > (SUSTAINED_ALONE_MS if self._sustained else LONG_MS)
        count = 1 if long else SAMPLES_A_DRAW
        if self._evict:
            times = self._gpu.time_each(self._evict, [self.run, self._evict] * count)[::2]
        else:
            times = self._gpu.time_each(
                _pause(self._gpu) if long else self._lead_in(), [self.run] * count
            )
        self._latest_ms = times[-1]
        return times

    def _lead_in(self) -> Launch:
        if not (self._sustained and self._latest_ms):
            return self.run
        return in_order(
            [self.run] * min(ceil(SUSTAINED_LEAD_IN_MS / self._latest_ms), MOST_REPEATS)
        )


class GraphTimer(Timer):
    """CUDA events around replays of a graph of repeated launches, queued behind one another.

    With `evict`, the cache is emptied before each launch, and the evictions' time is taken off.
    """

    method = "graph"

    def __init__(self, gpu: "Gpu", launch: Launch, evict: Launch | None) -> None:
        self._gpu, self.once = gpu, gpu.record(launch, 1)
        (estimate,) = gpu.time_each(self.once, [self.once])
        long = estimate > LONG_MS
        self.repeats = min(ceil(SAMPLE_MS / estimate), MOST_COLD_REPEATS if evict else MOST_REPEATS)
        self._evictions = gpu.record(evict, self.repeats) if evict else None
        if evict:
            self.run = gpu.record(in_order([evict, launch]), self.repeats)
        else:
            self.run = gpu.record(launch, self.repeats) if self.repeats > 1 else self.once
        self._samples, self._lead_in = (1, _pause(gpu)) if long else (SAMPLES_A_DRAW, self.run)
        calls = [_wall_ms(launch) for _ in range(3 if self.repeats > 1 else 1)]
        self.host_overhead_ms = median(calls)

    def draw(self) -> list[float]:
        if self._evictions is None:
            times = self._gpu.time_each(self._lead_in, [self.run] * self._samples)
            return [total / self.repeats for total in times]
        times = self._gpu.time_each(self._evictions, [self.run, self._evictions] * self._samples)
        return [
            max(0.0, both - alone) / self.repeats
            for both, alone in zip(times[::2], times[1::2], strict=True)
        ]


class WallTimer(Timer):
    """The host's clock around launches and a wait: for the CPU, and for what cannot be captured."""

    method = "wall"

    def __init__(self, device: Device, launch: Launch, evict: Launch | None) -> None:
        self._device, self._evict = device, evict
        device.synchronize()
        estimate = _wall_ms(in_order([launch, device.synchronize]))
        self._long = estimate > LONG_WALL_MS
        self.repeats = 1 if evict else min(ceil(SAMPLE_MS / estimate), MOST_REPEATS)
        self.run = in_order([*[launch] * self.repeats, device.synchronize])

    def draw(self) -> list[float]:
        if not self._long and not self._evict:
            self.run()
        return [self._sample() for _ in range(1 if self._long else SAMPLES_A_DRAW)]

    def _sample(self) -> float:
        if self._evict:
            self._evict()
            self._device.synchronize()
        return _wall_ms(self.run) / self.repeats


def timer_for(
    device: Device,
    launch: Launch,
    evict: Launch | None = None,
    whole_model: Callable[[Launch], Launch] | None = None,
) -> Timer:
    """The most exact timer that works for `launch`, whose kernels must have run once already.

    Where `launch` is one pass of a model, `whole_model` makes a whole run of such a pass.
    """
    if device.kind == "cuda":
        gpu = cast("Gpu", device)
        try:
            if whole_model:
                return ReplayTimer(gpu, whole_model(gpu.record(launch, 1)), evict)
            return GraphTimer(gpu, launch, evict)
        except CaptureError:
            device.synchronize()  # A real fault surfaces here, and is not mistaken for a refusal.
    return WallTimer(device, whole_model(launch) if whole_model else launch, evict)
