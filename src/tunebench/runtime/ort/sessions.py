"""Opens sessions of ONNX Runtime, in one way for those that are timed and those that are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from tunebench.devices.base import DeviceKind
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.ir.ops import Shape
from tunebench.runtime.ort import PROVIDERS

FATAL_ONLY = 4
"""It would print each error that it also raises."""


@dataclass(frozen=True)
class SessionSettings:
    device: DeviceKind
    ordinal: int = 0
    threads: int = 1
    tf32: bool = False
    fused: bool = True
    graphed: bool = False

    def open(self, model: bytes | str, sizes: dict[str, int], profile: str = "") -> Any:
        """With its `sizes` fixed, it can fold the arithmetic on shapes, as our plans do."""
        options, settings = ort.SessionOptions(), {}
        options.intra_op_num_threads, options.log_severity_level = self.threads, FATAL_ONLY
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, profile
        if not self.fused:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        if self.device == "cuda":
            settings = {
                "device_id": self.ordinal,
                "use_tf32": int(self.tf32),
                "enable_cuda_graph": int(self.graphed),
            }
            if hasattr(ort, "preload_dlls"):
                ort.preload_dlls()  # Finds the cuDNN and cuBLAS that pip installed.
        session = ort.InferenceSession(model, options, [(PROVIDERS[self.device], settings)])
        session.disable_fallback()
        return session


def named_sizes(file: OnnxFile, shapes: Sequence[Shape]) -> dict[str, int]:
    """Of the dimensions that inputs of these shapes agree on."""
    sizes: dict[str, set[int]] = {}
    for x, shape in zip(file.inputs, shapes, strict=True):
        for name, size in zip(x.dimensions, shape, strict=False):
            if isinstance(name, str):
                sizes.setdefault(name, set()).add(size)
    return {name: size for name, (size, *others) in sizes.items() if not others}
