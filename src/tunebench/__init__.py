"""Finds the fastest correct way to run a model on each of your GPUs, and runs it."""

import importlib
from typing import TYPE_CHECKING

from tunebench.errors import PlanWarning, TunebenchError

if TYPE_CHECKING:
    from tunebench.api import tune
    from tunebench.measure.stopwatch import Timing, time
    from tunebench.runtime.language import LanguageModel
    from tunebench.runtime.loading import load
    from tunebench.runtime.model import Model
    from tunebench.runtime.telemetry import Collector, Telemetry

__version__ = "0.2.0"
__all__ = [
    "Collector",
    "LanguageModel",
    "Model",
    "PlanWarning",
    "Telemetry",
    "Timing",
    "TunebenchError",
    "__version__",
    "load",
    "time",
    "tune",
]

# Imported on first use, since every job of a run imports this package.
_HOMES = {
    "load": "runtime.loading",
    "LanguageModel": "runtime.language",
    "Model": "runtime.model",
    "Collector": "runtime.telemetry",
    "Telemetry": "runtime.telemetry",
    "tune": "api",
    "time": "measure.stopwatch",
    "Timing": "measure.stopwatch",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tunebench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tunebench.{_HOMES[name]}"), name)
