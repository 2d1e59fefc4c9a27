"""ONNX Runtime as a peer, on the very file that was given. It is imported only for ONNX models."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tunebench.devices.base import DeviceKind
from tunebench.devices.tiers import Target
from tunebench.errors import LibraryMissingError
from tunebench.graph.precision import Math
from tunebench.peers import arrays
from tunebench.peers.base import Commission, Peer, Runner
from tunebench.settings import Settings

PROVIDERS: dict[DeviceKind, str] = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


def runtime() -> Any:
    """It comes under several names, so the module is asked and not the list of packages."""
    try:
        return importlib.import_module("onnxruntime")
    except (ImportError, OSError) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime"
        problem = "is not installed" if absent else f"does not load ({error})"
        raise LibraryMissingError(
            f"The onnxruntime backend needs ONNX Runtime, which {problem}. Run `pip install "
            "onnxruntime`, or onnxruntime-gpu for its CUDA provider."
        ) from error


class OnnxRuntime(Peer):
    name = "onnxruntime"
    reads = (".onnx",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        runtime()
        importlib.import_module(f"{__name__}.engine")

    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        from tunebench.peers.ort.engine import Engine

        engine, device = Engine(commission, self.settings.threads), commission.device.kind
        variants: dict[str, Callable[[], Runner]] = {PROVIDERS[device]: engine.runner}
        if device == "cuda" and commission.graph.batched:  # A graph has one set of addresses.
            variants[f"{PROVIDERS[device]}_graph"] = partial(engine.runner, graphed=True)
        return variants

    @classmethod
    def devices(cls, settings: Settings) -> tuple[DeviceKind, ...]:
        built = runtime().get_available_providers()
        return tuple(device for device, provider in PROVIDERS.items() if provider in built)

    @classmethod
    def missing_math(cls, target: Target | None) -> dict[Math, str]:
        halves: tuple[Math, ...] = ("fp16", "bf16")
        reason = "ONNX Runtime computes in the types that the file has"
        return super().missing_math(target) | dict.fromkeys(halves, reason)

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        return {"onnxruntime": runtime().__version__}

    @classmethod
    def sources(cls) -> Iterable[Path]:
        return [*Path(__file__).parent.glob("*.py"), Path(arrays.__file__)]
