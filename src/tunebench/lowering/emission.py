"""Turns values into boundaries. Elementwise work with one destination becomes one `Map`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tunebench.ir import ops
from tunebench.ir.graph import WHOLE_MODEL, Boundary, Tensor
from tunebench.ir.keys import kind_of
from tunebench.ir.ops import Call, Load, Map, MapStep, Softmax, with_fewest_axes
from tunebench.ir.precision import LARGEST_HALF, Array, ElementType, WideType
from tunebench.ir.quantised import QuantisedArray
from tunebench.ir.values import (
    Apply,
    Computed,
    Constant,
    Value,
    View,
    Weight,
    dense,
    in_order,
    scalar,
    unreshaped,
)
from tunebench.ir.weights import AnyArray, LazyWeights
from tunebench.lowering.storing import stored_values
from tunebench.lowering.trial_inputs import fair_inputs, with_trial_contents

WRITE_HALF_ONLY = ops.Conv, ops.Lstm, ops.Attention
"""Not all of their candidates can give the float32 that a model ends in."""
READ_ANY_TYPE = (
    *(ops.ChannelsLast, ops.TokenEmbedding, ops.Filterbank, ops.StatsPool),
    *(ops.TopK, ops.Scatter),
)
"""They take a model's inputs as they come. Other kernels read the math mode's own type."""


def boundaries_of(
    root: Value, given: Mapping[Value, Tensor], residuals_first: bool, inlining: bool
) -> tuple[Boundary, ...]:
    """The last one writes `root` in float32."""
    way = -1 if residuals_first else 1
    order = in_order(root, lambda value: () if value in given else value.inputs[::way])
    emitter, stored = _Emitter(given), stored_values(order, given, inlining)
    for value in order:
        if value in stored and value not in given:
            emitter.store(value)
    return emitter.finish(root)


class _MapBuilder:
    """One `Map` with those inside it, and what they read."""

    def __init__(self, root: Value, tensors: Mapping[Value, Tensor]) -> None:
        self._tensors, self._inner = tensors, dict[Value, Map]()
        self.inputs: list[Tensor] = []
        self.weights: dict[str, Array] = {}
        self.op = self._map_of(root)

    def _map_of(self, root: Value) -> Map:
        order = in_order(root, self._operands)
        numbers, steps = dict[Value, int](), dict[MapStep, int]()
        typed = (x for x in order if isinstance(x, Apply) and x.element and x not in self._tensors)
        read_exactly = {root, *(operand for x in typed for operand in x.inputs)}
        for value in order:
            operands = tuple(numbers[x] for x in self._operands(value))
            step = self._step(value, operands, value.wide if value in read_exactly else None)
            numbers[value] = steps.setdefault(step, len(steps))
        loads = [step for step in steps if isinstance(step, Load)]
        shape, accesses = with_fewest_axes(root.shape, [load.access for load in loads])
        joined = {a: replace(a, access=b) for a, b in zip(loads, accesses, strict=True)}
        return Map(shape, tuple(joined[s] if isinstance(s, Load) else s for s in steps))

    def _operands(self, value: Value) -> Sequence[Value]:
        return () if value in self._tensors else value.inputs[isinstance(value, View) :]

    def _step(self, value: Value, operands: tuple[int, ...], wide: WideType | None) -> MapStep:
        if value in self._tensors or isinstance(value, Weight):
            return Load(self._source(value, wide), dense(value.shape), element=wide)
        if isinstance(value, Apply):
            return Call(value.function, operands, value.element)
        if isinstance(value, View):
            index = operands[0] if operands else None
            return Load(self._source(value.inputs[0], wide), value.access, index, wide)
        assert isinstance(value, Constant)
        if not wide and (number := scalar(value)) is not None:
            with np.errstate(over="ignore"):
                return float(np.float32(number))
        return Load(self._weight(value.compact, wide), dense(value.compact.shape), element=wide)

    def _source(self, value: Value, wide: WideType | None) -> int | str | Map:
        if isinstance(value, Constant | Weight):
            return self._weight(np.asarray(value.array), wide)
        if value not in self._tensors:
            if unreshaped(value) is not value:
                return self._source(value.inputs[0], wide)
            self._inner[value] = self._inner.get(value) or self._map_of(value)
            return self._inner[value]
        stored = self._tensors[value]
        if (tensor := replace(stored, shape=stored.item_shape, count=1)) not in self.inputs:
            self.inputs.append(tensor)
        return self.inputs.index(tensor)

    def _weight(self, values: Array, wide: WideType | None) -> str:
        name = f"w{len(self.weights)}" + f"_{wide}" * bool(wide)
        self.weights[name] = values.reshape(-1)
        return name

    @property
    def masks(self) -> bool:
        """Whether it holds a number that is beyond fp16, as an additive mask does."""
        numbers = [step for step in self.op.steps if isinstance(step, float)]
        numbers += [float(end) for w in self.weights.values() for end in (w.min(), w.max())]
        return any(abs(number) > LARGEST_HALF for number in numbers)


def _holding(value: Value, tensor: Tensor) -> Tensor:
    """In a type that is exact for it, where the math mode's own might not be."""
    if value.integral:
        return replace(tensor, element=value.wide or "float32", content="integers")
    return replace(tensor, element=value.wide or tensor.element)


def _with_bands(value: Computed) -> ops.Op:
    """Kernels are chosen by the operation alone, so it says whether its matrix is still blocks."""
    match value.op, value.weights:
        case ops.Linear() as op, {"weight": QuantisedArray(bands=bands)}:
            return replace(op, quantised=bands)
        case ops.TokenEmbedding(positioned=False) as lookup, {"words": QuantisedArray(bands=bands)}:
            return replace(lookup, quantised=bands)
    return value.op


class _Emitter:
    def __init__(self, given: Mapping[Value, Tensor]) -> None:
        self._tensors, self._boundaries = dict(given), list[Boundary]()
        self._names = Counter(tensor.name for tensor in given.values())
        self._names[WHOLE_MODEL] += 1
        self._masked, self._scales = set[str](), set[str]()

    def store(self, value: Value) -> None:
        if unreshaped(value) is not value:
            self._tensors[value] = self._tensors[value.inputs[0]]
        elif isinstance(value, Computed) and unreshaped(value.inputs[0]) not in self._tensors:
            self._tensors[value] = self._compute_after_map(value)
        elif isinstance(value, Computed):
            self._tensors[value] = self._compute(value)
        else:
            self._tensors[value] = self._map(value)

    def finish(self, root: Value) -> tuple[Boundary, ...]:
        result, last = self._tensors[root], self._boundaries[-1] if self._boundaries else None
        if (
            not last
            or last.output != result
            or (isinstance(last.op, WRITE_HALF_ONLY) and not last.op.options)
            or (isinstance(last.op, ops.Linear) and last.inputs[1:])
        ):
            self._copy(result, "float32")
        *earlier, last = self._boundaries
        return *earlier, replace(last, output=replace(last.output, element="float32"))

    def _add(
        self, op: ops.Op, inputs: Sequence[Tensor], output: Tensor, weights: Mapping[str, AnyArray]
    ) -> Tensor:
        name = wanted = output.name or kind_of(op)
        while self._names[name]:
            self._names[wanted] += 1
            name = f"{wanted}~{self._names[wanted]}"
        self._names[name] += 1
        output = replace(output, name=name)
        self._boundaries.append(Boundary(op, tuple(inputs), output, LazyWeights(weights)))
        return output

    def _map(self, value: Value) -> Tensor:
        built = _MapBuilder(value, self._tensors)
        masks = built.masks or any(x.name in self._masked for x in built.inputs)
        read = {x.name for x in built.inputs}
        is_scale = value.is_scale or (read and read <= self._scales)
        element: ElementType | None = "float32" if masks or is_scale else None
        output = _holding(value, Tensor(value.name, built.op.shape, element))
        # An operation learns its batch from its first input, so a constant gets one too.
        inputs = built.inputs or [next(x for x in self._tensors.values() if 0 not in x.shape)]
        inputs = with_trial_contents(built.op, inputs, output, built.weights, masks)
        output = self._add(built.op, inputs, output, built.weights)
        self._masked |= {output.name} if masks else set()
        self._scales |= {output.name} if is_scale else set()
        return output

    def _copy(self, x: Tensor, element: ElementType | None) -> Tensor:
        shape = (x.layout(1, "fp32").size,)
        flat = replace(x, shape=shape, count=1)
        copying = Map(shape, (Load(0, dense(shape)),))
        return self._add(copying, [flat], Tensor(x.name, shape, element), {})

    def _compute_after_map(self, value: Computed) -> Tensor:
        built = _MapBuilder(mapped := unreshaped(value.inputs[0]), self._tensors)
        op = ops.AfterMap(built.op, value.op, value.forms[0])
        weights = built.weights | {name: np.asarray(w) for name, w in value.weights.items()}
        if not (inputs := fair_inputs(op, built.inputs, weights)):  # It would fail its check.
            self.store(mapped)
            return self._compute(value)
        output = _holding(value, Tensor(value.name, op.output_shape(built.op.shape)))
        return self._add(op, inputs, output, weights)

    def _compute(self, value: Computed) -> Tensor:
        op, inputs = value.op, list[Tensor]()
        for operand, (count, *shape) in zip(value.inputs, value.forms, strict=True):
            x = self._tensors.get(operand) or self._tensors[unreshaped(operand)]
            as_it_is = (
                isinstance(op, READ_ANY_TYPE)
                or x.content == "waveform"
                or (isinstance(op, Softmax) and x.content == "values")
                or (isinstance(op, ops.Attention | ops.PoolTokens) and inputs)
                or (isinstance(op, ops.StridedAttention) and op.is_term(len(inputs)))
            )
            if x.element and not as_it_is:
                x = self._copy(x, None)
            if isinstance(op, ops.TopK | ops.StridedAttention) and x.content == "values":
                # In a check, rounding must not change their order, or a score that is not scaled.
                x = replace(x, content="fine")
            if isinstance(op, ops.Scatter) and inputs[1:]:
                x = replace(x, vocabulary=inputs[0].shape[0])
            inputs.append(replace(x, shape=tuple(shape), count=count))
        output = Tensor(value.name, op.output_shape(inputs[0].shape), count=inputs[0].count)
        return self._add(_with_bands(value), inputs, _holding(value, output), value.weights)
