"""Lists the tensors of a safetensors file, or of the shards that an index names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from tunebench.errors import SourceMissingError, WeightsFileError
from tunebench.frontends.sources.companions import inside, read_json_object, read_shard_index
from tunebench.frontends.sources.formats import INDEX, check_weights_file, suffix_of
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array, numpy_type


class StoredTensor(NamedTuple):
    kind: str
    shape: Shape
    file: Path
    key: str

    def read(self) -> Array:
        if self.kind == "BF16":
            numpy_type("bfloat16")  # Teaches NumPy, and so safetensors, the type.
        with _opened(self.file) as file:
            values: Array = file.get_tensor(self.key)
        return values


Tensors = dict[str, StoredTensor]


def stored_tensors(path: Path) -> Tensors:
    if suffix_of(path.name) == INDEX:
        tensors, notes = _in_shards(path)
    else:
        tensors, notes = _in_file(path)
    # Of tied tensors one is saved, and the metadata maps the other names to it.
    tied = {k: tensors[v] for k, v in notes.items() if isinstance(v, str) and v in tensors}
    return tied | tensors


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise WeightsFileError(
            f"{path} is not safetensors, or is cut short ({error}). Fetch or export it again."
        ) from error


def _in_file(path: Path) -> tuple[Tensors, Mapping[str, Any]]:
    check_weights_file(path, "safetensors")
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        tensors = {
            name: StoredTensor(each.get_dtype(), tuple(each.get_shape()), path, name)
            for name, each in slices.items()
        }
        return tensors, file.metadata() or {}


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
