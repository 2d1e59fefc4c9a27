"""Named tensors, handed out only after their type, shape and values are checked."""

import json
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from math import prod, sqrt
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from tunebench.errors import (
    NonFiniteError,
    SourceError,
    TensorMissingError,
    TensorShapeError,
    TensorTypeError,
    UnknownArchitectureError,
    WeightsFileError,
)
from tunebench.files import digest
from tunebench.graph.ops import Shape
from tunebench.graph.precision import Array, numpy_type
from tunebench.models.formats import check_weights_file

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
Setting = TypeVar("Setting", int, float, str, bool)


class Checkpoint:
    """The tensors of a safetensors file, and the config.json beside it."""

    seeded = False

    def __init__(
        self, origin: str, config: Mapping[str, Any], index: Mapping[str, tuple[str, Shape]]
    ) -> None:
        self.origin, self.config, self._index = origin, config, index
        self._checked: dict[str, Array] = {}

    @property
    def names(self) -> Iterable[str]:
        return self._index.keys()

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def shape(self, name: str, rank: int) -> Shape:
        """The stored shape, for architectures that read their sizes off the tensors."""
        shape = self._entry(name)[1]
        if len(shape) != rank or 0 in shape:
            raise self._wrong_shape(name, f"{rank} axes, none empty")
        return shape

    def take(self, name: str, *shape: int) -> Array:
        kind, stored = self._entry(name)
        if kind not in FLOAT_TYPES:
            raise TensorTypeError(
                f"{self.origin}: tensor {name} has type {kind}, expected one of "
                f"{', '.join(FLOAT_TYPES)}. Export the model without quantisation."
            )
        if stored != shape:
            raise self._wrong_shape(name, str(list(shape)))
        if name not in self._checked:
            if kind == "BF16":
                numpy_type("bfloat16")  # Teaches NumPy, and so safetensors, the type.
            with safe_open(self.origin, "numpy") as file, np.errstate(over="ignore"):
                values = file.get_tensor(name).astype(np.float32, copy=False)
            self._checked[name] = self.finite(name, values)
        return self._checked[name]

    def finite(self, name: str, values: Array) -> Array:
        if not np.isfinite(values).all():
            index = tuple(int(i) for i in np.argwhere(~np.isfinite(values))[0])
            raise NonFiniteError(
                f"{self.origin}: tensor {name} holds {values[index]} at index {list(index)}, "
                "which is not finite. The checkpoint is damaged; fetch or export it again."
            )
        return values

    def setting(self, key: str, kind: type[Setting], default: Setting | None = None) -> Setting:
        value = self.config.get(key, default)
        if not isinstance(value, kind) or (kind is int and default is None and value == 0):
            raise SourceError(
                f"The config.json of {self.origin} needs {key} of type {kind.__name__}, and has "
                f"{value!r}. Use the file that was published with the weights."
            )
        return value

    def require(self, key: str, implemented: object) -> None:
        """Refuse a config that asks for something other than the implemented value."""
        if self.config.get(key, implemented) != implemented:
            raise self.unimplemented(f"{key}: {self.config[key]!r}")

    def unimplemented(self, feature: str) -> UnknownArchitectureError:
        return UnknownArchitectureError(
            f"{self.origin} uses {feature}, which is not implemented. docs/models.md lists what is."
        )

    @cached_property
    def identity(self) -> str:
        """A hash of the weights."""
        with Path(self.origin).open("rb") as file:
            return digest(iter(lambda: file.read(1 << 24), b""))

    def _entry(self, name: str) -> tuple[str, Shape]:
        if name not in self._index:
            raise TensorMissingError(
                f"{self.origin}: tensor {name} is missing. Check that the file is a whole model."
            )
        return self._index[name]

    def _wrong_shape(self, name: str, expected: str) -> TensorShapeError:
        return TensorShapeError(
            f"{self.origin}: tensor {name} has shape {list(self._index[name][1])}, expected "
            f"{expected}. Check that the weights belong to this architecture."
        )


class SeededCheckpoint(Checkpoint):
    """Makes up whatever tensor it is asked for, scaled so that activations stay near one."""

    seeded = True

    def __init__(self, origin: str, config: Mapping[str, Any]) -> None:
        super().__init__(origin, config, {})

    def take(self, name: str, *shape: int) -> Array:
        if name not in self._checked:
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            values = rng.random(shape, np.float32) * 2 - 1
            if len(shape) > 1:
                values *= sqrt(3 / prod(shape[1:]))
            elif name.endswith(("weight", "running_var")):
                values = 1 + 0.25 * values
            else:
                values *= 0.15
            self._checked[name] = values
        return self._checked[name]

    @cached_property
    def identity(self) -> str:
        return "seeded"


def read_checkpoint(path: Path) -> Checkpoint:
    check_weights_file(path, "safetensors")
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            index = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise WeightsFileError(
            f"{path} is not safetensors, or is cut short ({error}). Fetch or export it again."
        ) from error
    return Checkpoint(str(path), _read_config(path.with_name("config.json")), index)


def _read_config(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SourceError(f"Cannot read {path}: {error}. Fetch it again.") from error
    if not isinstance(config, dict):
        raise SourceError(f"{path} is not a JSON object. Fetch it again.")
    return config
