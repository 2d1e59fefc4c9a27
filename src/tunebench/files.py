"""Atomic writes, the checksummed cache, and the folders that tunebench uses."""

import hashlib
import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import platformdirs

from tunebench.errors import StorageError


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a file that then replaces `path` in one step. On a failure the earlier file stands."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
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


def can_write_in(folder: Path) -> bool:
    """Whether this absolute folder is writable, or could be made."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)  # noqa: PTH112


def _cache_roots() -> list[Path]:
    """TUNEBENCH_CACHE if it is set, and then the user's own cache folder."""
    chosen = os.environ.get("TUNEBENCH_CACHE")
    roots = [expand_user(chosen).absolute()] if chosen else []
    with suppress(RuntimeError):  # A user may have no home.
        roots.append(platformdirs.user_cache_path("tunebench"))
    return [root for root in roots if root.is_absolute()]


def _make_private(folder: Path, mode: int) -> bool:
    """Makes the folder if need be. False unless this user, and no other, can write in it."""
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        owners, status = {folder.lstat().st_uid, folder.stat().st_uid}, folder.stat()
    except OSError:
        return False
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return owners == {os.geteuid()} and not others_write and os.access(folder, os.W_OK)


def cache_folder() -> Path:
    """Holds compiled kernels, reference outputs and logs. It is safe to delete.

    Whoever writes here chooses the code that runs on the GPU and what counts as correct, so users
    who share a cache each get a folder of their own in it.
    """
    user = f"user-{os.geteuid()}"
    for root in _cache_roots():
        for folder, mode in ((root, 0o755), (root / user, 0o700)):
            if _make_private(folder, mode):
                return folder
    with suppress(OSError):
        if _make_private(folder := Path(tempfile.gettempdir(), f"tunebench-{user}"), 0o700):
            return folder
    raise StorageError("No folder can hold the cache. Set TUNEBENCH_CACHE to one that you own.")


def _checksum(name: str, content: bytes) -> bytes:
    return digest([name.encode(), content]).encode()


def read_cached(name: str) -> bytes | None:
    """None unless the checksum matches and the owner is this user, or root as in an image."""
    folders = _cache_roots()[:1]
    with suppress(StorageError):
        folders.insert(0, cache_folder())
    for folder in folders:
        with suppress(OSError):
            if (folder / name).lstat().st_uid in (os.geteuid(), 0):
                content, _, checksum = (folder / name).read_bytes().rpartition(b"\n")
                if checksum == _checksum(name, content):
                    return content
    return None


def write_cached(name: str, content: bytes) -> None:
    with suppress(StorageError):  # The cache only saves time.
        write_atomically(cache_folder() / name, b"\n".join((content, _checksum(name, content))))


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """`name` is a path within the cache, and must change with all that decides the content."""
    if (content := read_cached(name)) is None:
        write_cached(name, content := make())
    return content


def user_plan_folder() -> Path:
    """Where `load` looks when it is given no plan."""
    try:
        folder = platformdirs.user_config_path("tunebench") / "plans"
        with suppress(FileNotFoundError, NotADirectoryError):
            folder.stat()
    except (RuntimeError, PermissionError):  # There is no home, or it is another user's.
        return Path("/nonexistent")
    return folder


def workflow_folder() -> Path:
    """The folder that holds the Snakefile: inside the wheel, or the checkout's root."""
    package = Path(__file__).parent
    bundled = package / "bundled"
    return bundled if bundled.is_dir() else package.parents[1]
