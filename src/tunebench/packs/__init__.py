"""The pack: one file that holds a model, its plans and its kernels."""

from pathlib import Path

SUFFIX = ".tunebench"


def is_pack(source: str) -> bool:
    return Path(source).suffix == SUFFIX and "://" not in source and not Path(source).is_dir()
