"""ONNX Runtime as a peer, on the very file that was given. It is imported only for ONNX models."""

import importlib
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

from tunebench.config.settings import Settings
from tunebench.devices.base import DeviceKind
from tunebench.devices.tiers import Target
from tunebench.engines import arrays
from tunebench.engines.base import Commission, NotInstalledError, Peer, Runner, Subject
from tunebench.errors import LibraryMissingError
from tunebench.frontends.sources.companions import read_onnx
from tunebench.ir.precision import PRECISIONS, Math
from tunebench.runtime import ort
from tunebench.runtime.ort import GRAPHED, PROVIDERS, UNFUSED


def runtime() -> Any:
    """It comes under several names, so the module is asked and not the list of packages."""
    try:
        return importlib.import_module("onnxruntime")
    except (ImportError, OSError) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime"
        problem = "is not installed" if absent else f"does not load ({error})"
        raise (NotInstalledError if absent else LibraryMissingError)(
            f"The onnxruntime backend needs ONNX Runtime, which {problem}. Run `pip install "
            "onnxruntime`, or onnxruntime-gpu for its CUDA provider."
        ) from error


@cache
def _math_of(file: Path, _modified: int) -> Math:
    from tunebench.frontends.onnx.reading import math_of

    return math_of(read_onnx(file).graph)


class OnnxRuntime(Peer):
    name = "onnxruntime"
    reads = (".onnx",)
    takes_any_outputs = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        runtime()
        importlib.import_module(f"{__name__}.model")

    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        from tunebench.engines.ort.model import OrtModel

        model, device = OrtModel(commission, self.settings.threads), commission.device.kind
        variants: dict[str, Callable[[], Runner]] = {PROVIDERS[device]: model.runner}
        graph = commission.graph
        # A CUDA graph has one set of addresses, and of sizes.
        if device == "cuda" and graph.batched and not (graph.tail or graph.unchecked):
            variants[PROVIDERS[device] + GRAPHED] = partial(model.runner, graphed=True)
        # Its fusions may round differently, and nothing else could then stand in for them.
        if graph.unsupported:
            variants[PROVIDERS[device] + UNFUSED] = partial(model.runner, fused=False)
        return variants

    @classmethod
    def is_loadable(cls, variant: str = "") -> bool:
        """A CUDA graph cannot take a caller's own arrays."""
        return not variant.endswith(GRAPHED)

    @classmethod
    def devices(cls, settings: Settings) -> tuple[DeviceKind, ...]:
        built = runtime().get_available_providers()
        return tuple(device for device, provider in PROVIDERS.items() if provider in built)

    @classmethod
    def missing_math(cls, target: Target | None) -> dict[Math, str]:
        return super().missing_math(target) if target else {"tf32": "the CPU has no tensor cores"}

    @classmethod
    def declines_math(cls, subject: Subject, math: Math) -> str | None:
        """It computes in the types that the file has, so those decide what its rows are called."""
        assert subject.file
        own = _math_of(subject.file, subject.file.stat().st_mtime_ns)
        if PRECISIONS[own].activations == PRECISIONS[math].activations:
            return None
        return f"not in {math}, since the file computes in {own}; pass --math {own}"

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        return {"onnxruntime": runtime().__version__}

    @classmethod
    def sources(cls) -> Iterable[Path]:
        sessions = Path(ort.__file__).with_name("sessions.py")
        return [*Path(__file__).parent.glob("*.py"), Path(arrays.__file__), sessions]

    @classmethod
    def self_test(cls, settings: Settings, has_a_gpu: bool) -> str:
        version, built = runtime().__version__, runtime().get_available_providers()
        from tunebench.engines.ort.model import try_provider

        wanted = [device for device in PROVIDERS if has_a_gpu or device == "cpu"]
        working = [try_provider(device) for device in wanted if PROVIDERS[device] in built]
        advice = "; for the GPU, install onnxruntime-gpu instead" * (len(working) < len(wanted))
        return f"version {version} ran a test model correctly on {' and '.join(working)}{advice}"
