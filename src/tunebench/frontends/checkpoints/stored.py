"""Lists the tensors of a safetensors file, or of the shards that an index names."""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from tunebench.errors import SourceMissingError, TensorTypeError, WeightsFileError
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.frontends.sources.companions import inside, read_json_object, read_shard_index
from tunebench.frontends.sources.formats import INDEX, check_weights_file, suffix_of
from tunebench.ir.half_rows import HalfRows
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array, ElementType

FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}
HALF_TYPES: dict[str, ElementType] = {"F16": "float16", "BF16": "bfloat16"}
BUFFER_TYPES = {"I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}


class StoredTensor(NamedTuple):
    kind: str
    shape: Shape
    file: OpenFile
    key: str
    offset: int

    def _as_stored(self, first: int, count: int) -> Array:
        stored, shape = np.dtype(FLOAT_TYPES[self.kind]), (count, *self.shape[1:])
        row_bytes = prod(shape[1:]) * stored.itemsize
        content = self.file.read(self.offset + first * row_bytes, count * row_bytes)
        return content.view(stored).reshape(shape)

    def _widened(self, values: Array) -> Array:
        if self.kind == "BF16":  # The upper half of a float32.
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    def read(self) -> Array:
        """As float32."""
        return self._widened(self._as_stored(0, self.shape[0]))

    def read_any(self) -> Array:
        """A scalar, or a buffer of integers, too."""
        if self.kind in FLOAT_TYPES:
            return self._replace(shape=(prod(self.shape),)).read().reshape(self.shape)
        if self.kind not in BUFFER_TYPES:
            raise TensorTypeError(
                f"{self.file.path}: tensor {self.key} has type {self.kind}. Export the model "
                "without quantisation."
            )
        stored = np.dtype(BUFFER_TYPES[self.kind])
        content = self.file.read(self.offset, prod(self.shape) * stored.itemsize)
        return content.view(stored).reshape(self.shape)

    def _stored_rows(self, rows: Array) -> Array:
        """Each run of neighbours is one read."""
        distinct, places = np.unique(np.arange(self.shape[0])[rows], return_inverse=True)
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
        parts = [self._as_stored(int(run[0]), len(run)) for run in runs]
        found: Array = np.concatenate(parts) if parts[1:] else parts[0]
        return found if np.array_equal(distinct, rows) else found[places]

    def read_rows(self, rows: Array) -> Array:
        return self._widened(self._stored_rows(rows))

    def half_rows(self) -> HalfRows | None:
        """Of a matrix in 16 bits."""
        if self.kind not in HALF_TYPES or len(self.shape) != 2:
            return None

        def bits(rows: Array) -> Array:
            return self._stored_rows(rows).view("<u2")

        return HalfRows(HALF_TYPES[self.kind], self.shape[1], np.arange(self.shape[0]), bits)


Tensors = dict[str, StoredTensor]


def stored_tensors(path: Path) -> Tensors:
    tensors, notes = _in_shards(path) if suffix_of(path.name) == INDEX else _in_file(path)
    # Of tied tensors one is saved, and the metadata maps the other names to it.
    tied = {k: tensors[v] for k, v in notes.items() if isinstance(v, str) and v in tensors}
    return tied | tensors


def _in_file(path: Path) -> tuple[Tensors, Mapping[str, Any]]:
    check_weights_file(path, "safetensors")
    try:
        file = OpenFile(path)
        with safe_open(path, "numpy"):  # It checks the header, but does not tell the offsets.
            length = int.from_bytes(file.read(0, 8).tobytes(), "little")
            header = json.loads(file.read(8, length).tobytes())
    except (SafetensorError, OSError, ValueError) as error:
        raise WeightsFileError(
            f"{path} is not safetensors, or is cut short ({error}). Fetch or export it again."
        ) from error
    notes, start = header.pop("__metadata__", None) or {}, 8 + length
    return {
        name: StoredTensor(x["dtype"], tuple(x["shape"]), file, name, start + x["data_offsets"][0])
        for name, x in sorted(header.items())
    }, notes


def _in_shards(index: Path) -> tuple[Tensors, Mapping[str, Any]]:
    homes = read_shard_index(index)
    shards = {name: inside(index.parent, name, index) for name in sorted(set(homes.values()))}
    if absent := [name for name, path in shards.items() if not path.exists()]:
        raise SourceMissingError(
            f"{index} names {len(shards)} shards, and lacks {', '.join(absent[:8])}. "
            "Finish the download, or copy the whole folder."
        )
    metadata = read_json_object(index).get("metadata")
    contents, notes = {}, metadata if isinstance(metadata, dict) else {}
    for name, path in shards.items():
        contents[name], own_notes = _in_file(path)
        notes |= own_notes
    for tensor, name in homes.items():
        if tensor not in contents[name]:
            raise WeightsFileError(
                f"{index} puts tensor {tensor} in {name}, which does not hold it. The files are "
                "from different saves; fetch or export them all again."
            )
    return {tensor: contents[name][tensor] for tensor, name in homes.items()}, notes
