"""The execution provider of ONNX Runtime for each kind of device."""

from tunebench.devices.base import DeviceKind

PROVIDERS: dict[DeviceKind, str] = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
