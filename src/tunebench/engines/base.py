"""The protocol between peers and the job that times them."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tunebench.config.settings import Settings
from tunebench.devices.base import Buffer, Device, DeviceKind, Launch
from tunebench.devices.tiers import Target, missing_math
from tunebench.errors import LibraryMissingError
from tunebench.frontends.network import Workload
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.plugin_loader import Plugin


@dataclass(frozen=True)
class Subject:
    """A model, as a peer sees it when it decides whether to take it."""

    graph: Graph
    workload: Workload
    file: Path | None
    """None for a built-in model."""

    @property
    def why_no_plan(self) -> str | None:
        """Why only peers can run it, if that is so. Its graph then has just the ports."""
        if unsupported := self.graph.unsupported:
            return f"tunebench does not implement {'; '.join(unsupported.reasons)}"
        return None


@dataclass(frozen=True)
class Commission:
    """What a peer is to run: the weights, inputs and math of our own plans."""

    graph: Graph
    batch: int
    math: Math
    device: Device
    inputs: Sequence[Buffer]
    output: Buffer
    file: Path | None = None
    """The model's own, unless it is built in."""


@dataclass(frozen=True)
class Runner:
    """One way to run the model, set up. It keeps its result where it likes, at no cost to it."""

    launch: Launch
    collect: Callable[[Launch], None]
    """Spoils the last result, runs what it is given, and copies the new one to the output."""
    replays_a_graph: bool
    backend_active: str
    device_active: str
    memory_bytes: int | None
    provider: str | None = None
    """The part of the engine that was seen to run the model, where it has several."""


class Peer(Plugin):
    reads: ClassVar[tuple[str, ...]] = ()
    """The suffixes of the files that it takes. With none, it builds its model from our graph.

    Where it is installed, `backends: auto` runs it on those files.
    """
    packages: ClassVar[tuple[str, ...]] = ()
    """The distributions that it needs. A new version of one calls for new timings."""

    def __init__(self, settings: Settings) -> None:
        """Does the imports. The job does not hold its device yet."""
        self.settings = settings

    @abstractmethod
    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        """Each way to run the model, by name."""

    @classmethod
    def devices(cls, settings: Settings) -> tuple[DeviceKind, ...]:
        """What this installation of it can run on, found quickly."""
        return "cuda", "cpu"

    @classmethod
    def missing_math(cls, target: Target | None) -> dict[Math, str]:
        """The maths that it lacks, each with the reason. No target means the CPU."""
        lacking = missing_math(target.tier if target else None)
        return lacking if target else dict.fromkeys(lacking, "on the CPU only fp32 is timed")

    @classmethod
    def declines(cls, subject: Subject, batch: int) -> str | None:
        """Why it does not take a model at this batch size."""
        if not cls.reads:
            return None if subject.graph.boundaries else f"{cls.name} needs tunebench's own graph"
        if subject.file and subject.file.suffix.lower() in cls.reads:
            return None
        return f"{cls.name} runs only {' and '.join(cls.reads)} files"

    @classmethod
    def declines_math(cls, subject: Subject, math: Math) -> str | None:
        """Why it does not run a model that it takes in a math that it has."""
        return None

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        """Its versions and options, found quickly. Raises `LibraryMissingError` if it is absent."""
        from importlib import metadata  # Slow to import, and every job imports this file.

        try:
            return {package: metadata.version(package) for package in cls.packages}
        except metadata.PackageNotFoundError as error:
            raise LibraryMissingError(
                f"The {cls.name} backend needs {error.name}, which is not installed. Install it, "
                "or drop that backend."
            ) from error

    @classmethod
    def sources(cls) -> Iterable[Path]:
        """The files that decide how it runs a model. An edit to one calls for new timings."""
        bases = cls.__mro__[: cls.__mro__.index(Peer)]
        return {Path(inspect.getfile(base)) for base in bases if issubclass(base, Peer)}
