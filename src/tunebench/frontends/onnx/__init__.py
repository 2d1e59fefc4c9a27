"""Imports ONNX files. docs/onnx.md has the rules."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property

from tunebench.errors import SizeMismatchError
from tunebench.files import cached
from tunebench.frontends.network import Architecture, Dimensions, Network, Workload, dimensions_from
from tunebench.frontends.onnx.assembly import assemble, input_tensor
from tunebench.frontends.onnx.batch_axis import keeps_rows_apart
from tunebench.frontends.onnx.cross_check import disagreement, is_quick
from tunebench.frontends.onnx.dimensions import OpenDimensions
from tunebench.frontends.onnx.fixed_tensors import FixedTensors
from tunebench.frontends.onnx.import_cache import entry_name, store_graph, stored_graph
from tunebench.frontends.onnx.nodes import operator_of
from tunebench.frontends.onnx.reading import RANDOM, OnnxFile
from tunebench.frontends.onnx.translation import IMPLEMENTED, Translation
from tunebench.frontends.onnx.unsupported import unsupported
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.other_engines import UnsupportedModel
from tunebench.ir.values import Declined
from tunebench.lowering.fusion import RULES_VERSION


class OnnxNetwork(Network):
    """Its batch axis is the first of every input, where those are dynamic and items never mix.

    Otherwise, or if the user sizes it, that axis is a dimension like any other.
    """

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        super().__init__(Architecture("onnx"), file)
        self.dimensions = OpenDimensions(file)
        self._apart: dict[Dimensions, bool] = {}
        self._translated: dict[Dimensions, Translation] = {}
        """The latest, from when the batch axis is sought until its graph is built."""
        self._first: Graph | None = None
        self._rules = RULES_VERSION

    @cached_property
    def earlier(self) -> "OnnxNetwork | None":
        if self._rules == 1:
            return None
        network = copy(self)
        network._rules, network._first = self._rules - 1, None
        network._latest, network._kept, network._translated = {}, {}, {}
        return network

    @property
    def is_never_ours(self) -> bool:
        """Whether it has an operator that we lack at every size, and that is never folded, or
        an input whose rank is not known."""
        operators = set(map(operator_of, self.file.model.graph.node)) - IMPLEMENTED.keys()
        lacks_one = any("." in name or name.startswith(RANDOM) for name in operators)
        return lacks_one or not all(x.has_rank for x in self.file.inputs)

    def complete(self, asked: Workload) -> Workload:
        self.dimensions.check(asked)
        batch = self.dimensions.batch
        if batch and batch.keys().isdisjoint(dict(asked.dimensions)):
            sizes = self.dimensions.sizes(asked, assumed=batch)
            if self._keeps_items_apart(sizes):
                return _without(batch, sizes)
        return _without((), self.dimensions.sizes(asked, assumed={}))

    @property
    def input_names(self) -> list[str]:
        return [x.name for x in self.file.inputs]

    def workload_of(self, shapes: Sequence[Shape]) -> Workload:
        sizes, batch = self.dimensions.of_shapes(shapes), self.dimensions.batch
        if len({sizes.get(name) for name in batch}) == 1:
            one_row = self.dimensions.sizes(_without(batch, sizes), assumed=batch)
            if self._keeps_items_apart(one_row):
                return _without(batch, one_row)
        return self.complete(_without((), sizes))

    def check_call(self, shapes: Sequence[Shape]) -> None:
        """For an engine that builds no graph. Only an export has conditions on its sizes."""

    def unchecked_graph(self, workload: Workload) -> Graph:
        """It runs nothing, and so refuses a model that only another engine could describe."""
        translation = self._translation(dict(self.complete(workload).dimensions))
        graph, reasons = self._assembled(translation)
        if not graph:
            advice = (
                "So it has no boundaries. `load` and `tune` run it on ONNX Runtime, if installed."
            )
            raise UnsupportedModel.refusal(self.file.origin, reasons, advice)
        return graph

    def _assembled(self, translation: Translation) -> tuple[Graph | None, tuple[str, ...]]:
        """A graph, or else the reasons why there is none."""
        if translation.reasons:
            return None, translation.reasons
        try:
            return assemble(self.file, translation, self._rules, self._first), ()
        except Declined as declined:
            return None, (str(declined),)

    def _build(self, workload: Workload) -> Graph:
        if not (first := self._first):
            self._first = self._imported(workload)
            return self._first
        name = entry_name(self.file, workload, self._rules, first.inputs, first.structure)
        if not (graph := stored_graph(name, first)):
            store_graph(name, graph := self._imported(workload), first)
        return graph

    def _imported(self, workload: Workload) -> Graph:
        sizes = dict(workload.dimensions)
        translation = self._translation(sizes)
        graph, reasons = self._assembled(translation)
        if graph:
            graph = self._cross_checked(graph, translation)
        else:
            graph = unsupported(self.file, list(map(input_tensor, translation.inputs)), reasons)
        if graph.unsupported:  # ONNX Runtime holds weights of its own.
            self.file.fixed = FixedTensors(self.file.model.graph.node)
        batched = bool(self.dimensions.batch.keys() - sizes.keys())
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
        sizes = {**self.dimensions.batch, **sizes}
        kept, self._translated = self._translated.get(dimensions_from(sizes)), {}
        return kept or Translation(self.file, sizes, self._rules)

    def _keeps_items_apart(self, sizes: Mapping[str, int]) -> bool:
        """`sizes` are those of one row."""
        one_row = dimensions_from(sizes)

        def derive() -> bytes:
            with suppress(SizeMismatchError):  # It may need several rows.
                translation = Translation(self.file, sizes, self._rules)
                self._translated = {one_row: translation}
                return b"apart" * keeps_rows_apart(translation)
            return b""

        if one_row not in self._apart:
            self._apart[one_row] = bool(cached(entry_name(self.file, "rows", one_row), derive))
        return self._apart[one_row]


def _without(names: Container[str], sizes: Mapping[str, int]) -> Workload:
    kept = {name: size for name, size in sizes.items() if name not in names}
    return Workload(dimensions=dimensions_from(kept))
