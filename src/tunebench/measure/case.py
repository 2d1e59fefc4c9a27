"""Test inputs and an output buffer on a device, with the checks that a candidate must pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tunebench.devices.base import Buffer, Device, Launch
from tunebench.ir import scales
from tunebench.ir.ops import Weights
from tunebench.ir.precision import Array, ElementType, Math
from tunebench.ir.problem import Layout
from tunebench.measure.by_result import deviation_by_result
from tunebench.measure.inspection import Deviation, Reference, inspector_for
from tunebench.measure.oracle import Examples, Oracle, item_order

GUARD_BYTES = 4096
NAN_BYTE = 0xFF
"""All ones is NaN in float32, float16 and bfloat16."""
WORST_ELEMENT = 10
"""One element may be off by this many times the limit on the whole tensor."""
SHARE_FOR_CODES = 0.1
"""Of the limit. Most small errors round to the right code, so the others count for more."""
ROUNDING_SLACK = 1.25
"""Times half a step. A value next to a tie may round either way."""


def _beyond_rounding(
    weights: Weights, element: ElementType, codes: Array, answers: Array
) -> tuple[Array, Array]:
    """What the codes stand for, and the right values. They are equal where a code is nearest."""
    right = scales.saturated(scales.output_codes(weights, answers), element).reshape(codes.shape)
    codes = codes.astype(np.float32)
    is_nearest = np.abs(codes - right) <= ROUNDING_SLACK * scales.half_spacing(right, element)
    found = np.where(is_nearest, right, codes)
    return scales.output_values(weights, found), scales.output_values(weights, right)


class Case:
    def __init__(
        self, oracle: Oracle, device: Device, batch: int, math: Math, limit: float
    ) -> None:
        self.device, self.limit = device, 0 if oracle.is_exact else limit
        layouts, result = (
            [x.layout(batch, math) for x in oracle.inputs],
            oracle.output.layout(batch, math),
        )
        self.inputs = tuple(device.allocate(layout.nbytes) for layout in layouts)
        guarded = device.allocate(result.nbytes + 2 * GUARD_BYTES)
        self.output = guarded.part(GUARD_BYTES, result.nbytes)
        device.fill(guarded, NAN_BYTE)

        examples, order = oracle.examples(batch, math), item_order(batch)
        for item, given in enumerate(examples.inputs):
            for buffer, values in zip(self.inputs, given, strict=True):
                self._place(values, buffer, np.flatnonzero(order == item))

        self._is_undefined = oracle.is_undefined(batch)
        self._comparers = [
            self._comparer(self.output.part(start, part.nbytes), part, oracle, examples, order)
            for start, part in result.parts
        ]
        guards = (
            guarded.part(0, GUARD_BYTES),
            guarded.part(GUARD_BYTES + result.nbytes, GUARD_BYTES),
        )
        given_as = zip(self.inputs, oracle.inputs, strict=True)
        read_only = [buffer for buffer, tensor in given_as if tensor.content != "cache"]
        self._hash_surroundings = inspector_for(device).hasher([*read_only, *guards])
        self._untouched = self._hash_surroundings()

    def _comparer(
        self, output: Buffer, layout: Layout, oracle: Oracle, examples: Examples, order: Array
    ) -> Callable[[], Deviation]:
        device, answers, doubts = self.device, examples.answers, examples.doubts
        weights = oracle.boundaries[-1].weights if layout.has_codes else None

        def by_result(doubts: Array) -> Deviation:
            found = device.read(output, layout).reshape(len(order), -1)
            wanted = answers[order]
            if weights:
                found, wanted = _beyond_rounding(weights, layout.element, found, wanted)
            return deviation_by_result(oracle.results, found, wanted, doubts[order])

        if doubts is not None:
            return partial(by_result, doubts)
        if not weights:
            return inspector_for(device).comparer(output, layout, Reference(answers, order))
        codes = scales.saturated(scales.output_codes(weights, answers), layout.element)
        compare = inspector_for(device).comparer(output, layout, Reference(codes, order))
        return lambda: replace(found := compare(), of_codes=found.relative)

    def _place(self, values: Array, buffer: Buffer, places: Array) -> None:
        first, *others = (buffer.part(int(at) * values.nbytes, values.nbytes) for at in places)
        self.device.write(first, values)
        for other in others:
            self.device.copy(other, first)

    def deviation_of(self, launch: Launch) -> Deviation:
        """Run over an output full of NaN, so that nothing stale can pass for a result."""
        self.device.fill(self.output, NAN_BYTE)
        launch()
        self.device.synchronize()
        found = [compare() for compare in self._comparers]
        return next((each for each in found if self.fault(each)), found[0])

    def fault(self, deviation: Deviation) -> str | None:
        if np.isnan(deviation.relative) and self._is_undefined:
            return (
                "the model itself gives NaN on the test inputs; give it `samples` in a config, "
                "on which it does not"
            )
        if np.isnan(deviation.relative):
            return "its output holds NaN, or is not all written"
        if deviation.differing:
            return f"{deviation.differing:,} of its integers differ, and no near tie explains that"
        if deviation.relative > self.limit:
            return (
                f"its relative error is {deviation.relative:.2g}, over the limit of {self.limit:g}"
            )
        if deviation.of_codes > SHARE_FOR_CODES * self.limit:
            return (
                f"beyond rounding, its codes are off by {deviation.of_codes:.2g}, over the limit "
                f"of {SHARE_FOR_CODES * self.limit:g}"
            )
        if deviation.worst > WORST_ELEMENT * self.limit:
            return (
                f"one element is off by {deviation.worst:.2g}, over the limit of "
                f"{WORST_ELEMENT * self.limit:g}"
            )
        return None

    def intact(self) -> bool:
        """Whether the inputs, and the memory on both sides of the output, are as they were."""
        return self._hash_surroundings() == self._untouched


class UncheckedCase(Case):
    """The inputs of a model that has no right output. Whatever runs, passes."""

    def fault(self, deviation: Deviation) -> None:
        return None
