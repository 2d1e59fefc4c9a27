"""What a GGUF file's header says of its model.

Measured on 128k tokens and 280k merges: this takes 0.3 s, and `gguf.GGUFReader` 14 s and 570 MB.
"""

import mmap
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from tunebench.errors import SourceError, WeightsFileError
from tunebench.files import digest
from tunebench.frontends.sources.companions import parts_of
from tunebench.frontends.sources.formats import check_weights_file

MAGIC, VERSIONS = b"GGUF", (2, 3)
STRING, ARRAY = 8, 9
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""The `struct` code of each type of value."""
FLOATS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
USUAL_ALIGNMENT, TAIL_BYTES = 32, 1 << 16
SIZES = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
"""Each with its name in a config.json."""


class GgufTensor(NamedTuple):
    shape: tuple[int, ...]
    """With the innermost axis first."""
    kind: int
    offset: int
    path: Path


@dataclass
class _Cursor:
    content: mmap.mmap
    place: int = 0

    def number(self, code: str) -> Any:
        (value,) = struct.unpack_from(f"<{code}", self.content, self.place)
        self.place += struct.calcsize(code)
        return value

    def text(self) -> str:
        length = self.number("Q")
        self.place += length
        return self.content[self.place - length : self.place].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self.text() if kind == STRING else self.number(NUMBERS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind not in NUMBERS:
            return tuple(self.value(kind) for _ in range(count))
        self.place += (nbytes := count * struct.calcsize(NUMBERS[kind]))
        return struct.unpack_from(f"<{count}{NUMBERS[kind]}", self.content, self.place - nbytes)

    def tensor(self, path: Path) -> GgufTensor:
        shape = tuple(self.number("Q") for _ in range(self.number("I")))
        return GgufTensor(shape, self.number("I"), self.number("Q"), path)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]
    nbytes: int
    identity: str
    """A hash of the header and the last weights. The whole would take minutes on a large file."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    @property
    def structure(self) -> str:
        return digest(
            f"{name} {each.shape}".encode() for name, each in sorted(self.tensors.items())
        )

    @property
    def precision(self) -> str:
        """A math, where no matrix is quantised, and else llama.cpp's name, such as `q4_k_m`."""
        from gguf import LlamaFileType

        held: Counter[str] = Counter()
        for each in (each for each in self.tensors.values() if len(each.shape) > 1):
            held[type_name(each.kind).lower()] += prod(each.shape)
        if not (quantised := [name for name, _ in held.most_common() if name not in FLOATS]):
            return next((FLOATS[name] for name in ("bf16", "f16") if name in held), "fp32")
        mixes = {kind.value: kind.name.lower().partition("_")[2] for kind in LlamaFileType}
        declared = mixes.get(self.metadata.get("general.file_type", -1))
        return declared if declared and declared not in FLOATS else quantised[0]

    def check_twin_of(self, origin: str, config: Mapping[str, Any]) -> None:
        """Refuse to stand for a model of other sizes, since a gap to it would mean nothing."""
        sizes = {key: self.metadata.get(f"{self.architecture}.{n}") for n, key in SIZES.items()}
        if words := self.tensors.get("token_embd.weight"):
            sizes["vocab_size"] = words.shape[-1]
        for key, size in sizes.items():
            if isinstance(size, int) and config.get(key, size) != size:
                raise SourceError(
                    f"{self.path} is no twin of {origin}: its {key} is {size}, not {config[key]}. "
                    "Name the right file, or list this one as a model of its own."
                )


@cache
def _types() -> dict[int, tuple[str, int, int]]:
    """The name of each, and the values and bytes of its blocks."""
    from gguf import GGML_QUANT_SIZES

    return {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}


def type_name(kind: int) -> str:
    return _types()[kind][0] if kind in _types() else f"type{kind}"


def _end_of(name: str, tensor: GgufTensor) -> int:
    kind, values, nbytes = _types().get(tensor.kind, ("", 1, 0))
    if prod(tensor.shape[:1]) % values:
        raise ValueError(f"the rows of {name} are not whole blocks of {kind}")
    return tensor.offset + prod(tensor.shape) // values * nbytes


def _parse(path: Path, content: mmap.mmap) -> GgufFile:
    cursor = _Cursor(content, len(MAGIC))
    if (version := cursor.number("I")) not in VERSIONS:
        if int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS:
            raise WeightsFileError(
                f"{path} is a big-endian GGUF file, made for machines such as IBM Z. Download the "
                "little-endian one, or convert the model again without --bigendian."
            )
        raise ValueError(f"its version is {version}")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    tensors = {cursor.text(): cursor.tensor(path) for _ in range(tensor_count)}
    start = cursor.place + -cursor.place % (metadata.get("general.alignment") or USUAL_ALIGNMENT)
    tensors = {name: x._replace(offset=start + x.offset) for name, x in tensors.items()}
    if (needed := max((_end_of(*each) for each in tensors.items()), default=0)) > len(content):
        raise ValueError(f"it is cut short, at {len(content):,} of {needed:,} bytes")
    identity = digest([content[: cursor.place], content[-TAIL_BYTES:]])
    return GgufFile(path, metadata, tensors, len(content), identity)


def _read_part(path: Path) -> GgufFile:
    check_weights_file(path, "gguf")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as held:
            return _parse(path, held)
    except OSError as error:
        raise WeightsFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, struct.error, KeyError, TypeError, OverflowError, RecursionError) as error:
        cause = error if type(error) is ValueError else "its header is cut short or damaged"
        raise WeightsFileError(
            f"{path} is not a whole GGUF file: {cause}. Download or convert it again."
        ) from error


def read_gguf(path: Path) -> GgufFile:
    """Of a split model, `path` is the first part."""
    parts = [_read_part(each) for each in (path, *parts_of(path))]
    return GgufFile(
        parts[0].path,
        parts[0].metadata,
        {name: tensor for part in parts for name, tensor in part.tensors.items()},
        sum(part.nbytes for part in parts),
        digest(part.identity.encode() for part in parts),
    )
