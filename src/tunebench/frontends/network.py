"""An architecture joined to its weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, urlencode

from tunebench.errors import ConfigError, InvalidGeometryError, SizeMismatchError
from tunebench.files import digest
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.generation_config import (
    GenerationConfig,
    read_generation_config,
)
from tunebench.ir.graph import Boundary, Graph
from tunebench.ir.ops import Map, Shape
from tunebench.ir.values import PlainGraph
from tunebench.limits import TENSOR_ELEMENTS
from tunebench.lowering import lower

Dimensions = tuple[tuple[str, int], ...]
Task = Literal["auto", "features", "embedding"]
"""What the checkpoint was saved to compute, its last hidden state, or its sentence vector."""
ONLY_FOR_DECODERS = (
    "Only a decoder takes gguf, prompt_tokens (-p) and generated_tokens (-n), and only with its "
    "language-model head."
)
_SIZE = "([1-9][0-9]{0,17})"


def dimensions_from(sizes: Mapping[str, int] | None) -> Dimensions:
    if not isinstance(sizes, Mapping | None):
        raise ConfigError(f"dimensions maps names to sizes, and got {sizes!r}.")
    for name, size in (sizes or {}).items():
        if not (isinstance(name, str) and isinstance(size, Integral) and int(size) >= 0):
            raise ConfigError(f"The dimension {name!r} needs a size of at least 0, not {size!r}.")
    return tuple(sorted((name, int(size)) for name, size in (sizes or {}).items()))


@dataclass(frozen=True)
class Workload:
    """The input sizes that an architecture leaves open. None takes the model's usual one."""

    sequence_length: int | None = None
    image_size: tuple[int, int] | None = None
    prompt_tokens: int | None = None
    """A decoder's prefill: one pass over this many tokens."""
    generated_tokens: int | None = None
    """A decoder's decode: this many steps of one token each."""
    dimensions: Dimensions = ()
    """An ONNX model's dynamic dimensions, sorted by name."""
    depth: int = 0
    """The tokens that are in the cache before a prefill or a decode."""

    def __post_init__(self) -> None:
        if self.prompt_tokens and self.generated_tokens:
            raise ConfigError("A workload is a prompt or a generation, never both.")

    @classmethod
    def from_label(cls, label: str | None) -> "Workload":
        """Labels are read from files. One that makes no sense asks for nothing."""
        label = label or ""
        if re.fullmatch(f"[^=,]+=(0|{_SIZE})(,[^=,]+=(0|{_SIZE}))*", label):
            return cls(dimensions=tuple((k, int(v)) for k, v in parse_qsl(label, separator=",")))
        if match := re.fullmatch(f"seq{_SIZE}", label):
            return cls(sequence_length=int(match[1]))
        if match := re.fullmatch(f"pp{_SIZE}(?:-d{_SIZE})?", label):
            return cls(prompt_tokens=int(match[1]), depth=int(match[2] or 0))
        if match := re.fullmatch(f"tg{_SIZE}(?:-d{_SIZE})?", label):
            return cls(generated_tokens=int(match[1]), depth=int(match[2] or 0))
        match = re.fullmatch(f"{_SIZE}x{_SIZE}", label)
        return cls(image_size=(int(match[1]), int(match[2]))) if match else cls()

    @property
    def label(self) -> str | None:
        if self.dimensions:
            return urlencode(self.dimensions).replace("&", ",")
        if self.sequence_length:
            return f"seq{self.sequence_length}"
        if self.tokens:
            depth = f"-d{self.depth}" if self.depth else ""
            return f"{'pp' if self.prompt_tokens else 'tg'}{self.tokens}{depth}"
        return "{}x{}".format(*self.image_size) if self.image_size else None

    @property
    def extent(self) -> int:
        """The tokens, pixels or other elements of one item, as far as it sets them."""
        sizes = self.image_size or [max(size, 1) for _, size in self.dimensions]
        if self.generated_tokens:
            return self.generated_tokens + self.depth
        return self.tokens or self.sequence_length or prod(sizes)

    @property
    def tokens(self) -> int | None:
        """How many tokens of each sequence a decoder handles in one timed run."""
        return self.prompt_tokens or self.generated_tokens


def every_size(
    lengths: Sequence[int], sides: Sequence[int], dimensions: Sequence[Dimensions]
) -> list[Workload]:
    """Each combination of the listed sizes. With none listed, the model's usual one."""
    images: list[tuple[int, int] | None] = [(side, side) for side in sides]
    return [
        Workload(length or None, image, dimensions=named)
        for length in lengths or [0]
        for image in images or [None]
        for named in dimensions or [()]
    ]


@dataclass(frozen=True)
class Architecture:
    name: str
    recognises: Callable[[Checkpoint], bool] = lambda _: False
    build: Callable[[Checkpoint, Workload], PlainGraph] | None = None
    """None for ONNX, whose network makes its own graphs."""
    builtins: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The config of each seeded model, by name."""
    usual_workload: Callable[[Checkpoint], Workload] = lambda _: Workload()
    workload_of: Callable[[Shape], Workload] = lambda _: Workload()
    """The workload that the shape of a caller's first input asks for."""
    unused_tensors: str = ""
    """A pattern for those that its checkpoints may hold, and that do not change the output."""
    has_features: bool = False
    """Whether it can leave its head off."""
    decoder_length: Callable[[Checkpoint, Workload], int] | None = None
    """The tokens of a workload, where graphs differ in nothing else."""


@cache
def _reading_code() -> str:
    root, packages = Path(__file__).parents[1], ("frontends", "ir", "lowering")
    files = (path for name in packages for path in sorted((root / name).rglob("*.py")))
    return digest(map(Path.read_bytes, files))


def _with_variants(graph: Graph) -> Graph:
    """A map's tables, such as those of positions, may be other ones at another size."""

    def marked(each: Boundary) -> Boundary:
        tables = each.weights.items() if isinstance(each.op, Map) else ()
        return replace(each, variants={name: digest([x.data]) for name, x in tables})

    return replace(graph, boundaries=tuple(map(marked, graph.boundaries)))


@dataclass
class Network:
    architecture: Architecture
    checkpoint: Checkpoint
    task: Task = "auto"
    upstream: Checkpoint | None = None
    """What transformers or timm would build the same model from."""
    export: Path | None = None
    """The ONNX file that was made of a checkpoint, if it computes the same."""
    _latest: dict[Workload, Graph] = field(default_factory=dict)
    _kept: dict[Workload, Graph] = field(default_factory=dict)
    _decoders: dict[tuple[bool, bool], Graph] = field(default_factory=dict)

    def complete(self, asked: Workload) -> Workload:
        """Fill in the usual sizes, and refuse those that the architecture does not have."""
        usual = self.architecture.usual_workload(self.checkpoint)
        for option in ("sequence_length", "image_size", "tokens", "dimensions"):
            offered = getattr(usual, option) or (option == "sequence_length" and usual.tokens)
            if getattr(asked, option) and not offered:
                advice = ONLY_FOR_DECODERS if option == "tokens" else "Remove that setting."
                raise ConfigError(
                    f"{self.checkpoint.origin} is a {self.architecture.name} model, which has no "
                    f"{option} to choose. {advice}"
                )
        return usual if asked == Workload() else asked

    @cached_property
    def earlier(self) -> "Network | None":
        """The same model under the version before of the lowering's rules, if it had one."""
        return None

    @property
    def input_names(self) -> list[str]:
        return [port.tensor.name for port in self.graph().inputs]

    def workload_of(self, shapes: Sequence[Shape]) -> Workload:
        return self.complete(self.architecture.workload_of(shapes[0]))

    def generation_config(self) -> GenerationConfig:
        return read_generation_config(self.checkpoint)

    def unchecked_graph(self, workload: Workload) -> Graph:
        """As `graph`, without running the model."""
        return self.graph(workload)

    def _stamped(self, graph: Graph) -> Graph:
        """Weights follow from the files, the config and the code that reads and folds them."""
        if files := self.checkpoint.stamp:
            origin = ascii([files, self.checkpoint.config, self.task, _reading_code()])
            for each in graph.boundaries:
                shapes = {name: x.shape for name, x in each.weights.data.items()}
                each.weights.stamp = digest([f"{origin} {each.name} {shapes}".encode()])
        return graph

    def _build(self, workload: Workload) -> Graph:
        build, length = self.architecture.build, self.architecture.decoder_length
        assert build
        if not length:
            return self._stamped(_with_variants(lower(build(self.checkpoint, workload))))
        # Each prompt has another length, and lowering takes far longer than resizing.
        kind = bool(workload.prompt_tokens), bool(workload.generated_tokens)
        if kind not in self._decoders:
            self._decoders[kind] = self._stamped(lower(build(self.checkpoint, workload)))
        if depth := workload.depth:  # The model must have positions for those tokens too.
            length(self.checkpoint, Workload(prompt_tokens=depth + (workload.tokens or 0)))
        return self._decoders[kind].at_length(length(self.checkpoint, workload), depth)

    def kept_graph(self, workload: Workload) -> Graph:
        """As `graph`, for one of a few sizes that are asked for in turn. It is built only once."""
        graph = self._kept[self.complete(workload)] = self.graph(workload)
        return graph

    def graph(self, workload: Workload = Workload()) -> Graph:
        workload = self.complete(workload)
        if workload in self._kept:
            return self._kept[workload]
        if workload not in self._latest:
            try:
                graph = self._build(workload)
            except SizeMismatchError:
                raise
            except InvalidGeometryError as error:
                raise SizeMismatchError(f"{self.checkpoint.origin}: {error}") from error
            self.checkpoint.refuse_unread(self.architecture.unused_tensors)
            for tensor in (x for each in graph.boundaries for x in (*each.inputs, each.output)):
                what = f"{self.checkpoint.origin}: one item of {tensor.name}"
                TENSOR_ELEMENTS.check(prod(tensor.shape), what)
            self._latest = {workload: graph}
        return self._latest[workload]
