"""What a pack holds. These classes are its index, so a field is added only with a default."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tunebench.files import digest
from tunebench.frontends.checkpoints.generation_config import GenerationConfig
from tunebench.frontends.network import Task
from tunebench.ir.precision import ElementType
from tunebench.packs.file import Span


class StoredArray(NamedTuple):
    element: ElementType
    shape: tuple[int, ...]
    span: Span


@dataclass(frozen=True)
class StoredBlocks:
    """A quantised matrix, as its file had it."""

    width: int
    bands: tuple[tuple[str, int, Span], ...]
    """Its rows in turn: GGML's name for their type, how many they are, and their blocks."""
    scale: StoredArray | None


@dataclass(frozen=True)
class StoredGraph:
    workload: str | None
    """As plans label it."""
    graph: msgspec.Raw
    """As `ir.encoding` gives it. It is decoded only if it is used."""
    resizes: bool = False
    """Whether it is given the shapes of other lengths or image sizes, for calls at those."""
    longest: int | None = None
    """The most tokens that it can be resized to."""
    takes_shorter: bool = False
    """Whether an imported encoder's packed form serves shorter text too."""


@dataclass(frozen=True)
class Index:
    kernel_code: str
    """Of the tunebench that wrote it."""
    source: str
    """As plans name it, so with no folder."""
    architecture: str
    task: Task
    weights: str
    """The identity of the source's."""
    usual_workload: str | None
    graphs: tuple[StoredGraph, ...]
    plans: tuple[dict[str, Any], ...]
    """For each host, as its plan file has it."""
    math: str | None = None
    """The one precision that it runs in, if it was packed for one."""
    driver_only: bool = False
    axes: tuple[tuple[str | None, ...], ...] = ()
    """For each input of an ONNX file, the name of each axis that is dynamic."""
    generation: GenerationConfig | None = None
    nvrtc: str | None = None
    """The version that compiled the kernels."""
    kernels: dict[str, Span] = field(default_factory=dict)
    """Machine code, by `kernel_key`."""


def kernel_code() -> str:
    """A hash of every file that a plan's fingerprint may cover, far quicker than that one."""
    folders = (Path(__file__).parents[1] / name for name in ("backends", "devices", "ir/ops"))
    files = (path for each in folders for path in sorted(each.rglob("*")))
    return digest(path.read_bytes() for path in files if path.suffix in (".py", ".cu", ".cuh"))
