"""Reads a card through NVML. Whatever cannot be read, as in a MIG slice or a container, is None."""

import importlib
import os
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tunebench.devices.cards import Card

# NVML's clock event reasons, less those that only say the card is idle or was set so.
SLOWDOWNS = {
    0x04: "power cap",
    0x08: "hardware",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}
THROTTLED_BELOW = 0.8
CALLER_VARIABLE = "TUNEBENCH_CALLER_CARDS"
"""The UUIDs of the cards on which the program that started a tune has a context. It only waits."""
SM_CLOCK, MEMORY_CLOCK, CORE_TEMPERATURE = 1, 2, 0


@dataclass(frozen=True)
class Readings:
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    throttle_reasons: list[str] | None = None
    throttled: bool | None = None


class Sensors:
    def __init__(self, card: Card | None) -> None:
        self._nvml: Any = None
        self._handle: Any = None
        self._has_caller = bool(card and card.uuid in os.environ.get(CALLER_VARIABLE, "").split())
        if card is None:
            return
        try:
            self._nvml = importlib.import_module("pynvml")
        except ImportError:
            return
        self._ask("nvmlInit")
        # NVML's own order ignores CUDA_VISIBLE_DEVICES, so go by the UUID.
        for kind in ("GPU", "MIG"):
            self._handle = self._handle or self._ask(
                "nvmlDeviceGetHandleByUUID", f"{kind}-{card.uuid}"
            )
        self._top_clock = self._device("MaxClockInfo", SM_CLOCK)

    def _ask(self, function: str, *arguments: object) -> Any:
        if self._nvml is None:
            return None
        try:
            return getattr(self._nvml, function)(*arguments)
        except self._nvml.NVMLError:
            return None

    def _device(self, what: str, *arguments: object) -> Any:
        return self._ask(f"nvmlDeviceGet{what}", self._handle, *arguments) if self._handle else None

    def _watts(self, what: str) -> float | None:
        milliwatts = self._device(what)
        return None if milliwatts is None else milliwatts / 1e3

    def driver_version(self) -> str | None:
        version: str | None = self._ask("nvmlSystemGetDriverVersion")
        return version

    def power_limit_w(self) -> float | None:
        return self._watts("EnforcedPowerLimit")

    def joules(self) -> float | None:
        """Since the driver was loaded."""
        millijoules = self._device("TotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1e3

    def free_bytes(self) -> int | None:
        memory = self._device("MemoryInfo")
        return None if memory is None else int(memory.free)

    def _drawing(self) -> Counter[int]:
        """By process id. In a container those are the host's, or all alike."""
        return Counter(process.pid for process in self._device("GraphicsRunningProcesses") or ())

    def processes(self) -> int:
        """How many compute and draw nothing. A compositor or a browser may do both."""
        computing = self._device("ComputeRunningProcesses") or ()
        count = len(computing)
        if drawing := self._drawing():
            count = (Counter(process.pid for process in computing) - drawing).total()
        return max(0, count - self._has_caller)

    def graphics_share(self, has_work_of_ours: bool) -> float:
        """How much of the card's top speed went to programs that draw, over the last second."""
        if not (drawing := self._drawing()):
            return 0
        since_us = int(1e6 * (time.time() - 1))
        if samples := self._device("ProcessUtilization", since_us):
            percent = sum({s.pid: s.smUtil for s in samples if s.pid in drawing}.values())
        else:
            whole = None if has_work_of_ours else self._device("UtilizationRates")
            percent = whole.gpu if whole else 0
        # An idle desktop can fill a third of the time of a card that runs at a tenth of its clock.
        return float(min(percent, 100) / 100 * (self.clock_share() or 1))

    def clock_share(self) -> float | None:
        """The clock as a share of the card's highest."""
        clock = self._device("ClockInfo", SM_CLOCK)
        return clock / self._top_clock if clock and self._top_clock else None

    def slowdowns(self) -> list[str] | None:
        bits = self._device("CurrentClocksEventReasons")
        if bits is None:
            bits = self._device("CurrentClocksThrottleReasons")  # Its name on older drivers.
        return None if bits is None else [name for bit, name in SLOWDOWNS.items() if bits & bit]

    def read(self) -> Readings:
        share, reasons = self.clock_share(), self.slowdowns()
        slow = bool(reasons) or (share is not None and share < THROTTLED_BELOW)
        return Readings(
            sm_clock_mhz=self._device("ClockInfo", SM_CLOCK),
            memory_clock_mhz=self._device("ClockInfo", MEMORY_CLOCK),
            temperature_c=self._device("Temperature", CORE_TEMPERATURE),
            power_w=self._watts("PowerUsage"),
            throttle_reasons=reasons,
            throttled=None if share is None and reasons is None else slow,
        )
