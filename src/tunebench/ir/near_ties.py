"""Finds the elements of a model's output that rounding may change outright, as it may an ArgMax.

Beside the reference, it follows how sure each element is, under several limits on the error.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from tunebench.ir.graph import Boundary, Graph, Port
from tunebench.ir.ops import COMPARISONS, ROUNDINGS, Call, Load, Map, MapStep, Scatter, TopK
from tunebench.ir.precision import EXACT_INTEGERS, PRECISIONS, WIDE_TYPES, Array
from tunebench.ir.reference import exact_boundary, exact_model, widened

EXACT, CLOSE, UNSETTLED = (np.float32(n) for n in range(3))
"""An element must equal the reference, must be within the limit of it, or may be anything."""
SCRAMBLING = {"fmod", "modulo", "bitwise_and", "bitwise_or", "bitwise_xor"}
MASKING = 5000
"""A value past this may be a mask, and says nothing of the size of the others."""


def is_judged_by_result(graph: Graph) -> bool:
    """Whether its output cannot be judged as floats alone."""
    return graph.needs_decoding or any(isinstance(each.op, TopK) for each in graph.boundaries)


def solved_with_doubts(graph: Graph, limits: Sequence[float], inputs: Sequence[Array]) -> Array:
    """For one item, [1, 1 + limits, size]: its output, and how sure that is under each limit."""
    doubts = _Doubts(graph, np.array(limits))
    with np.errstate(all="ignore"):
        output = exact_model(graph, inputs, doubts.compute).reshape(1, -1)
    found = np.broadcast_to(doubts.of[graph.boundaries[-1].name], (len(limits), output.size))
    return np.concatenate([output, found])[None]


def quantises(boundary: Boundary) -> bool:
    """Whether it rounds a float that it has computed to the nearest integer."""
    if not isinstance(op := boundary.op, Map) or boundary.output.element in WIDE_TYPES:
        return False
    rounded = (x.arguments[0] for x in op.steps if isinstance(x, Call) and x.function == "rint")
    return any(isinstance(op.steps[each], Call) for each in rounded)


def boundary_with_doubts(boundary: Boundary, inputs: Sequence[Array]) -> Array:
    """Under fp32's limit alone: a map computes in float32, and is tried on exact inputs."""
    *given, output = (Port(x, x.shape) for x in (*boundary.inputs, boundary.output))
    alone = Graph(tuple(given), (boundary,), output)
    return solved_with_doubts(alone, [PRECISIONS["fp32"].boundary_error], inputs)


def _tensor_read(boundary: Boundary, step: MapStep) -> str:
    if isinstance(step, Load) and isinstance(step.source, int):
        return boundary.inputs[step.source].name
    return ""


class _Doubts:
    def __init__(self, graph: Graph, limits: Array) -> None:
        self._limits = limits
        self.of: dict[str, Array] = {}
        """By tensor, [limits or 1, elements or 1]."""
        for x in (port.tensor for port in graph.inputs):
            self.of[x.name] = np.full((1, 1), EXACT if "int" in str(x.element) else CLOSE)
        self._ranked: dict[str, str] = {}
        """What each `TopK` has ranked."""
        self._early: set[str] = set()
        """What products and the like still follow. Their error covers that of a step before."""
        for each in reversed(graph.boundaries):
            if each.name in self._early or not isinstance(each.op, Map | TopK | Scatter):
                self._early |= {x.name for x in each.inputs}

    def compute(self, boundary: Boundary, inputs: Sequence[Array]) -> Array:
        op, worst = boundary.op, max(self.of[x.name].max() for x in boundary.inputs)
        is_late = boundary.name not in self._early
        is_whole = boundary.output.content == "integers"
        if isinstance(op, TopK):
            doubts = self._of_top_k(op, boundary, inputs[0])
        elif isinstance(op, Map) and (is_late or is_whole or worst == UNSETTLED):
            doubts = self._of_map(op, boundary, inputs, UNSETTLED if is_late else CLOSE)
        else:
            each = (self.of[x.name].max(1) for x in boundary.inputs)
            doubts = reduce(
                np.maximum,
                each,
                np.full(1, EXACT if is_whole and isinstance(op, Scatter) else CLOSE),
            )
        self.of[boundary.name] = doubts.reshape(len(doubts), -1)
        return exact_boundary(boundary, inputs)

    def _spread(self, name: str, size: int) -> Array:
        return np.broadcast_to(self.of[name], (len(self.of[name]), size))

    def _leeway(self, x: Array, doubts: Array, among: Array) -> Array:
        """How far each element may be off, under each limit."""
        usual = among[np.abs(among) < MASKING].astype(float)
        typical = np.sqrt(np.square(usual).sum() / max(1, usual.size))
        size = np.nan_to_num(np.abs(x, dtype=float), posinf=0) + typical
        leeway: Array = self._limits.reshape(-1, *[1] * (x.ndim - 1)) * size * (doubts != EXACT)
        return leeway

    def _of_top_k(self, op: TopK, boundary: Boundary, x: Array) -> Array:
        """A place is unsettled if its value is close to that of the one before or after it."""
        (tensor,) = boundary.inputs
        self._ranked[boundary.name], x = tensor.name, x.reshape(1, -1, *tensor.shape)
        given = self._spread(tensor.name, x.size).reshape(-1, *x.shape[1:]).max(2, keepdims=True)
        rows = replace(op, k=min(op.k + 1, tensor.shape[0])).formula({}, x[0])
        values = np.take_along_axis(x[0], rows, 1)[None].astype(float)
        leeway = self._leeway(values, given, x)
        tied = np.abs(np.diff(values, axis=2)) < leeway[:, :, 1:] + leeway[:, :, :-1]
        tied = np.pad(tied, ((0, 0), (0, 0), (1, 1), (0, 0)))
        unsettled = tied[:, :, : op.k] | tied[:, :, 1 : op.k + 1] | (given == UNSETTLED)
        return np.where(unsettled, UNSETTLED, EXACT)

    def _of_map(
        self, op: Map, boundary: Boundary, inputs: Sequence[Array], at_a_jump: np.float32
    ) -> Array:
        values, doubts = op.values(boundary.weights.data, widened(inputs)), list[Array]()
        for step, value in zip(op.steps, values, strict=True):
            found = np.full((1,) * value.ndim, EXACT)
            if isinstance(step, Load) and isinstance(step.source, Map):
                inner = self._of_map(step.source, boundary, inputs, at_a_jump)
                found = op.loaded(Load(0, replace(step.access, fill=0)), inner, None)
            elif isinstance(step, Load):
                found = self._of_load(op, boundary, step, values, doubts)
            elif isinstance(step, Call):
                operands = [(values[each], doubts[each]) for each in step.arguments]
                found = self._of_call(step, operands, at_a_jump)
            if value.dtype.kind == "f" and not isinstance(step, float):
                rounds = (value != np.rint(value)) | (np.abs(value) > EXACT_INTEGERS)
                found = np.maximum(found, rounds * CLOSE)
            doubts.append(found)
        return np.broadcast_to(doubts[-1], (len(doubts[-1]), *op.shape))

    def _of_load(
        self,
        op: Map,
        boundary: Boundary,
        load: Load,
        values: Sequence[Array],
        doubts: Sequence[Array],
    ) -> Array:
        found = np.full((1,) * (1 + len(op.shape)), EXACT)
        index = None if load.index is None else values[load.index]
        if name := _tensor_read(boundary, load):
            tensor = self._spread(name, boundary.inputs[load.input_number].layout(1, "fp32").size)
            found = np.nan_to_num(op.loaded(Load(0, replace(load.access, fill=0)), tensor, index))
        if load.index is None:
            return found
        if name and name == self._ranked.get(_tensor_read(boundary, op.steps[load.index])):
            return found  # The largest values themselves change little when they change places.
        return np.where(doubts[load.index] == EXACT, found, UNSETTLED)

    def _of_call(
        self, call: Call, operands: Sequence[tuple[Array, Array]], at_a_jump: np.float32
    ) -> Any:
        worst: Array = reduce(np.maximum, (doubts for _, doubts in operands))
        if call.function == "where":
            (truth, of_truth), (_, of_a), (_, of_b) = operands
            return np.maximum(of_truth, np.where(truth, of_a, of_b))
        (x, of_x), *_ = operands
        if call.function in COMPARISONS:
            leeway = sum(self._leeway(each, doubts, each) for each, doubts in operands)
            near = np.abs(np.subtract(x, operands[1][0], dtype=float)) < leeway
        elif call.function in ROUNDINGS:
            leeway, shifted = self._leeway(x, of_x, x), x + 0.5 * (call.function == "rint")
            near = np.abs(shifted - np.rint(shifted)) < leeway
            # Steps that are smaller than the error allowed are part of that error.
            return np.where((leeway >= 0.5) | (worst == UNSETTLED), worst, near * at_a_jump)
        elif call.function == "cast" and call.element in ("int8", "uint8"):
            leeway, shifted = self._leeway(x, of_x, x), x.astype(float) - np.iinfo(call.element).min
            return np.maximum(
                worst, ((shifted - leeway) // 256 != (shifted + leeway) // 256) * at_a_jump
            )
        else:
            return np.maximum(worst, (worst != EXACT) * at_a_jump * (call.function in SCRAMBLING))
        return np.where(worst == UNSETTLED, worst, near * at_a_jump)
