"""PyTorch as a peer, eager and compiled. Importing it takes seconds, so only a job does that."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tunebench.config.settings import Settings
from tunebench.engines.base import Commission, Peer, Runner, Subject
from tunebench.errors import LibraryMissingError
from tunebench.frontends.sources.formats import source_format

if TYPE_CHECKING:
    from tunebench.engines.pytorch.model import TorchModel


class Eager(Peer):
    name = "torch"
    packages = ("torch",)
    modules: tuple[str, ...] = ("tunebench.engines.pytorch.model",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        try:
            for module in self.modules:
                importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise LibraryMissingError(
                f"The {self.name} backend needs PyTorch, which does not load ({error}). Run "
                "`pip install torch`, or drop that backend."
            ) from error

    def _model(self, commission: Commission) -> "TorchModel":
        from tunebench.engines.pytorch.decoder import TorchDecoder
        from tunebench.engines.pytorch.model import TorchModel

        kind = TorchDecoder if commission.graph.state else TorchModel
        return kind(commission, self.settings.threads)

    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        model = self._model(commission)
        variants: dict[str, Callable[[], Runner]] = {"eager": model.eager}
        if model.on_gpu:
            variants["eager_graph"] = partial(model.eager, graphed=True)
        if model.can_fuse:
            variants["eager_fused_graph"] = partial(model.eager, graphed=True, fused=True)
        return variants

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
        model = self._model(commission)
        variants, suffix = model.compiled_variants(), "_graph" * model.on_gpu
        if self.settings.max_autotune:
            mode = "max-autotune-no-cudagraphs"  # The graph is captured around it instead.
            variants[f"max_autotune{suffix}"] = partial(model.compiled, mode)
        return variants

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        return super().conditions(settings) | {"max_autotune": str(settings.max_autotune).lower()}
