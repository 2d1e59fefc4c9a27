"""The files that go with a weights file: its configs, its shards or its external data."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from tunebench.errors import SourceError, WeightsFileError
from tunebench.frontends.sources.formats import INDEX, check_weights_file, source_format, suffix_of
from tunebench.limits import HEADER_BYTES

if TYPE_CHECKING:
    import onnx

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NEIGHBOURS = CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS
GGUF_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_MOST_LINKS = 40


def inside(folder: Path, name: str, named_by: Path | None = None) -> Path:
    """The file that a shard index or an ONNX tensor calls `name`. It need not exist.

    A link may lead into the Hub's cache, or to where the file `named_by` really lies.
    """
    parts = PureWindowsPath(name)  # Which knows both separators, and drives.
    subject = f"{named_by or folder} names the file {name!r}"
    if not parts.parts or parts.anchor or ".." in parts.parts or not name.isprintable():
        raise WeightsFileError(
            f"{subject}, which is not inside the model's folder. Put it there, and name it by a "
            "relative path."
        )
    path = folder.joinpath(*parts.parts)
    target, homes = _real(path), [_real(folder), *([_real(named_by).parent] if named_by else [])]
    if not (any(map(target.is_relative_to, homes)) or _in_hub_cache(target, homes[0])):
        raise WeightsFileError(
            f"{subject}, a link to {target}, which is not inside the model's folder. Copy it there."
        )
    return path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, it never raises on a loop of links.


def _in_hub_cache(target: Path, folder: Path) -> bool:
    """Blobs belong to one repository, or are shared by all those in a cache."""
    if any(parent.name.startswith("models--") for parent in target.parents):
        return True
    caches = [parent.parent for parent in folder.parents if parent.name.startswith("models--")]
    return any(target.is_relative_to(cache / "blobs") for cache in caches)


def beside(path: Path, name: str) -> Path:
    """The file `name` next to `path`, or else next to a file that `path` is a link to."""
    link = path
    for _ in range(_MOST_LINKS):
        if link.with_name(name).exists():
            return link.with_name(name)
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return path.with_name(name)


def read_json(path: Path) -> Any:
    check_weights_file(path)
    HEADER_BYTES.check(path.stat().st_size, str(path))
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"Cannot read {path}: {error}. Fetch it again.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise SourceError(f"{path} is not a JSON object. Fetch it again.")
    return content


def read_shard_index(path: Path) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    files = read_json_object(path).get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(f, str) for f in files.values())):
        raise WeightsFileError(
            f"{path} has no weight_map from tensors to files. Fetch or export it again."
        )
    return files


def parts_of(path: Path) -> list[Path]:
    """The other files that hold weights of this model, whether or not they exist."""
    if suffix_of(path.name) == INDEX:
        names = set(read_shard_index(path).values())
    elif split := GGUF_PART.fullmatch(path.name):
        stem, _, count, suffix = split.groups()
        names = {f"{stem}-{n + 1:05}-of-{count}{suffix}" for n in range(int(count))} - {path.name}
    else:
        return onnx_parts(read_onnx(path), path) if source_format(path) == "onnx" else []
    return [inside(path.parent, name, path) for name in sorted(names)]


def read_onnx(path: Path) -> "onnx.ModelProto":
    """Without its external data."""
    import onnx

    check_weights_file(path, "onnx")
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:  # Protobuf's implementations raise errors of different kinds.
        raise WeightsFileError(
            f"{path} is not ONNX, or is cut short ({error}). Fetch or export it again."
        ) from error


def external_tensors(message: Any) -> Iterator["onnx.TensorProto"]:
    """Those kept in other files, among initializers, attributes, subgraphs or functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from [message] * (message.data_location == message.EXTERNAL)
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from external_tensors(child)


def onnx_parts(model: "onnx.ModelProto", path: Path) -> list[Path]:
    """The files of external data that the model at `path` names."""
    entries = (each for tensor in external_tensors(model) for each in tensor.external_data)
    names = {str(each.value) for each in entries if each.key == "location"}
    return [inside(path.parent, name, path) for name in sorted(names)]
