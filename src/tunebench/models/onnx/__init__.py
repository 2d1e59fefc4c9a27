"""Imports ONNX files. docs/onnx.md has the rules."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tunebench.errors import ConfigError, InvalidGeometryError, SourceError, StorageError
from tunebench.files import cache_folder, write_atomically
from tunebench.graph.graph import Graph, Tensor
from tunebench.graph.ops import Shape
from tunebench.graph.precision import Array
from tunebench.graph.reference import exact_model
from tunebench.graph.samples import sample_item
from tunebench.models.network import Architecture, Network, Workload, dimensions_from
from tunebench.models.onnx.assembly import assemble
from tunebench.models.onnx.reading import OnnxFile

USUAL_SIZES = {"sequence_length": 128, "image_size": 224}
LOUDER = 1e5


class OnnxNetwork(Network):
    """Its batch axis is that of the first input, where that is dynamic and items never mix.

    Otherwise, or if the user sizes it, that axis is a dimension like any other.
    """

    def __init__(self, path: Path) -> None:
        self.file = file = OnnxFile(path)
        super().__init__(
            Architecture("onnx", lambda _: True, lambda _, w: self._build(w), {}), file
        )
        first = next(iter(file.inputs[0].dimensions), None)
        self._batch = first if isinstance(first, str) else None
        self._apart: bool | None = None
        self._roles: dict[str, str | None] = {}
        """Each dynamic dimension, and the setting that also sizes it."""
        for x in file.inputs:
            for axis, name in enumerate(x.dimensions):
                role = None
                if (len(x.dimensions), axis, x.integral) == (2, 1, True):
                    role = "sequence_length"
                elif len(x.dimensions) == 4 and axis > 1 and x.dimensions[1] in (1, 3):
                    role = "image_size"
                if isinstance(name, str):
                    self._roles[name] = self._roles.get(name) or role

    def complete(self, asked: Workload) -> Workload:
        side = asked.image_size[0] if asked.image_size else None
        chosen = {"sequence_length": asked.sequence_length, "image_size": side}
        for option in (*chosen, "tokens"):
            if getattr(asked, option) and option not in self._roles.values():
                raise ConfigError(
                    f"{self.file.origin} has no {option} to choose. Remove that setting."
                )
        if asked.dimensions and not self._roles:
            raise ConfigError(f"{self.file.origin} has no dynamic dimensions. Remove that setting.")
        usual = {
            name: (chosen[role] or USUAL_SIZES[role]) if role else int(name == self._batch)
            for name, role in self._roles.items()
        }
        sizes = dict(self._sized(usual, dict(asked.dimensions)))
        if (
            self._batch
            and self._batch not in dict(asked.dimensions)
            and self._keeps_items_apart(sizes)
        ):
            del sizes[self._batch]
        return Workload(dimensions=dimensions_from(sizes))

    def workload_of(self, shapes: Sequence[Shape]) -> Workload:
        sizes: dict[str, int] = {}
        for x, shape in zip(self.file.inputs, shapes, strict=True):
            for name, size in zip(x.dimensions, shape, strict=False):
                if isinstance(name, str):
                    sizes.setdefault(name, max(size, 1))
        if self._batch in sizes and self._keeps_items_apart(sizes):
            del sizes[self._batch]
        return self.complete(Workload(dimensions=dimensions_from(sizes)))

    def _build(self, workload: Workload) -> Graph:
        sizes = dict(workload.dimensions)
        if self._batch and self._batch not in sizes:
            return assemble(self.file, {**sizes, self._batch: 1})
        return replace(assemble(self.file, sizes), batched=False)

    def _keeps_items_apart(self, sizes: Mapping[str, int]) -> bool:
        """Finding out takes seconds, so the answer is kept for the next process."""
        if self._apart is None:
            path = cache_folder() / "batches" / self.file.identity
            try:
                self._apart = {"apart": True, "mixed": False}[path.read_text()]
            except (OSError, KeyError, ValueError):
                self._apart = self._two_give_what_each_does(sizes)
                with suppress(StorageError):
                    write_atomically(path, b"apart" if self._apart else b"mixed")
        return self._apart

    def _two_give_what_each_does(self, sizes: Mapping[str, int]) -> bool:
        assert self._batch
        if any(
            x.dimensions[:1] != (self._batch,) or self._batch in x.dimensions[1:]
            for x in self.file.inputs
        ):
            return False
        one, rng = assemble(self.file, {**sizes, self._batch: 1}), np.random.default_rng(0)
        try:
            two = assemble(self.file, {**sizes, self._batch: 2})
        except (InvalidGeometryError, SourceError):
            return False
        if two.results != tuple(replace(each, rows=2 * each.rows) for each in one.results):
            return False
        inputs = [_quiet_and_loud(x.tensor, rng) for x in one.inputs]
        ends = np.cumsum([each.size for each in one.results])[:-1]
        with np.errstate(all="ignore"):
            alone = np.split(exact_model(one, inputs), ends, 1)
            together = np.split(exact_model(two, [x[None] for x in inputs]), 2 * ends, 1)
        return all(map(_agree, alone, together))


def _quiet_and_loud(tensor: Tensor, rng: np.random.Generator) -> Array:
    """Two items, so unlike that even a clamp to the batch's peak changes one."""
    quiet, loud = (sample_item(tensor, rng) for _ in range(2))
    return np.stack([quiet, loud * LOUDER if tensor.content == "values" else loud])


def _agree(alone: Array, together: Array) -> bool:
    """One output of two items, each judged by its own size."""
    return all(
        np.allclose(b, a, 0, 1e-4 * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)
        for a, b in zip(alone, together.reshape(alone.shape), strict=True)
    )
