"""Tells weights files apart, and names what people are left with in their place."""

import json
from pathlib import Path
from typing import Literal

from tunebench.errors import SourceMissingError, WeightsFileError
from tunebench.limits import GRAPH_BYTES, HEADER_BYTES

Format = Literal["safetensors", "onnx", "gguf"]
INDEX = ".safetensors.index.json"
SUFFIXES: dict[str, Format] = {
    INDEX: "safetensors",
    ".safetensors": "safetensors",
    ".onnx": "onnx",
    ".gguf": "gguf",
}
"""In the order of preference."""
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".pth.tar", ".bin.index.json")
PICKLE_ADVICE = (
    "a PyTorch pickle, which can run code when it is read. If you trust it, load it in PyTorch, "
    "and save it with safetensors.torch.save_model or export it to ONNX"
)
_CONFIGS = (".yaml", ".yml", ".json")
_TITLES = {"safetensors": "safetensors", "onnx": "ONNX", "gguf": "GGUF"}
_AGAIN = "Fetch or export it again"
_WEB_PAGE = "a web page. Download the raw file, not the page that shows it"
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` in its repository",
    b"PK\x03\x04": f"a zip archive, which is usually {PICKLE_ADVICE}",
    **{bytes([0x80, protocol]): PICKLE_ADVICE for protocol in range(2, 6)},
    b"tunebench pack": "a pack, which only `tunebench.load` takes, with the suffix .tunebench",
    b"\x89HDF": "an HDF5 file, as Keras saves. Export the model to ONNX",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"<!doctype": _WEB_PAGE,
    b"<!DOCTYPE": _WEB_PAGE,
    b"<html": _WEB_PAGE,
}
_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header."""


def suffix_of(name: str) -> str | None:
    """Which of `SUFFIXES` a file's name ends in, in any letter case."""
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), None)


def source_format(path: Path) -> Format:
    """By the suffix. A file with none of ours, such as a blob of the Hub's cache, by its start."""
    if suffix := suffix_of(path.name):
        return SUFFIXES[suffix]
    return _format_by_start(_start(path)) or "safetensors"


def check_weights_file(path: Path, expected: Format | None = None) -> None:
    """Refuse what is plainly not the file that it should be, reading no more than a header.

    With no `expected` format the file is raw data, as ONNX's external data is. Whether that, or a
    GGUF file, is whole only its reader can tell.
    """
    start = _start(path)
    subject = f"{path} is not {_TITLES[expected] if expected else 'the real file'}"
    if not start:
        raise WeightsFileError(f"{subject}: it is empty. {_AGAIN}.")
    found = _format_by_start(start)
    if expected is None or found is None:
        for magic, what in _IMPOSTORS.items():
            # Raw data may start with any few bytes.
            if start.startswith(magic) and (expected or len(magic) > 4):
                raise WeightsFileError(f"{subject} but {what}.")
    if expected and found is None and path.name.lower().endswith(PICKLES):
        raise WeightsFileError(f"{subject}, and by its name is {PICKLE_ADVICE}.")
    if expected and found is None and path.name.lower().endswith(_CONFIGS):
        raise WeightsFileError(
            f"{subject}, and by its name is a config. Pass one of tunebench's with --config, and "
            "name a model by its folder or its weights."
        )
    if expected and found is None:
        raise WeightsFileError(f"{subject}, or is cut short. {_AGAIN}.")
    if expected and found and found != expected:
        raise WeightsFileError(f"{subject} but {_TITLES[found]}. Give it the suffix .{found}.")
    size = path.stat().st_size
    if expected == "onnx":
        GRAPH_BYTES.check(size, str(path))
    if expected == "safetensors" and size < (whole := _safetensors_bytes(path, start)):
        raise WeightsFileError(
            f"{path} is cut short: it has {size:,} bytes and needs {whole:,}. {_AGAIN}."
        )


def _start(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise WeightsFileError(f"{path} is not a regular file. Name the weights file.")
        with path.open("rb") as file:
            return file.read(32)
    except FileNotFoundError as error:
        raise SourceMissingError(f"{path} does not exist. {_AGAIN}.") from error
    except OSError as error:
        raise WeightsFileError(f"Cannot read {path}: {error.strerror}. Check the file.") from error


def _format_by_start(start: bytes) -> Format | None:
    if start.startswith(b"GGUF"):
        return "gguf"
    if start[_LENGTH_BYTES - 2 :].startswith(b"\0\0{"):
        return "safetensors"
    # Protobuf's tags of a model's first fields: the IR version, or else the producer or graph.
    return "onnx" if len(start) > _LENGTH_BYTES and start[0] in b"\x08\x12\x3a" else None


def _safetensors_bytes(path: Path, start: bytes) -> int:
    """The size that the header promises. A header that makes no sense is left to the reader."""
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    HEADER_BYTES.check(length, f"The header of {path}")
    with path.open("rb") as file:
        file.seek(_LENGTH_BYTES)
        header = file.read(length)
    try:
        entries = [entry for name, entry in json.loads(header).items() if name != "__metadata__"]
        data = max(int(entry["data_offsets"][1]) for entry in entries)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        data = 0
    return _LENGTH_BYTES + length + data
