"""The protocol of engines: what one takes, where it runs, and how it is checked and timed.

`Plans` and each `Peer` are checked against the reference and timed by tunebench. A
`SelfTimedEngine` is a program that reports its own timings, and nothing checks its output.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tunebench.config.settings import Settings
from tunebench.devices.base import Buffer, Device, DeviceKind, Launch
from tunebench.devices.cards import Card
from tunebench.devices.tiers import Target, missing_math
from tunebench.errors import LibraryMissingError
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.gguf_file import GgufFile
from tunebench.frontends.network import Workload
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Array, ElementType, Math
from tunebench.plugin_loader import Plugin
from tunebench.store.rows import PLAN_BACKEND


@dataclass(frozen=True)
class Subject:
    """A model, as an engine sees it when it decides whether to take it."""

    graph: Graph
    workload: Workload
    file: Path | None
    """None for a built-in model."""
    module: Checkpoint | Path | None = None
    """What its own PyTorch module is made from: upstream's checkpoint, or the user's pickle."""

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
    """The model's own, unless it is built in. That of an exported checkpoint is the ONNX file."""
    module: Checkpoint | Path | None = None
    """As `Subject` has it."""


@dataclass(frozen=True)
class Call:
    """A whole call of a peer, as its users make it."""

    run: Callable[[], Any]
    """Takes the inputs in, runs, gives the result and waits for it. This is what is timed."""
    store: Callable[[Any], object] = lambda result: None
    """Writes such a result to the commission's output, to be checked."""


class Calls(NamedTuple):
    on_device: Call
    from_numpy: Call


@dataclass(frozen=True)
class Runner:
    """One variant of a peer, ready to run. It may keep its result in memory of its own."""

    launch: Launch
    collect: Callable[[Launch], None]
    """Overwrites the last result, runs the launch, and copies the new result to the output."""
    replays_a_graph: bool
    backend_active: str
    device_active: str
    memory_bytes: int | None
    provider: str | None = None
    """The part of the engine that was seen to run the model, where it has several."""
    calls: Callable[[Launch], Calls] | None = None
    """Whole calls around the launch on a GPU, by the engine's own means."""
    stepwise: Launch | None = None
    """A decoder's run on a GPU, where at each step the host sends tokens and reads the logits."""

    def calls_on(self, commission: Commission) -> Calls:
        """With no `calls`, they copy into the commission's inputs, and `collect` the result."""
        device, batch, math = commission.device, commission.batch, commission.math
        if device.kind == "cpu":  # A launch reads host arrays, and gives one.
            call = Call(self.launch, lambda _: self.collect(self.launch))
            return Calls(call, call)
        if self.calls:
            return self.calls(self.launch)
        ports = zip(commission.graph.inputs, commission.inputs, strict=True)
        given = [
            (
                buffer,
                device.read(buffer, port.tensor.layout(batch, math)),
                device.allocate(buffer.nbytes),
            )
            for port, buffer in ports
        ]
        for buffer, _, copy in given:
            device.copy(copy, buffer)
        result = commission.graph.output.tensor.layout(batch, math)

        def on_device() -> None:
            for buffer, _, copy in given:
                device.copy(buffer, copy)
            self.collect(self.launch)
            device.synchronize()

        def from_numpy() -> Array:
            for buffer, values, _ in given:
                device.write(buffer, values)
            self.collect(self.launch)
            return device.read(commission.output, result)

        return Calls(Call(on_device), Call(from_numpy))


@dataclass(frozen=True)
class ReportedTiming:
    """What a self-timed engine says of one variant."""

    samples_ms: list[float]
    device: str
    device_name: str
    build: str


class NotInstalledError(LibraryMissingError):
    """An optional engine is absent, as opposed to present and broken."""


class Engine(Plugin):
    """What the scheduler asks before any job runs. None of it may be slow."""

    reads: ClassVar[tuple[str, ...]] = ()
    """The suffixes of the files that it takes. With none, it builds its model from our graph.

    Where it is installed, `backends: auto` runs it on those files.
    """
    takes_any_outputs: ClassVar[bool] = False
    """Whether it can be timed on a file whose own outputs have nothing to be checked against."""
    packages: ClassVar[tuple[str, ...]] = ()
    """The distributions that it needs. A new version of one calls for new timings."""
    caveat: ClassVar[str] = ""
    """For reports: how its timings differ from ours."""

    def __init__(self, settings: Settings) -> None:
        """Does the imports. The job does not hold its device yet."""
        self.settings = settings

    @classmethod
    def declines(cls, subject: Subject, batch: int) -> str | None:
        """Why it does not take a model at this batch size."""
        if not cls.reads:
            return None if subject.graph.boundaries else f"{cls.name} needs tunebench's own graph"
        if subject.file and subject.file.suffix.lower() in cls.reads:
            if (subject.graph.tail or subject.graph.unchecked) and not cls.takes_any_outputs:
                return "its outputs cannot be checked"
            return None
        return f"{cls.name} runs only {' and '.join(cls.reads)} files"

    @classmethod
    def declines_math(cls, subject: Subject, math: Math) -> str | None:
        """Why it does not run a model in this math, although the device supports it."""
        return None

    @classmethod
    def is_loadable(cls, variant: str = "") -> bool:
        """Whether `load` can run this peer, in this variant, so that a plan may name it."""
        return False

    @classmethod
    def devices(cls, settings: Settings) -> tuple[DeviceKind, ...]:
        """What this installation of it can run on."""
        return "cuda", "cpu"

    @classmethod
    def wants_a_gpu(cls, settings: Settings) -> bool:
        """Whether its jobs ask a cluster for one. This is asked on the login node."""
        return "cuda" in cls.devices(settings)

    @classmethod
    def missing_math(cls, target: Target | None) -> dict[Math, str]:
        """The precisions that it lacks, each with the reason. No target means the CPU."""
        return missing_math(target)

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        """Its versions and options. Raises `LibraryMissingError` if it is absent."""
        from importlib import metadata  # Slow to import, and every job imports this file.

        try:
            return {package: metadata.version(package) for package in cls.packages}
        except metadata.PackageNotFoundError as error:
            raise NotInstalledError(
                f"The {cls.name} backend needs {error.name}, which is not installed. Run `pip "
                f"install {error.name}`, or drop that backend."
            ) from error

    @classmethod
    def sources(cls) -> Iterable[Path]:
        """The files that decide how it runs a model. An edit to one calls for new timings."""
        bases = (base for base in cls.__mro__ if issubclass(base, Engine))
        return {Path(inspect.getfile(base)) for base in bases if base.__module__ != __name__}

    @classmethod
    def self_test(cls, settings: Settings, has_a_gpu: bool) -> str:
        """For `doctor`: says what works, or raises."""
        found = cls.conditions(settings)
        return ", ".join(["is installed", *(f"{name} {found[name]}" for name in cls.packages)])


class Plans(Engine):
    """Our own. Its variants are the default, tuned and driver-only plans that `confirm` builds."""

    name = PLAN_BACKEND

    @classmethod
    def declines(cls, subject: Subject, batch: int) -> str | None:
        return subject.why_no_plan


class Peer(Engine):
    """Another engine, which runs inside our job on the same inputs as our plans."""

    def prepare(self, subject: Subject) -> None:
        """What needs no device, and so can be done while another job holds it."""

    @abstractmethod
    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        """Each way to run the model, by name."""

    @classmethod
    def missing_math(cls, target: Target | None) -> dict[Math, str]:
        lacking = super().missing_math(target)
        return lacking if target else dict.fromkeys(lacking, "on the CPU only fp32 is timed")


class SelfTimedEngine(Engine):
    """A benchmark program. It has one job for each GGUF file of a model, at batch 1.

    It runs on the `devices` that the model lists, and is never recommended.
    """

    reads = (".gguf",)
    method: ClassVar[str]
    """What its rows say in the column of that name."""
    cache_element: ClassVar[ElementType]
    """The type that it keeps keys and values in."""

    @abstractmethod
    def variants(
        self, file: Path, workload: Workload, card: Card | None
    ) -> dict[str, Callable[[], ReportedTiming]]:
        """Each way to run the model, by name. One that fails raises `ExecutionError`."""

    @classmethod
    def precision_of(cls, file: GgufFile, target: Target | None) -> str:
        """The math or quantisation that its rows for this file are filed under."""
        return file.precision

    @classmethod
    def declines(cls, subject: Subject, batch: int) -> str | None:
        return "it has no GGUF file" + "; name its twin with `gguf`" * bool(subject.workload.tokens)

    @classmethod
    def wants_a_gpu(cls, settings: Settings) -> bool:
        """Only a node with a GPU could tell whether its build uses one, so the models decide."""
        return any("cuda" in model.devices or not model.devices for model in settings.models)
