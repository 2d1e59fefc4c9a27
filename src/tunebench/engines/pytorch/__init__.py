"""PyTorch as a peer, eager and compiled. Importing it takes seconds, so only a job does that."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebench.config.settings import Settings
from tunebench.engines.base import Commission, Peer, Runner, Subject
from tunebench.errors import LibraryMissingError
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.pytorch.libraries import INSTALL, absent, library_of
from tunebench.ir import ops

if TYPE_CHECKING:
    from tunebench.engines.pytorch.runner import TorchModel

WITH_LAYERS = (
    *(ops.ChannelsLast, ops.Conv, ops.MaxPool, ops.MeanPool, ops.Linear),
    *(ops.Filterbank, ops.InstanceNorm, ops.Lstm, ops.StatsPool),
)
"""What `layers` has, but for a decoder's own."""


class Eager(Peer):
    name = "torch"
    packages = ("torch",)
    modules: tuple[str, ...] = ("tunebench.engines.pytorch.runner",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._own: Any = None
        try:
            for module in self.modules:
                importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise LibraryMissingError(
                f"The {self.name} backend needs PyTorch, which does not load ({error}). Run "
                "`pip install torch`, or drop that backend."
            ) from error

    def prepare(self, subject: Subject) -> None:
        from tunebench.engines.pytorch.module import own_module

        if subject.module and not subject.graph.state:
            self._own = own_module(subject.module)

    def _model(self, commission: Commission) -> "TorchModel":
        from tunebench.engines.pytorch.decoder import TorchDecoder
        from tunebench.engines.pytorch.layered import LayeredModel
        from tunebench.engines.pytorch.module import ModuleModel, own_module

        if commission.graph.state:
            return TorchDecoder(commission, self.settings.threads)
        if commission.module:
            own = own_module(commission.module) if self._own is None else self._own
            return ModuleModel(commission, self.settings.threads, own)
        return LayeredModel(commission, self.settings.threads)

    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        return self._model(commission).eager_variants()

    @classmethod
    def declines(cls, subject: Subject, batch: int) -> str | None:
        graph, module = subject.graph, subject.module
        if subject.workload.prompt_tokens and subject.workload.depth:
            return f"{cls.name} runs a prompt only into an empty cache"
        if cls.reads or graph.state:
            return super().declines(subject, batch)
        if isinstance(module, Checkpoint) and (lacking := absent(library_of(module.config))):
            return f"its module is that of {lacking}, which is not installed. {INSTALL}"
        has_layers = all(isinstance(each.op, WITH_LAYERS) for each in graph.boundaries)
        if module or (has_layers and graph.boundaries and not graph.imported):
            return None
        return f"{cls.name} has no module for this file and task; pass yours to tunebench.tune"

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        from importlib import metadata

        installed = [name for name in ("timm", "transformers") if not absent(name)]
        return super().conditions(settings) | {name: metadata.version(name) for name in installed}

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
