"""An architecture joined to its weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunebench.errors import ConfigError, InvalidGeometryError
from tunebench.graph.graph import Graph
from tunebench.graph.ops import Shape
from tunebench.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Workload:
    """The input sizes that an architecture leaves open. None takes the model's usual one."""

    sequence_length: int | None = None
    image_size: tuple[int, int] | None = None

    @classmethod
    def from_label(cls, label: str | None) -> "Workload":
        if match := re.fullmatch(r"seq(\d+)", label or ""):
            return cls(sequence_length=int(match[1]))
        match = re.fullmatch(r"(\d+)x(\d+)", label or "")
        return cls(image_size=(int(match[1]), int(match[2]))) if match else cls()

    @property
    def label(self) -> str | None:
        if self.sequence_length:
            return f"seq{self.sequence_length}"
        return "{}x{}".format(*self.image_size) if self.image_size else None


@dataclass(frozen=True)
class Architecture:
    name: str
    recognises: Callable[[Checkpoint], bool]
    build: Callable[[Checkpoint, Workload], Graph]
    builtins: Mapping[str, Mapping[str, Any]]
    """The config of each seeded model, by name."""
    usual_workload: Callable[[Checkpoint], Workload] = lambda _: Workload()
    workload_of: Callable[[Shape], Workload] = lambda _: Workload()
    """The workload that the shape of a caller's first input asks for."""


@dataclass
class Network:
    architecture: Architecture
    checkpoint: Checkpoint
    _latest: dict[Workload, Graph] = field(default_factory=dict)

    def complete(self, asked: Workload) -> Workload:
        """Fill in the usual sizes, and refuse those that the architecture does not have."""
        usual = self.architecture.usual_workload(self.checkpoint)
        for option in ("sequence_length", "image_size"):
            if getattr(asked, option) and not getattr(usual, option):
                raise ConfigError(
                    f"{self.checkpoint.origin} is a {self.architecture.name} model, which has no "
                    f"{option} to choose. Remove that setting."
                )
        return Workload(
            asked.sequence_length or usual.sequence_length, asked.image_size or usual.image_size
        )

    def workload_of(self, shapes: Sequence[Shape]) -> Workload:
        return self.complete(self.architecture.workload_of(shapes[0]))

    def graph(self, workload: Workload = Workload()) -> Graph:
        workload = self.complete(workload)
        if workload not in self._latest:
            try:
                self._latest = {workload: self.architecture.build(self.checkpoint, workload)}
            except InvalidGeometryError as error:
                raise InvalidGeometryError(f"{self.checkpoint.origin}: {error}") from error
        return self._latest[workload]
