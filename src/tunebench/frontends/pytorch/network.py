"""An ONNX file that was exported from a module, and knows the sizes at which it is that module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Self

import numpy as np

from tunebench.errors import InputError, SizeMismatchError
from tunebench.frontends.architectures.sentence_embedding import sentence_vector
from tunebench.frontends.checkpoints.sentence_modules import SentenceModules
from tunebench.frontends.network import Workload, dimensions_from
from tunebench.frontends.onnx import OnnxNetwork
from tunebench.frontends.onnx.assembly import assemble
from tunebench.frontends.onnx.evaluators import OnnxRuntime
from tunebench.frontends.onnx.reading import OnnxFile, dtype_of
from tunebench.frontends.onnx.translation import Translation
from tunebench.frontends.pytorch.record import KEY, ExportRecord, broken_condition
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.other_engines import UnsupportedModel
from tunebench.ir.precision import Array
from tunebench.ir.reference import exact_model
from tunebench.ir.results import decoded


def _metadata(file: OnnxFile) -> dict[str, str]:
    return {each.key: each.value for each in file.model.metadata_props}


def open_onnx(path: Path) -> OnnxNetwork:
    file = OnnxFile(path)
    return ExportedNetwork.of(file) if KEY in _metadata(file) else OnnxNetwork(file)


class ExportedNetwork(OnnxNetwork):
    def __init__(self, file: OnnxFile, record: ExportRecord) -> None:
        super().__init__(file)
        self._record, self.dimensions.usual = record, record.usual_sizes
        if not record.any_batch:
            self.dimensions.batch = {}

    @classmethod
    def of(cls, file: OnnxFile) -> Self:
        return cls(file, ExportRecord.parse(_metadata(file)[KEY], file.origin))

    def takes(self, shapes: Sequence[Shape]) -> bool:
        sizes = self.dimensions.of_shapes(shapes)
        fits = [x.shape(sizes) for x in self.file.inputs] == list(shapes)
        return fits and not self._refusal(sizes)

    def check_call(self, shapes: Sequence[Shape]) -> None:
        if refusal := self._refusal(self.dimensions.of_shapes(shapes)):
            raise InputError(refusal)

    def _build(self, workload: Workload) -> Graph:
        if refusal := self._refusal(dict(workload.dimensions)):
            raise SizeMismatchError(refusal)
        return super()._build(workload)

    def _refusal(self, sizes: Mapping[str, int]) -> str | None:
        any_batch = dict.fromkeys(self.dimensions.batch, 2)
        broken = broken_condition(self._record.conditions, {**any_batch, **sizes})
        return broken and (
            f"{self.file.origin} was exported for sizes where {shorten(broken, 100)}, and not "
            f"for {Workload(dimensions=dimensions_from(sizes)).label}. Pass the module to "
            "tunebench.tune with an example of this size."
        )

    def outputs_for(self, inputs: Sequence[Array]) -> list[Array]:
        """Those of one call, by the reference. Raises `CannotRun` where that is ONNX Runtime."""
        graph = self.graph(self.workload_of([x.shape for x in inputs]))
        if graph.unsupported:
            declared = zip(self.file.inputs, inputs, strict=True)
            feeds = {x.name: np.asarray(given, dtype_of(x.element)) for x, given in declared}
            return OnnxRuntime(self.file).run(feeds)
        items = [
            np.asarray(x, port.tensor.element).reshape(-1, *port.tensor.shape)
            for x, port in zip(inputs, graph.inputs, strict=True)
        ]
        with np.errstate(all="ignore"):
            output = exact_model(graph, items).reshape(len(items[0]), -1)
        arrays = decoded(graph.results, output)
        if not (tail := graph.tail):
            return arrays
        named = {each.name: y for each, y in zip(graph.results, arrays, strict=True)}
        named |= tail.run({name: named[name] for name in tail.reads})
        return [named[name] for name in tail.outputs]


class ExportedEmbedder(ExportedNetwork):
    """An exported encoder, followed by the modules of its sentence-transformers folder."""

    modules: SentenceModules

    def _with_vector(self, encoder: Graph, translation: Translation) -> Graph:
        if encoder.unsupported:
            advice = "The task features gives its last hidden state."
            raise UnsupportedModel.refusal(self.file.origin, encoder.unsupported.reasons, advice)
        ((name, hidden),) = translation.outputs.items()
        inputs = {x.name: x for x in translation.inputs}
        translation.outputs = {name: sentence_vector(hidden, inputs, self.modules)}
        return assemble(self.file, translation, self._rules, self._first)

    def _cross_checked(self, graph: Graph, translation: Translation) -> Graph:
        """The file has only the encoder to compare with, so the modules are added after that."""
        return self._with_vector(super()._cross_checked(graph, translation), translation)

    def unchecked_graph(self, workload: Workload) -> Graph:
        sizes = dict(self.complete(workload).dimensions)
        return self._with_vector(super().unchecked_graph(workload), self._translation(sizes))
