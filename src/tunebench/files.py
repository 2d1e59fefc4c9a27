"""Files that readers never see half written, and where the shared ones live."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

import msgspec
import platformdirs

from tunebench.errors import StorageError


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step. On any failure the earlier file stands."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if blocker := next((each for each in path.parents if os.path.isfile(each)), None):  # noqa: PTH113
            raise StorageError(
                f"Cannot write {path}: {blocker} is a file. Choose another folder."
            ) from error
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact; "
            "free some space or choose another folder, and run again."
        ) from error


def write_json(path: Path, value: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def digest(parts: Iterable[bytes | memoryview]) -> str:
    """A short content hash."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
        state.update(b"\0")
    return state.hexdigest()[:16]


def expand_user(path: str | os.PathLike[str]) -> Path:
    """An unknown `~user` stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """Holds compiled kernels, reference outputs and logs. It is safe to share or delete."""
    chosen = os.environ.get("TUNEBENCH_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("tunebench")


def user_plan_folder() -> Path:
    """Where `load` looks when it is given no plan."""
    return platformdirs.user_config_path("tunebench") / "plans"


def workflow_folder() -> Path:
    """The folder that holds the Snakefile: inside the wheel, or the checkout's root."""
    package = Path(__file__).parent
    bundled = package / "bundled"
    return bundled if bundled.is_dir() else package.parents[1]
