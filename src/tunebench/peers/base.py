"""The protocol between peers and the job that times them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tunebench.devices.base import Buffer, Device, Launch
from tunebench.graph.graph import Graph
from tunebench.graph.precision import Math
from tunebench.settings import Settings


@dataclass(frozen=True)
class Commission:
    """What a peer is to run: the weights, inputs and math of our own plans."""

    graph: Graph
    batch: int
    math: Math
    device: Device
    inputs: Sequence[Buffer]
    output: Buffer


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


class Peer(ABC):
    name: ClassVar[str]

    def __init__(self, settings: Settings) -> None:
        """Does the imports. The job does not hold its device yet."""
        self.settings = settings

    @abstractmethod
    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        """Each way to run the model, by name."""

    @classmethod
    @abstractmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        """Its versions and options, found quickly. Raises `LibraryMissingError` if it is absent."""

    @classmethod
    @abstractmethod
    def sources(cls) -> Iterable[Path]:
        """The files that decide how it runs a model. An edit to one calls for new timings."""
