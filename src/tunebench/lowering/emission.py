"""Turns values into boundaries. Elementwise work with one destination becomes one `Map`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tunebench.ir import ops
from tunebench.ir.graph import WHOLE_MODEL, Boundary, Tensor
from tunebench.ir.keys import kind_of
from tunebench.ir.ops import Access, Call, Load, Map, MapStep, Shape, Softmax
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
from tunebench.lowering.trial_inputs import with_trial_contents

WRITE_HALF_ONLY = ops.Conv, ops.Lstm, ops.Attention
"""Not all of their candidates can give the float32 that a model ends in."""
READ_ANY_TYPE = (
    *(ops.ChannelsLast, ops.TokenEmbedding, ops.Filterbank, ops.StatsPool),
    *(ops.TopK, ops.Scatter),
)
"""They take a model's inputs as they come. Other kernels read the math mode's own type."""


def boundaries_of(
    root: Value, given: Mapping[Value, Tensor], residuals_first: bool
) -> tuple[Boundary, ...]:
    """The last one writes `root` in float32."""
    way = -1 if residuals_first else 1
    order = in_order(root, lambda value: () if value in given else value.inputs[::way])
    emitter, stored = _Emitter(given), _stored(order, given)
    for value in order:
        if value in stored and value not in given:
            emitter.store(value)
    return emitter.finish(root)


def _stored(order: Sequence[Value], given: Iterable[Value]) -> set[Value]:
    """The values that are written to memory. The others are computed where they are needed."""
    stored, needed_by = {order[-1], *given}, defaultdict[Value, set[Value]](set)
    for value in reversed(order):
        if isinstance(value, Computed) or (isinstance(value, Apply) and len(needed_by[value]) > 1):
            stored.add(value)
        for place, x in enumerate(value.inputs):
            is_source = isinstance(value, View) and place == 0
            if isinstance(value, Computed) or (is_source and not isinstance(x, Constant | Weight)):
                stored.add(x)
            needed_by[x] |= {value} if value in stored else needed_by[value]
    return stored


def with_fewest_axes(shape: Shape, accesses: Sequence[Access]) -> tuple[Shape, list[Access]]:
    """The same elements along as few axes as every access allows."""
    boxes = [each.box or [(0, n) for n in shape] for each in accesses]
    axes: list[tuple[int, list[tuple[int, int, int]]]] = []  # A length; stride, start and end.
    for axis, n in enumerate(shape):
        own = [(each.strides[axis], *box[axis]) for each, box in zip(accesses, boxes, strict=True)]
        pairs = list(zip(axes[-1][1], own, strict=True)) if axes else []
        if n == 1:
            continue
        if axes and all(outer[0] == s * n and (a, b) == (0, n) for outer, (s, a, b) in pairs):
            own = [(s, start * n, end * n) for (_, start, end), (s, _, _) in pairs]
            axes.append((axes.pop()[0] * n, own))
        else:
            axes.append((n, own))
    axes = axes or [(1, [(0, 0, 1)] * len(accesses))]

    def shortened(place: int, access: Access) -> Access:
        box = tuple(own[place][1:] for _, own in axes) if access.box else None
        return replace(access, strides=tuple(own[place][0] for _, own in axes), box=box)

    return tuple(n for n, _ in axes), [shortened(*each) for each in enumerate(accesses)]


class _MapBuilder:
    """The steps of one `Map`, and what they read."""

    def __init__(self, root: Value, tensors: Mapping[Value, Tensor]) -> None:
        self._tensors = tensors
        self._numbers, self._steps = dict[Value, int](), dict[MapStep, int]()
        self.inputs: list[Tensor] = []
        self.weights: dict[str, Array] = {}
        order = in_order(root, self._operands)
        typed = (x for x in order if isinstance(x, Apply) and x.element and x not in tensors)
        self._read_exactly = {root, *(operand for x in typed for operand in x.inputs)}
        for value in order:
            self._numbers[value] = self._steps.setdefault(self._step(value), len(self._steps))
        loads = [step for step in self._steps if isinstance(step, Load)]
        shape, accesses = with_fewest_axes(root.shape, [load.access for load in loads])
        joined = {a: replace(a, access=b) for a, b in zip(loads, accesses, strict=True)}
        self.op = Map(shape, tuple(joined[s] if isinstance(s, Load) else s for s in self._steps))

    def _operands(self, value: Value) -> Sequence[Value]:
        return () if value in self._tensors else value.inputs[isinstance(value, View) :]

    def _step(self, value: Value) -> MapStep:
        operands = tuple(self._numbers[x] for x in self._operands(value))
        wide = value.wide if value in self._read_exactly else None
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

    def _source(self, value: Value, wide: WideType | None) -> int | str:
        if isinstance(value, Constant | Weight):
            return self._weight(np.asarray(value.array), wide)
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
        inputs = with_trial_contents(built.op, inputs, built.weights, masks)
        output = self._add(built.op, inputs, output, built.weights)
        self._masked |= {output.name} if masks else set()
        self._scales |= {output.name} if is_scale else set()
        return output

    def _copy(self, x: Tensor, element: ElementType | None) -> Tensor:
        shape = (x.layout(1, "fp32").size,)
        flat = replace(x, shape=shape, count=1)
        copying = Map(shape, (Load(0, dense(shape)),))
        return self._add(copying, [flat], Tensor(x.name, shape, element), {})

    def _compute(self, value: Computed) -> Tensor:
        op, inputs = value.op, list[Tensor]()
        for operand, (count, *shape) in zip(value.inputs, value.forms, strict=True):
            x = self._tensors[operand]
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
