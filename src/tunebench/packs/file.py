"""A pack's bytes: a header of fixed length, the data, and the index that says what the data is."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from tunebench.errors import ConfigError, FormatVersionError, SourceMissingError, WeightsFileError
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.ir.precision import Array
from tunebench.packs import SUFFIX

FORMAT_VERSION = 1
MAGIC = b"tunebench pack\n"
HEADER_BYTES = 512
HASHED_AT_ONCE = 1 << 20
"""Few enough bytes to be hashed while they are still in the processor's cache."""


class Span(NamedTuple):
    """A place in the data."""

    offset: int
    nbytes: int


@dataclass(frozen=True)
class _Section:
    nbytes: int
    sha256: str


@dataclass(frozen=True)
class _Header:
    format_version: int
    data: _Section
    index: _Section

    def encoded(self) -> bytes:
        return (MAGIC + msgspec.json.encode(self)).ljust(HEADER_BYTES - 1) + b"\n"


class PackWriter:
    """Writes the data as it comes, so that no more than one weight is in memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash = file, hashlib.sha256()
        file.write(bytes(HEADER_BYTES))

    def add(self, content: bytes | memoryview) -> Span:
        offset = self._file.tell() - HEADER_BYTES
        self._hash.update(content)
        return Span(offset, self._file.write(content))

    def finish(self, index: bytes) -> None:
        data = _Section(self._file.tell() - HEADER_BYTES, self._hash.hexdigest())
        self._file.write(index)
        self._file.seek(0)
        listing = _Section(len(index), hashlib.sha256(index).hexdigest())
        self._file.write(_Header(FORMAT_VERSION, data, listing).encoded())


class PackFile:
    """An open pack, every byte of which has been checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
                raise self.unusable("is not a regular file")
            self._file = OpenFile(path)
        except OSError as error:
            raise SourceMissingError(
                f"Cannot read the pack {path}: {error.strerror}. Check the path."
            ) from error
        header = self._header()
        data, index = Span(0, header.data.nbytes), Span(header.data.nbytes, header.index.nbytes)
        if (size := self._file.size) != (whole := HEADER_BYTES + data.nbytes + index.nbytes):
            fault = "is cut short" if size < whole else "is damaged"
            raise self.unusable(f"{fault}: it has {size:,} bytes, and should have {whole:,}")
        for name, span, section in (("index", index, header.index), ("data", data, header.data)):
            if self._sha256(span) != section.sha256:
                raise self.unusable(f"is damaged: its {name} does not match its checksum")
        self.index = self.read(index).tobytes()

    def read(self, span: Span) -> Array:
        return self._file.read(HEADER_BYTES + span.offset, span.nbytes)

    def unusable(self, fault: str) -> WeightsFileError:
        return WeightsFileError(f"{self.path} {fault}. Copy it again, or run `tunebench pack`.")

    def _header(self) -> _Header:
        content = self._file.read(0, min(HEADER_BYTES, self._file.size)).tobytes()
        if not MAGIC.startswith(content[: len(MAGIC)]):
            raise self.unusable("is not a pack, or is damaged: it does not start as one")
        if len(content) < HEADER_BYTES:
            raise self.unusable(f"is cut short: it has only {len(content)} bytes")
        try:
            fields = msgspec.json.decode(content[len(MAGIC) :], type=dict)
            version = fields.get("format_version")
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise FormatVersionError(self.path, version, FORMAT_VERSION)
            header = msgspec.convert(fields, _Header)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise self.unusable(f"is damaged: its header cannot be read ({error})") from error
        least = min(header.format_version - 1, header.data.nbytes, header.index.nbytes)
        if header.encoded() != content or least < 0:
            raise self.unusable("is damaged: its header is not as it was written")
        return header

    def _sha256(self, span: Span) -> str:
        state, end = hashlib.sha256(), span.offset + span.nbytes
        for offset in range(span.offset, end, HASHED_AT_ONCE):
            state.update(self.read(Span(offset, min(HASHED_AT_ONCE, end - offset))).data)
        return state.hexdigest()


def check_output(path: Path) -> None:
    """Only an earlier pack, whole or not, is replaced."""
    if path.suffix != SUFFIX:
        raise ConfigError(f"Cannot pack into {path}. End its name in {SUFFIX}, as `load` expects.")
    try:
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                if MAGIC.startswith(file.read(len(MAGIC))):
                    return
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. Choose another output."
        ) from error
    raise ConfigError(
        f"{path} exists and is not a pack, so it will not be replaced. Choose another output, or "
        "move it away."
    )
