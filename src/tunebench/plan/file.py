"""The plan file: the tuned settings of one model on one host."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final, Literal

import msgspec

from tunebench.config.settings import Budget
from tunebench.devices.identity import Host
from tunebench.errors import FormatVersionError, PlanError
from tunebench.ir.precision import MATHS, Math
from tunebench.ir.scales import Scale
from tunebench.names import full_name

FORMAT_VERSION = 3
"""Only 8 bits need 3, and mixed steps that convert activations 2. Others are still written as 1."""
MIXED: Final = "mixed"
"""Stands for a precision, where each boundary has its own."""
PlanMath = Math | Literal["mixed"]


@dataclass(frozen=True)
class Step:
    """The candidate that was picked for some boundaries of equal work."""

    boundaries: tuple[str, ...]
    backend: str
    candidate: str
    math: Math
    median_ms: float | None = None
    tie: bool = False
    why: str = ""
    scale: Scale | None = None
    """Of its one boundary's output, if that is stored in 8 bits. It suits these weights alone."""

    @property
    def name(self) -> tuple[str, str]:
        return self.backend, self.candidate


def by_boundary(steps: Iterable[Step]) -> dict[str, Step]:
    return {name: step for step in steps for name in step.boundaries}


@dataclass(frozen=True)
class PeerPick:
    """Says that a peer is to run in place of an entry's steps."""

    backend: str
    variant: str
    version: str | None
    median_ms: float
    why: str


@dataclass(frozen=True)
class Entry:
    """How to run one batch size in one math mode."""

    batch: int
    math: Math
    choice: str
    """The whole-model candidate that was kept: `tuned`, `default`, `driver-only` or `mixed`.

    It is the peer's name, and there are no steps, where nothing else runs the model.
    """
    why: str
    median_ms: float
    default_ms: float | None
    rel_error: float | None
    run_id: str
    fingerprint: dict[str, str | None]
    steps: tuple[Step, ...]
    driver_only_steps: tuple[Step, ...] | None = None
    driver_only_ms: float | None = None
    peer: PeerPick | None = None
    """The steps still hold without it, so a reader that ignores it misreads nothing."""


@dataclass(frozen=True)
class ModelInfo:
    id: str
    source: str
    seeded: bool
    architecture: str
    workload: str | None
    structure: str
    path_hashes: tuple[str, ...] = ()
    """Of a local source. They tell it from another file of its name, and reveal no folder."""
    named_by_size: bool = False

    @property
    def full_name(self) -> str:
        return full_name(self.id, self.workload, self.named_by_size)


@dataclass(frozen=True)
class Recommended:
    """What `load` runs unasked."""

    batch: int
    math: PlanMath
    why: str
    sizes: dict[int, PlanMath]
    """That batch, and the smaller ones that are within the limits too, for calls of few items."""


@dataclass(frozen=True)
class Plan:
    format_version: int
    model: ModelInfo
    host: Host
    entries: tuple[Entry, ...]
    mixed: tuple[Entry, ...] = ()
    """Those whose steps differ in precision, to meet a budget. Each is filed under the least
    precise math that its search could take."""
    recommended: Recommended | None = None
    """The best of these under the config's budget, if it set one and anything fits."""
    other_workloads: tuple["Plan", ...] = ()
    """A file holds a plan for each workload, or size, of its model. The one tuned last leads."""
    budget: Budget | None = None
    """The objective and limits that `recommended` was chosen under."""

    @property
    def workloads(self) -> tuple["Plan", ...]:
        return replace(self, other_workloads=()), *self.other_workloads

    @property
    def last_run(self) -> str:
        return max(entry.run_id for entry in self.entries)

    @property
    def maths(self) -> list[Math]:
        """Those that any of its workloads was tuned in, the most precise first."""
        tuned = {entry.math for each in self.workloads for entry in each.entries}
        return [math for math in MATHS if math in tuned]

    @classmethod
    def read(cls, path: Path) -> "Plan":
        try:
            content = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        except OSError as error:
            raise PlanError(
                f"Cannot read the plan {path}: {error.strerror}. Check the path."
            ) from error
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise _not_a_plan(path, error) from error
        return cls.parse(content, path)

    @classmethod
    def parse(cls, content: dict[str, Any], path: Path) -> "Plan":
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise FormatVersionError(path, version, FORMAT_VERSION)
        try:
            plan = msgspec.convert(content, cls, str_keys=True)
        except msgspec.MsgspecError as error:
            raise _not_a_plan(path, error) from error
        if any(min((e.batch for e in each.entries), default=0) < 1 for each in plan.workloads):
            raise PlanError(f"{path} holds no usable entry. `tunebench report` writes it again.")
        return plan


def _not_a_plan(path: Path, error: Exception) -> PlanError:
    return PlanError(f"{path} is not a plan ({error}). `tunebench report` writes it again.")
