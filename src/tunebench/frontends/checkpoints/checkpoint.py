"""Named tensors. Type and shape are checked as one is taken, and values when it is read."""

import re
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from math import inf, prod, sqrt
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tunebench.errors import (
    NonFiniteError,
    SourceError,
    TensorMissingError,
    TensorShapeError,
    TensorTypeError,
    UnknownArchitectureError,
)
from tunebench.files import cached, digest
from tunebench.frontends.checkpoints.accounting import (
    IN_EVERY_CONFIG,
    Implemented,
    custom_code,
    is_harmless,
    other_values,
)
from tunebench.frontends.checkpoints.adapter import NO_ADAPTER, Adapter, read_adapter
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.frontends.checkpoints.stored import FLOAT_TYPES, StoredTensor, stored_tensors
from tunebench.frontends.checkpoints.tensor_names import (
    by_plain_name,
    plain_name,
    plain_names,
    unwrapped,
)
from tunebench.frontends.sources.companions import CONFIG, beside, read_json_object
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.ir.weights import LazyArray
from tunebench.limits import TENSOR_ELEMENTS

TOKEN_TABLES = ("word_embeddings.weight", "embed_tokens.weight")
# The heads that may share a token table, and whether they do where the config does not say.
TIED_HEADS = {
    "cls.predictions.decoder.weight": True,
    "lm_head.decoder.weight": True,
    "lm_head.weight": False,
}
STAMPED_BYTES = 256 << 20
Setting = TypeVar("Setting", int, float, str, bool)


class Checkpoint:
    """The tensors of a safetensors file or its shards, and the config.json and adapter beside it.

    Tensors go by their plain names, so `module.` and the like matter neither in the file nor in
    what is asked for.
    """

    seeded = False
    has_companions = True
    """Whether the files beside it, such as generation_config.json, are its own."""
    with_head = True
    """False where the caller wants the last hidden state, whatever head was saved."""
    task_files: tuple[OpenFile, ...] = ()
    """Those that only the chosen task reads."""

    def __init__(
        self,
        origin: str,
        config: Mapping[str, Any],
        index: Mapping[str, StoredTensor],
        adapter: Adapter = NO_ADAPTER,
    ) -> None:
        self.origin, self.config, self._index, self.adapter = origin, config, index, adapter
        self._stored_as = by_plain_name(index)
        self._taken: set[str] = set()

    @property
    def names(self) -> Iterable[str]:
        return [*self._stored_as, *self.adapter.replacements]

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name)) or plain_name(name) in self.adapter.replacements

    def shape(self, name: str, rank: int) -> Shape:
        """The stored shape, for architectures that read their sizes off the tensors."""
        entry = self._entry(name)
        if len(entry.shape) != rank or 0 in entry.shape:
            raise self._wrong_shape(entry, f"{rank} axes, none empty")
        return entry.shape

    def take(self, name: str, *shape: int) -> LazyArray:
        """The tensor, with the adapter merged into it."""
        values = self._lazy(self._entry(name), shape)
        self._taken.add(plain_name(name))
        if not (update := self.adapter.updates.get(plain_name(name))):
            return values
        rows, *others = shape[::-1] if update.transposed else shape
        down = self._lazy(update.down, (update.rank, *others))
        up = self._lazy(update.up, (rows, update.rank, *[1] * len(others[1:])))
        merged = partial(update.merged, values, down, up)
        return LazyArray(shape, lambda: self.finite(f"{name} with its adapter", merged()))

    @property
    def parameters(self) -> int:
        return sum(prod(entry.shape) for entry in set(self._index.values()))

    def state_dict(self) -> dict[str, Array]:
        """Every tensor under upstream's name for it, with the adapter merged."""
        adapted = {*self.adapter.updates, *self.adapter.replacements}
        plain = plain_names(self._index)
        added = {n: x for n, x in self.adapter.replacements.items() if n not in self._stored_as}
        self.refuse(each.down.key for n, each in self.adapter.updates.items() if n not in self)

        def values(name: str, entry: StoredTensor) -> Array:
            if plain.get(name, name) in adapted:
                return np.array(self.take(plain.get(name, name), *entry.shape))
            return entry.read_any()

        return {unwrapped(n): values(n, entry) for n, entry in (added | dict(self._index)).items()}

    def _lazy(self, entry: StoredTensor, shape: Shape) -> LazyArray:
        if entry.kind not in FLOAT_TYPES:
            raise TensorTypeError(
                f"{self.origin}: tensor {entry.key} has type {entry.kind}, expected one of "
                f"{', '.join(FLOAT_TYPES)}. Export the model without quantisation."
            )
        if entry.shape != shape:
            raise self._wrong_shape(entry, str(list(shape)))
        TENSOR_ELEMENTS.check(prod(shape), f"{self.origin}: tensor {entry.key}")

        def read() -> Array:
            return self.finite(entry.key, entry.read())

        def read_rows(rows: Array) -> Array:
            values = entry.read_rows(rows)
            return values if np.isfinite(values).all() else read()[rows]  # Which names the place.

        return LazyArray(shape, read, read_rows, stored=entry.half_rows())

    def refuse_unread(self, unused: str) -> None:
        """Once a graph is built. `unused` is a pattern for what its architecture never reads."""
        read = {self._index[each] for name in self._taken for each in self._matches(name)}
        left = [(plain, self._index[name]) for name, plain in plain_names(self._index).items()]
        left = [(name, entry) for name, entry in left if entry not in read]
        adapted = {name: update.down for name, update in self.adapter.updates.items()}
        adapted |= self.adapter.replacements
        left += [(name, entry) for name, entry in adapted.items() if name not in self._taken]
        self.refuse(
            entry.key
            for name, entry in left
            if not re.fullmatch(unused, name)
            and not is_harmless(name, self._taken, prod(entry.shape) == 1, self.with_head)
        )

    def refuse(self, tensors: Iterable[str]) -> None:
        if unread := sorted(tensors):
            more = f" and {len(unread) - 1} more" if unread[1:] else ""
            raise SourceError(  # Upstream would drop them, so an export is no way round this.
                f"{self.origin} holds tensor {unread[0]}{more}, which the architecture has no "
                "place for. Merge low-rank pairs into their weights, remove what the model does "
                "not use, or export it to ONNX."
            )

    def finite(self, name: str, values: Array) -> Array:
        if not np.isfinite(values).all():
            index = tuple(int(i) for i in np.argwhere(~np.isfinite(values))[0])
            raise NonFiniteError(
                f"{self.origin}: tensor {name} holds {values[index]} at index {list(index)}, "
                "which is not finite. The checkpoint is damaged; fetch or export it again."
            )
        return values

    def setting(self, key: str, kind: type[Setting], default: Setting | None = None) -> Setting:
        if key not in self.config and default is None:
            raise self.unimplemented(f"its library's default for {key}")
        return self._checked(key, kind, self.config.get(key, default), default is None)

    def pair(self, key: str) -> tuple[int, int]:
        """A height and a width, which the config may give as one number."""
        if not (isinstance(sides := self.config.get(key), list) and len(sides) == 2):
            sides = [self.setting(key, int)] * 2
        height, width = (self._checked(key, int, side, required=True) for side in sides)
        return height, width

    def _checked(self, key: str, kind: type[Setting], value: Any, required: bool) -> Setting:
        if kind is float and type(value) is int and abs(value) < 1 << 53:
            value = float(value)  # JSON has one kind of number.
        least = 1 if kind is int and required else 0
        out_of_range = type(value) in (int, float) and not least <= value < inf
        if out_of_range or type(value) is not kind:
            wanted = f"finite and at least {least}" if out_of_range else f"of type {kind.__name__}"
            raise self.inconsistent(f"needs {key} to be {wanted}, and has {value!r}")
        return value

    def listed(self, key: str) -> list[str]:
        given = self.config.get(key) or []
        return [str(each) for each in (given if isinstance(given, list) else [given])]

    def require(self, implemented: Implemented, *lacking: str) -> None:
        """Refuse, in one message, what is `lacking` and what else the config asks for."""
        weights = {"transformers_weights": (Path(self.origin).name,)}
        others = other_values(self.config, {**implemented, **IN_EVERY_CONFIG, **weights})
        if features := [*others, *custom_code(self.config), *lacking]:
            raise self.unimplemented(" and ".join(features))

    def inconsistent(self, fault: str) -> SourceError:
        """For a config that upstream cannot run either."""
        return SourceError(
            f"The config.json of {self.origin} {fault}. Use the file that was published with the "
            "weights."
        )

    def unimplemented(self, feature: str) -> UnknownArchitectureError:
        """For a model that upstream can run. No fault of the files may have this class."""
        return UnknownArchitectureError(
            f"{self.origin} uses {feature}, which is not implemented. docs/models.md lists what is."
        )

    @property
    def _files(self) -> list[OpenFile]:
        files = sorted({entry.file for entry in self._index.values()}, key=lambda file: file.path)
        return [*files, *self.adapter.files, *self.task_files]

    @property
    def stamp(self) -> str | None:
        """Tells a large checkpoint's files from any others without reading them."""
        if sum(file.size for file in self._files) < STAMPED_BYTES:
            return None
        stamps = [file.stamp for file in self._files]
        return digest([ascii(stamps).encode()]) if all(stamps) else None

    @cached_property
    def identity(self) -> str:
        """A hash of the weights, the adapter and the task's own files."""

        def hashed() -> bytes:
            return digest(chunk for file in self._files for chunk in file.chunks()).encode()

        return (cached(f"weights/{stamp}", hashed) if (stamp := self.stamp) else hashed()).decode()

    def _matches(self, name: str) -> list[str]:
        name = plain_name(name)
        if name not in self._stored_as and name.endswith(TOKEN_TABLES):
            for head, usually in TIED_HEADS.items():
                if head in self._stored_as and self.config.get("tie_word_embeddings", usually):
                    return self._stored_as[head]
        if name not in self._stored_as and name == "lm_head.weight":
            tied = self.config.get("tie_word_embeddings")
            return self._stored_as.get("embed_tokens.weight", []) if tied else []
        return self._stored_as.get(name, [])

    def _entry(self, name: str) -> StoredTensor:
        if replacement := self.adapter.replacements.get(plain_name(name)):
            return replacement
        matches = self._matches(name)
        if not matches:
            raise TensorMissingError(
                f"{self.origin}: tensor {name} is missing. Check that the file is a whole model."
            )
        if len({self._index[each] for each in matches}) > 1:
            raise SourceError(
                f"{self.origin} holds both {matches[0]} and {matches[1]}, and either could be "
                f"{name}. Save one model to a file."
            )
        return self._index[matches[0]]

    def _wrong_shape(self, entry: StoredTensor, expected: str) -> TensorShapeError:
        return TensorShapeError(
            f"{self.origin}: tensor {entry.key} has shape {list(entry.shape)}, expected "
            f"{expected}. Check that the weights belong to this architecture."
        )


class SeededCheckpoint(Checkpoint):
    """Makes up whatever tensor it is asked for, scaled so that activations stay near one."""

    seeded = True

    def __init__(self, origin: str, config: Mapping[str, Any]) -> None:
        super().__init__(origin, config, {})
        self._drawn: dict[str, LazyArray] = {}

    def state_dict(self) -> dict[str, Array]:
        """Those that a graph has taken."""
        return {name: np.array(values) for name, values in self._drawn.items()}

    def take(self, name: str, *shape: int) -> LazyArray:
        def draw() -> Array:
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            values = rng.random(shape, np.float32) * 2 - 1
            if len(shape) > 1:
                return values * sqrt(3 / prod(shape[1:]))
            return 1 + 0.25 * values if name.endswith(("weight", "running_var")) else 0.15 * values

        self._drawn[name] = LazyArray(shape, draw)
        return self._drawn[name]

    @cached_property
    def identity(self) -> str:
        return "seeded"


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, file = stored_tensors(path), beside(path, CONFIG)
    config = read_json_object(file) if file.exists() else {}
    return Checkpoint(str(path), config, tensors, read_adapter(path))
