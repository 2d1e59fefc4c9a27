"""Takes `FP16`, `float16`, `"8"` and a lone value for a list as they were meant."""

import datetime
import math
import os
import re
from collections.abc import Hashable, Mapping
from typing import Any

from tunebench.config.file import Config
from tunebench.ir.precision import MATH_ALIASES

MATH_KEYS = {"math", "segmentation_math", "embedding_math"}
TOKEN_KEYS = {"prompt_tokens", "generated_tokens"}
LIST_KEYS = {"models", "targets", "plugins", "id", "backends", "batches", *MATH_KEYS, *TOKEN_KEYS}
ENTRY_LIST_KEYS = LIST_KEYS - {"id"} | {"gguf", "devices"}
WORD_KEYS = {
    "devices",
    "backends",
    "tier",
    "cache",
    "batches",
    "threads",
    "device",
    "objective",
    "task",
    *MATH_KEYS,
}
NUMBER_KEYS = {
    "estimated_ram_gb",
    *TOKEN_KEYS,
    "repetitions",
    "batches",
    "sequence_length",
    "image_size",
    "device",
    "threads",
    "candidates",
    "time_budget",
    "cpus",
    "max_memory_mb",
    "max_minutes",
    "jobs_per_submission",
    "energy_seconds",
    "max_latency_ms",
    "max_memory_mib",
    "max_error",
    "timeout",
    "max_load",
    "max_wait",
}
FLAG_KEYS = {
    "driver_only",
    "include_library",
    "fit_host",
    "skip_missing",
    "remeasure",
    "dry_run",
    "max_autotune",
    "ceilings",
}
FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def tidy(config: Mapping[Any, Any], list_keys: set[str] = LIST_KEYS) -> Config:
    """What it cannot make sense of it leaves for the schema to refuse."""
    return {
        str(key): _tidy_list(key, value) if key in list_keys else _tidy_value(key, value)
        for key, value in config.items()
    }


def _tidy_list(key: str, value: Any) -> Any:
    if value is None:
        return None
    # `1, 8, 32` is a list that lacks its brackets. `1,024` may be one number, and is refused.
    is_text = isinstance(value, str) and key in WORD_KEYS | NUMBER_KEYS | {"id"}
    if is_text and not re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", value):
        value = value.split(",")
    listed = value if isinstance(value, list | tuple) else [value]
    items = [_tidy_value(key, item) for item in listed]
    if all(isinstance(item, Hashable) for item in items):
        items = list(dict.fromkeys(items))
    return "auto" if items == ["auto"] and key != "id" else items


def _tidy_value(key: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):  # From a workflow that imports this one.
        value = os.fspath(value)
    if key in ("models", "targets"):
        entry = {"source": value} if key == "models" and isinstance(value, str) else value
        if not isinstance(entry, Mapping):
            return entry
        return tidy({k: v for k, v in entry.items() if v is not None}, ENTRY_LIST_KEYS)
    if key == "dimensions" and isinstance(value, Mapping):
        return {str(name): _tidy_value("batches", size) for name, size in value.items()}
    if type(value) is datetime.date:  # Unlike a number, it can have been written only one way.
        return str(value)
    if key in FLAG_KEYS and value in (0, 1):
        return bool(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return _tidy_text(key, value) if isinstance(value, str) else value


def _tidy_text(key: str, text: str) -> Any:
    text = text.strip().lower() if key in WORD_KEYS else text.strip()
    if key in NUMBER_KEYS and re.fullmatch(r"-?(\d{1,30}(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?", text):
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    if key in FLAG_KEYS:
        return FLAG_WORDS.get(text.lower(), text)
    return MATH_ALIASES.get(text, text) if key in MATH_KEYS else text
