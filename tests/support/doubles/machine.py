"""A pretend NVIDIA driver and NVML, for what needs several cards, or a sick one."""

import ctypes
import os
import sys
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace as Reading

from tunebench.backends.cuda import CudaBackend
from tunebench.backends.library import LibraryBackend
from tunebench.devices import cards, toolchain


@dataclass
class FakeCard:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: int = 90
    memory_gib: int = 80
    power_limit_w: int = 700
    clock_mhz: int = 1980
    slowdowns: int = 0
    processes: int = 0
    """Those of type C."""
    desktop: tuple = ()
    """The type of each program that draws: G or C+G."""
    desktop_percent: int = 0
    tells_processes_apart: bool = True
    readable: bool = True
    opened_here: bool = False
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))


class FakeDriver:
    """The few functions of libcuda that list devices."""

    def __init__(self, machine):
        self.machine, asked = machine, os.environ.get("CUDA_VISIBLE_DEVICES")
        known = {
            name: card
            for i, card in enumerate(machine.cards)
            for name in (str(i), f"GPU-{card.uuid}")
        }
        self.visible = machine.cards if asked is None else [known[n] for n in asked.split(",") if n]

    @staticmethod
    def _give(reference, value):
        reference._obj.value = value
        return 0

    def cuInit(self, flags):
        return self.machine.init_error or (0 if self.visible else cards.NO_DEVICE)

    def cuGetErrorName(self, code, text):
        return self._give(text, b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")

    def cuDriverGetVersion(self, version):
        return self._give(version, self.machine.cuda)

    def cuDeviceGetCount(self, count):
        return self._give(count, len(self.visible))

    def cuDeviceGet(self, device, ordinal):
        return self._give(device, ordinal)

    def cuDevicePrimaryCtxRetain(self, context, device):
        return 0

    def cuDevicePrimaryCtxRelease_v2(self, device):
        return 0

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        return self._give(active, self.visible[device].opened_here)

    def cuDeviceGetName(self, name, length, device):
        name.value = self.visible[device].name.encode()

    def cuDeviceGetUuid_v2(self, identity, device):
        identity.raw = uuid.UUID(self.visible[device].uuid).bytes

    def cuDeviceTotalMem_v2(self, memory, device):
        return self._give(memory, self.visible[device].memory_gib << 30)

    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = divmod(self.visible[device].capability, 10)
        values = {cards.MAJOR: major, cards.MINOR: minor, cards.MULTIPROCESSORS: 132}
        return self._give(value, values.get(attribute, 227 << 10))


class FakeNvml:
    """Like the real one, it ignores CUDA_VISIBLE_DEVICES."""

    class NVMLError(Exception):
        pass

    def __init__(self, machine):
        self.machine = machine

    def nvmlInit(self):
        pass

    def nvmlSystemGetDriverVersion(self):
        return self.machine.driver

    def nvmlDeviceGetHandleByUUID(self, name):
        for card in self.machine.cards:
            if name == f"{'MIG' if 'MIG' in card.name else 'GPU'}-{card.uuid}":
                return card
        raise self.NVMLError

    def __getattr__(self, function):
        if not function.startswith("nvmlDeviceGet"):
            raise AttributeError(function)

        def read(card, *_):
            drawing = [Reading(pid=i, kind=kind) for i, kind in enumerate(card.desktop)]
            computing = [Reading(pid=100 + i) for i in range(card.processes)]
            readings = {
                "MaxClockInfo": 1980,
                "ClockInfo": card.clock_mhz,
                "EnforcedPowerLimit": 1000 * card.power_limit_w,
                "CurrentClocksEventReasons": card.slowdowns,
                "ComputeRunningProcesses": computing + [p for p in drawing if p.kind == "C+G"],
                "GraphicsRunningProcesses": drawing,
                "UtilizationRates": Reading(gpu=100 if computing else card.desktop_percent),
                "Temperature": 40,
                "PowerUsage": 90_000,
            }
            if card.tells_processes_apart:
                readings["ProcessUtilization"] = [
                    *(Reading(pid=p.pid, smUtil=card.desktop_percent) for p in drawing[:1]),
                    *(Reading(pid=p.pid, smUtil=100) for p in computing),
                ]
            if not card.readable or function[13:] not in readings:
                raise self.NVMLError
            return readings[function[13:]]

        return read


@dataclass
class FakeMachine:
    cards: list = field(default_factory=lambda: [FakeCard()])
    driver: str = "580.1"
    cuda: int = 13000
    nvrtc: str = "13.0"
    cudnn: str = "9.19"
    init_error: int = 0

    def install(self, monkeypatch, libraries=True):
        real = ctypes.CDLL

        def open_library(name, *arguments, **options):
            return FakeDriver(self) if name == "libcuda.so.1" else real(name, *arguments, **options)

        monkeypatch.setattr(ctypes, "CDLL", open_library)
        monkeypatch.setitem(sys.modules, "pynvml", FakeNvml(self))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if libraries:
            known = [75, 80, 86, 89, 90, 100, 120, *[110] * self.nvrtc.startswith("13")]
            monkeypatch.setattr(toolchain, "nvrtc_version", lambda: self.nvrtc)
            monkeypatch.setattr(toolchain, "nvrtc_capabilities", lambda: known)
            monkeypatch.setattr(CudaBackend, "versions", lambda: {"nvrtc": self.nvrtc})
            monkeypatch.setattr(
                LibraryBackend, "versions", lambda: {"nvrtc": self.nvrtc, "cudnn": self.cudnn}
            )
        return self
