"""Decides whether `load` runs an ONNX file on ONNX Runtime, and where."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from tunebench.devices.base import DeviceKind
from tunebench.devices.cards import Card
from tunebench.devices.opening import open_device
from tunebench.errors import (
    LibraryForbiddenError,
    LibraryMissingError,
    PlanWarning,
    UnknownArchitectureError,
)
from tunebench.frontends.network import Workload
from tunebench.frontends.onnx import OnnxNetwork
from tunebench.ir.graph import Graph
from tunebench.ir.other_engines import UnsupportedModel
from tunebench.plan.file import MIXED, Entry, Plan
from tunebench.plan.fingerprint import changes, device_fields
from tunebench.runtime.load_options import LoadOptions
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.ort import ONNX_RUNTIME, why_absent


def _kind(card: Card | None) -> DeviceKind:
    return "cuda" if card else "cpu"


def _ms_per_item(entry: Entry) -> float:
    return (entry.peer or entry).median_ms / entry.batch


@dataclass(frozen=True)
class OrtChoice:
    network: OnnxNetwork
    choices: LoadOptions
    backend: str | None
    options: CallOptions

    def tuned(self, plan: Plan, card: Card | None) -> Model | None:
        """None where the plan's own steps are to run."""
        sizes = self.choices.entries_by_size(plan)
        (lead, entries), graph = sizes[0], self._graph(sizes[0][0])
        required = self.backend == ONNX_RUNTIME or bool(graph.unsupported)
        # One engine runs every batch, so the batch that large calls are split into decides.
        advised = lead.recommended.batch if lead.recommended and not self.choices.math else None
        entries = sorted(entries, key=lambda entry: (entry.batch != advised, _ms_per_item(entry)))
        if not required:
            # ONNX Runtime keeps to no budget of memory.
            limited = self.choices.driver_only or self.options.batch_bytes
            wants_ours = limited or self.backend == "library"
            pick = entries[0].peer if entries else None
            if wants_ours or not (pick and pick.backend == ONNX_RUNTIME):
                return None
        tuned = [(graph, entry) for entry in entries]
        tuned += [(self._graph(each), x) for each, theirs in sizes[1:] for x in theirs]
        try:
            self._require(graph, card)
            maths = ["fp32" if entry.choice == MIXED else entry.math for entry in entries]
            model = self._model(card, graph, tuned, maths[0] if maths else self.choices.math)
        except (LibraryMissingError, UnknownArchitectureError) as error:
            if required:
                raise
            problem = f"The plan picked ONNX Runtime, but runs its own steps. {error}"
            warnings.warn(problem, PlanWarning, stacklevel=3)
            return None
        self.choices.report(lead, self._doubts(entries[0], graph, card) if entries else [], 4)
        return model

    def untuned(self, graph: Graph | None, card: Card | None, cpu_allowed: bool) -> Model | None:
        """None where default steps are to run. A file with open sizes may have no graph yet."""
        needed = graph.unsupported if graph else self.network.is_never_ours
        if not (needed or self.backend == ONNX_RUNTIME):
            return None
        may_move = cpu_allowed and not self.choices.driver_only and not why_absent("cpu")
        if card and may_move and (problem := why_absent("cuda")):
            card = None
            warnings.warn(
                f"{self.network.file.origin} runs on the CPU, although there is a GPU: {problem}, "
                "or pass backend='cpu'.",
                PlanWarning,
                stacklevel=3,
            )
        self._require(graph, card)
        return self._model(card, graph, (), self.choices.math)

    def _graph(self, plan: Plan) -> Graph:
        return self.network.kept_graph(Workload.from_label(plan.model.workload))

    def _require(self, graph: Graph | None, card: Card | None) -> None:
        """Refuses, with all that is missing, where ONNX Runtime may not or cannot run."""
        origin, unsupported = self.network.file.origin, graph.unsupported if graph else None
        if card and self.choices.driver_only:
            problem: str | None = (
                "that needs cuDNN and cuBLAS, which driver_only=True and backend='cuda' "
                "forbid. Drop that"
            )
            kind: type[Exception] = LibraryForbiddenError
        else:
            problem, kind = why_absent(_kind(card)), LibraryMissingError
        if problem:
            advice = problem + ", or pass backend='cpu'" * bool(card) + "."
            if unsupported:
                advice = f"Only ONNX Runtime can run it, but {advice}"
                raise UnsupportedModel.refusal(origin, unsupported.reasons, advice)
            raise kind(f"{origin} cannot run on ONNX Runtime here: {advice}")

    def _doubts(self, entry: Entry, graph: Graph, card: Card | None) -> list[str]:
        from onnxruntime import __version__ as version

        then, now = dict(entry.fingerprint), device_fields(card, "auto")
        then |= {ONNX_RUNTIME: entry.peer.version} if entry.peer else {}
        now |= {ONNX_RUNTIME: version, "weights": self.network.file.identity}
        now |= {"model": graph.structure}
        return changes(then, now, sorted(now.keys() & then.keys() - {"tier"}))

    def _model(
        self,
        card: Card | None,
        graph: Graph | None,
        tuned: Sequence[tuple[Graph, Entry]],
        math: str | None,
    ) -> Model:
        from tunebench.runtime.ort.model import OrtBackedModel, OrtPlan

        device, tf32 = open_device(card, "auto", guest=True), bool(card) and math == "tf32"
        plan = OrtPlan(self.network.file, device, graph, tuned, tf32, self.network.check_call)
        return OrtBackedModel(plan, self.options)
