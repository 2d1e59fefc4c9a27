"""PyTorch as a peer, eager and compiled. Importing it takes seconds, so only a job does that."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from tunebench.config.settings import Settings
from tunebench.engines.base import Commission, Peer, Runner, Subject
from tunebench.errors import LibraryMissingError
from tunebench.frontends.sources.formats import source_format

if TYPE_CHECKING:
    from tunebench.engines.pytorch.engine import Engine

MISSING = "The {} backend needs PyTorch, which {}. Run `pip install torch`, or drop that backend."


class Eager(Peer):
    name = "torch"
    modules: tuple[str, ...] = ("tunebench.engines.pytorch.engine",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        try:
            for module in self.modules:
                importlib.import_module(module)
        except (ImportError, OSError) as error:
            problem = f"does not load ({error})"
            raise LibraryMissingError(MISSING.format(self.name, problem)) from error

    def _engine(self, commission: Commission) -> "Engine":
        from tunebench.engines.pytorch.decoder_engine import DecoderEngine
        from tunebench.engines.pytorch.engine import Engine

        kind = DecoderEngine if commission.graph.state else Engine
        return kind(commission, self.settings.threads)

    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        engine = self._engine(commission)
        variants: dict[str, Callable[[], Runner]] = {"eager": engine.eager}
        if engine.on_gpu:
            variants["eager_graph"] = partial(engine.eager, graphed=True)
        if engine.can_fuse:
            variants["eager_fused_graph"] = partial(engine.eager, graphed=True, fused=True)
        return variants

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        try:
            return {"torch": metadata.version("torch")}
        except metadata.PackageNotFoundError as error:
            raise LibraryMissingError(MISSING.format(cls.name, "is not installed")) from error

    @classmethod
    def declines(cls, subject: Subject, batch: int) -> str | None:
        if subject.file and source_format(subject.file) == "onnx":
            return f"{cls.name} has no layers for ONNX models, whose peer is onnxruntime"
        return super().declines(subject, batch)

    @classmethod
    def sources(cls) -> Iterable[Path]:
        return Path(__file__).parent.glob("*.py")


class Compiled(Eager):
    name = "torch-compile"
    modules = (*Eager.modules, "torch._inductor.compile_fx")

    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        engine = self._engine(commission)
        variants, suffix = engine.compiled_variants(), "_graph" * engine.on_gpu
        if self.settings.max_autotune:
            mode = "max-autotune-no-cudagraphs"  # The graph is captured around it instead.
            variants[f"max_autotune{suffix}"] = partial(engine.compiled, mode)
        return variants

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        return super().conditions(settings) | {"max_autotune": str(settings.max_autotune).lower()}
