"""Names a kind of machine. Nothing here identifies one machine, so results can be published."""

import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tunebench.devices.cards import Card

NOISE = re.compile(r"\((r|tm)\)|\b(nvidia|cpu|processor|\d+-core)\b|@.*")


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: int
    multiprocessors: int
    memory_gib: int

    @classmethod
    def of(cls, card: Card) -> "GpuInfo":
        return cls(
            card.name, card.capability, card.multiprocessors, round(card.memory_bytes / 2**30)
        )


@dataclass(frozen=True)
class Host:
    name: str
    cpu: str
    gpu: GpuInfo | None = None
    label: str | None = None

    @property
    def name_from_parts(self) -> str:
        parts = [_slug(self.cpu)]
        if gpu := self.gpu:
            # Cards of one name can differ in memory. A MIG slice has its profile in its name.
            size = "" if re.search(r"\dgb", gpu.name.lower()) else f"-{gpu.memory_gib}gib"
            parts.insert(0, _slug(gpu.name) + size)
        return "_".join([*parts, self.label] if self.label else parts)

    @property
    def title(self) -> str:
        hardware = f"{self.gpu.name} with {self.cpu}" if self.gpu else self.cpu
        return f"{hardware} ({self.label})" if self.label else hardware


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", NOISE.sub(" ", text.lower())))


def cpu_name() -> str:
    try:
        found = re.search(
            r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
        )
    except OSError:
        found = None
    return " ".join(found[1].split()) if found else platform.processor() or platform.machine()


def identify(card: Card | None, label: str | None = None) -> Host:
    """The host of work on `card`. Work on the CPU belongs to the CPU alone."""
    unnamed = Host("", cpu_name(), GpuInfo.of(card) if card else None, label)
    return replace(unnamed, name=unnamed.name_from_parts)
