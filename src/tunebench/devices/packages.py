"""Imports the optional CUDA packages, and says how to get one that is absent."""

import importlib
from typing import Any

from tunebench.errors import LibraryMissingError

INSTALL = (
    'In the checkout, run `pip install ".[cuda12]"` (or ".[cuda13]"); `./run` does it for you.'
)
DRIVER_ONLY = " To do without cuDNN and cuBLAS, pass --driver-only."


def require_module(module: str, what: str, alternative: str = "") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LibraryMissingError(f"{what} is missing ({error}). {INSTALL}{alternative}") from error


def require_library(name: str, what: str, alternative: str = "") -> None:
    """Load one of NVIDIA's shared libraries from a wheel, conda or the system."""
    pathfinder = require_module("cuda.pathfinder", what, alternative)
    try:
        pathfinder.load_nvidia_dynamic_lib(name)
    except (pathfinder.DynamicLibNotFoundError, OSError, RuntimeError) as error:
        raise LibraryMissingError(
            f"{what} is missing (lib{name}.so was not found). {INSTALL}{alternative}"
        ) from error
