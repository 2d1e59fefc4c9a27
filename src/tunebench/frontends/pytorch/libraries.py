"""Which library a checkpoint is from, and whether that is installed. It imports none of them."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from tunebench.errors import UnknownArchitectureError

INSTALL = 'Run `pip install ".[torch]"` in the clone of tunebench.'
FOR_EXPORTS = "torch", "onnxscript", "cloudpickle"
EXTRA = *FOR_EXPORTS, "timm", "transformers"


def library_of(config: Mapping[str, Any]) -> str | None:
    kind = config.get("model_type")
    if isinstance(config.get("architecture"), str) and kind in (None, "timm_wrapper"):
        return "timm"
    return "transformers" if isinstance(kind, str) else None


def absent(*packages: str | None) -> str:
    return ", ".join(name for name in packages if name and not find_spec(name))


def require_libraries(config: Mapping[str, Any], why: str) -> None:
    if lacking := absent(*FOR_EXPORTS, library_of(config)):
        raise UnknownArchitectureError(
            f"{why} It can be exported from PyTorch with the `torch` extra, of which this "
            f"environment lacks {lacking}. {INSTALL}"
        )
