"""A folder that holds one export, and a checksum that says which."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tunebench.errors import FormatVersionError, SourceError, StorageError
from tunebench.files import write_atomically
from tunebench.frontends.onnx.reading import OnnxFile

MODEL, CHECKSUM, LOCK = "model.onnx", "tunebench-export.txt", ".lock"


def _current(folder: Path, identity: str) -> OnnxFile | None:
    with suppress(OSError, SourceError, FormatVersionError):
        stored, _, checksum = (folder / CHECKSUM).read_bytes().partition(b" ")
        file = OnnxFile(folder / MODEL) if stored == identity.encode() else None
        if file and checksum == file.identity.encode():
            return file
    return None


def exported_file(folder: Path, identity: str, write: Callable[[Path], None]) -> OnnxFile:
    """The export with this identity. One that is absent, outdated or damaged is written again."""
    if file := _current(folder, identity):
        return file
    if any(folder.glob(f"{MODEL}*")) and not (folder / CHECKSUM).exists():
        raise StorageError(
            f"{folder} holds a {MODEL} that tunebench did not write. Move it, or pass another `id`."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK), tempfile.TemporaryDirectory(dir=folder, prefix=".") as work:
            if file := _current(folder, identity):  # Another process was first.
                return file
            write(Path(work, MODEL))
            checksum = OnnxFile(Path(work, MODEL)).identity
            write_atomically(folder / CHECKSUM, f"{identity} {checksum}".encode())
            for part in Path(work).iterdir():
                part.replace(folder / part.name)
            return OnnxFile(folder / MODEL)
    except OSError as error:
        raise StorageError(
            f"Cannot write the export in {folder}: {error.strerror}. Free some space, or choose "
            "another folder."
        ) from error
