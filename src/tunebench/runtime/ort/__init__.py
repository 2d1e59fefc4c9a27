"""Runs an ONNX file on ONNX Runtime. Only its modules import that, and ONNX."""

import importlib

from tunebench.devices.base import DeviceKind

ONNX_RUNTIME = "onnxruntime"
"""Its name as a backend."""
PROVIDERS: dict[DeviceKind, str] = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
GRAPHED, UNFUSED = "_graph", "_unfused"
"""What a variant adds to its provider's name."""


def why_absent(device: DeviceKind) -> str | None:
    """Why this installation cannot run ONNX Runtime on such a device, with the next step."""
    package = "onnxruntime-gpu" if device == "cuda" else "onnxruntime"
    try:
        built = importlib.import_module("onnxruntime").get_available_providers()
    except (ImportError, OSError) as error:
        return f"it cannot be imported ({error}). Run `pip install {package}`"
    if PROVIDERS[device] in built:
        return None
    return f"the installed onnxruntime is for the CPU alone. Install {package} in its place"
