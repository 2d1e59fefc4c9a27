"""Imports ONNX files. docs/onnx.md has the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tunebench.errors import ConfigError, SizeMismatchError
from tunebench.frontends.network import Architecture, Dimensions, Network, Workload, dimensions_from
from tunebench.frontends.onnx.assembly import assemble, input_tensor, sharing_weights, unsupported
from tunebench.frontends.onnx.batch_axis import keeps_rows_apart
from tunebench.frontends.onnx.cross_check import disagreement, is_quick
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.onnx.translation import Translation
from tunebench.ir.graph import Graph, UnsupportedModel
from tunebench.ir.ops import Shape

USUAL_SIZES = {"sequence_length": 128, "image_size": 224}


class OnnxNetwork(Network):
    """Its batch axis is that of the first input, where that is dynamic and items never mix.

    Otherwise, or if the user sizes it, that axis is a dimension like any other.
    """

    def __init__(self, path: Path) -> None:
        self.file = file = OnnxFile(path)
        super().__init__(Architecture("onnx"), file)
        first = next(iter(file.inputs[0].dimensions), None)
        self._batch = first if isinstance(first, str) else None
        self._apart: dict[Dimensions, bool] = {}
        self._translated: dict[Dimensions, Translation] = {}
        """The latest, from when the batch axis is sought until its graph is built."""
        self._first: Graph | None = None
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

    def unchecked_graph(self, workload: Workload) -> Graph:
        """It runs nothing, and so refuses a model that only another engine could describe."""
        translation = self._translation(dict(self.complete(workload).dimensions))
        if translation.reasons:
            advice = "`tunebench tune` can still time it on ONNX Runtime."
            raise UnsupportedModel.refusal(self.file.origin, translation.reasons, advice)
        return assemble(self.file, translation)

    def _build(self, workload: Workload) -> Graph:
        sizes = dict(workload.dimensions)
        translation = self._translation(sizes)
        if reasons := translation.reasons:
            graph = unsupported(self.file, list(map(input_tensor, translation.inputs)), reasons)
        else:
            graph = self._cross_checked(assemble(self.file, translation), translation)
        graph = sharing_weights(graph, self._first) if self._first else graph
        self._first = self._first or graph
        batched = bool(self._batch) and self._batch not in sizes
        return replace(graph, batched=batched, quantised=self.file.quantised)

    def _cross_checked(self, graph: Graph, translation: Translation) -> Graph:
        """A later size may be met in a call, which is not kept waiting for a long check."""
        if self._first and not is_quick(graph):
            return graph
        if reason := disagreement(self.file, translation, graph):
            return unsupported(self.file, [port.tensor for port in graph.inputs], (reason,))
        return graph

    def _translation(self, sizes: Mapping[str, int]) -> Translation:
        """At one row, unless `sizes` has the batch."""
        sizes = {self._batch: 1, **sizes} if self._batch else sizes
        kept, self._translated = self._translated.get(dimensions_from(sizes)), {}
        return kept or Translation(self.file, sizes)

    def _keeps_items_apart(self, sizes: Mapping[str, int]) -> bool:
        assert self._batch
        if any(
            x.dimensions[:1] != (self._batch,) or self._batch in x.dimensions[1:]
            for x in self.file.inputs
        ):
            return False
        one_row = dimensions_from({**sizes, self._batch: 1})
        if one_row not in self._apart:
            try:
                translation = Translation(self.file, dict(one_row))
            except SizeMismatchError:  # It may need several rows.
                self._apart[one_row] = False
            else:
                self._apart[one_row] = keeps_rows_apart(translation)
                self._translated = {one_row: translation}
        return self._apart[one_row]
