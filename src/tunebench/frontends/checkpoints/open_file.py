"""A weights file that is read piece by piece, for as long as its model lives."""

import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tunebench.errors import WeightsFileError
from tunebench.ir.precision import Array

CHUNK_BYTES = 1 << 24
SETTLED_S = 2
"""A file system's clock may tick this seldom, and so miss a second write to a younger file."""


class OpenFile:
    """Gives the bytes that the file had when it was opened, or an error.

    It holds a descriptor, so the file may be deleted or replaced by another. It is not mapped,
    since a mapped file that is cut short kills the process.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size, self._modified = self._status()

    def _status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    @property
    def stamp(self) -> str | None:
        """Changes whenever the content does. None for a file that was just written."""
        now = os.fstat(self._descriptor)
        if time.time() < now.st_ctime + SETTLED_S or self._status() != (self.size, self._modified):
            return None
        return f"{self.path.resolve()} {now.st_ino} {self.size} {self._modified} {now.st_ctime_ns}"

    def read(self, offset: int, nbytes: int) -> Array:
        content, done = np.empty(nbytes, np.uint8), 0
        try:
            while count := os.preadv(self._descriptor, [content[done:].data], offset + done):
                done += count
            # A write changes the time before the bytes, so this comes after the read.
            unchanged = done == nbytes and self._status() == (self.size, self._modified)
        except OSError as error:
            raise WeightsFileError(f"{self.path} cannot be read ({error}).") from error
        if not unchanged:
            raise WeightsFileError(
                f"{self.path} was written to after the model was opened. Load the model again. To "
                "update weights that are in use, save them to a new file and rename that."
            )
        return content

    def chunks(self) -> Iterator[memoryview]:
        for offset in range(0, self.size, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, self.size - offset)).data
