"""Chooses random inputs on which a `Map` is well conditioned, so that its check is fair."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from tunebench.ir.graph import Content, Tensor
from tunebench.ir.ops import (
    COMPARISONS,
    ROUNDINGS,
    AfterMap,
    Call,
    Load,
    Map,
    Reduce,
    Weights,
    call_on,
)
from tunebench.ir.precision import LARGEST_HALF, PRECISIONS, Array
from tunebench.ir.random_inputs import sample_item

NEED_POSITIVE = {"log", "sqrt", "power", "divide"}
DISCONTINUOUS = COMPARISONS | ROUNDINGS | {"fmod", "modulo"}
FEW = 16
"""So few results may all nearly cancel, and then the rounding of inputs is all that shows."""
PLACES = 2003
"""How many elements are tried. A prime, so that few strides meet the same values twice."""
LARGEST_ERROR = {
    np.float16: PRECISIONS["fp16"].boundary_error / 3,
    np.float32: PRECISIONS["fp32"].boundary_error / 3,
}
"""By the type that tensors are stored in."""
LINES = 16
"""How many results of a reduction, or rows of a norm, are tried."""
LONGEST_LINE = 4096
"""A longer sum is estimated from so many of its terms."""
HEADROOM = 8
"""The results that are not tried may be this much larger."""


def with_trial_contents(
    op: Map, inputs: Sequence[Tensor], output: Tensor, weights: Weights, masks: bool
) -> list[Tensor]:
    """`inputs` with the first contents on which `op` is well conditioned, or else the likeliest.

    Only one that `masks` may give numbers beyond fp16.
    """
    choices = list(_choices(op, inputs))
    fair = (each for each in choices if _is_well_conditioned(op, each, output, weights, masks))
    return next(fair, choices[0])


def fair_inputs(op: AfterMap, inputs: Sequence[Tensor], weights: Weights) -> list[Tensor] | None:
    """As `with_trial_contents`. None where the two operations can only be checked apart."""
    return next((x for x in _choices(op.first, inputs) if _is_fair_together(op, x, weights)), None)


def _likeliest(op: Map) -> Content:
    functions = {
        step.function
        for each in op.maps
        for step in each.steps
        if isinstance(step, Call)
        if step.function != "divide" or not isinstance(each.steps[step.arguments[1]], float)
    }
    if functions & NEED_POSITIVE:
        return "positive"
    return "coarse" if functions & DISCONTINUOUS or prod(op.shape) < FEW else "values"


def _choices(op: Map, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    def holding(content: Content) -> list[Tensor]:
        return [replace(x, content=content) if x.content == "values" else x for x in inputs]

    yield holding(_likeliest(op))
    yield holding("coarse")
    yield (positive := holding("positive"))
    for larger in positive:  # As a mean square is larger than a squared mean.
        yield [replace(x, content="counts") if x is larger else x for x in positive]
    yield [replace(x, content="counts") for x in inputs]
    yield [replace(x, vocabulary=1) if x.content == "integers" else x for x in positive]
    for content in ("negative", "small", "large"):  # As log(-x), asin(9 x) and log(x - 9) need.
        yield holding(content)
        for odd in (x for x in positive if x.content == "positive" and positive[1:]):
            yield [replace(x, content=content) if x is odd else x for x in positive]


def _drawn(inputs: Sequence[Tensor], rng: np.random.Generator) -> list[Array]:
    return [sample_item(replace(x, shape=(PLACES,), count=1), rng) for x in inputs]


def _stored(values: Array, tensor: Tensor, element: type) -> Array:
    return values if tensor.element else values.astype(element)


def _is_well_conditioned(
    op: Map, inputs: Sequence[Tensor], output: Tensor, weights: Weights, masks: bool
) -> bool:
    """Whether a faultless kernel would pass its check in fp16 with ease."""
    rng = np.random.default_rng(0)
    places = np.array([rng.integers(0, n, PLACES) for n in op.shape])
    # Each place stands for another item, so that even one element meets many values.
    given, items = _drawn(inputs, rng), np.arange(PLACES)
    stored = [_stored(v, x, np.float16) for v, x in zip(given, inputs, strict=True)]
    with np.errstate(all="ignore"):
        exact = _at(items, places, op, given, weights, np.float64).astype(float)
        rounded = _stored(_at(items, places, op, stored, weights, np.float32), output, np.float16)
        fits = ~(np.abs(exact) > LARGEST_HALF)  # NaN stays in, and fails the comparison.
        error, size = (np.linalg.norm(x[fits]) for x in (rounded - exact, exact))
    return bool((masks or fits.all()) and error <= LARGEST_ERROR[np.float16] * size)


def _is_fair_together(op: AfterMap, inputs: Sequence[Tensor], weights: Weights) -> bool:
    """A sum may outgrow fp16, and a norm may leave nothing of a row but its rounding errors."""
    rng, is_reduction = np.random.default_rng(0), isinstance(op.then, Reduce)
    outer, length, inner = op.form if is_reduction else (prod(op.form[:-1]), op.form[-1], 1)
    tried = min(length, LONGEST_LINE)
    starts = rng.integers(0, outer, LINES) * length * inner + rng.integers(0, inner, LINES)
    along = np.arange(tried) * length // tried * inner
    places = np.array(np.unravel_index((starts[:, None] + along).ravel(), op.first.shape))
    given, items = _drawn(inputs, rng), rng.integers(0, PLACES, LINES).repeat(tried)

    def results(values: Sequence[Array], real: type) -> Array:
        lines = _at(items, places, op.first, values, weights, real).reshape(LINES, tried)
        return np.asarray(op.then.formula(weights, lines))

    def computed_in(element: type) -> Array:
        stored = [_stored(v, x, element) for v, x in zip(given, inputs, strict=True)]
        return results(stored, np.float32).astype(element)

    with np.errstate(all="ignore"):
        exact = results(given, np.float64)
        largest = np.abs(exact).max() * (length / tried if op.then == Reduce("add") else 1)
        return bool(largest * HEADROOM <= LARGEST_HALF) and all(
            np.linalg.norm(computed_in(element) - exact) < limit * np.linalg.norm(exact)
            for element, limit in LARGEST_ERROR.items()
        )


def _at(
    items: Array, places: Array, op: Map, inputs: Sequence[Array], weights: Weights, real: type
) -> Array:
    """The result at `places` [axes, N] of `items` [N], from inputs that repeat their few values."""
    values = list[Array]()

    def load(step: Load) -> Array:
        access, source = step.access, step.source
        starts, ends = np.array(access.box or [(0, n) for n in op.shape]).T[..., None]
        at = access.offset + np.array(access.strides) @ (places - starts)
        found, otherwise = ((starts <= places) & (places < ends)).all(0), access.fill
        if step.index is not None:
            row = values[step.index]
            found, otherwise = (-access.choices <= row) & (row < access.choices), np.nan
            at += row.astype(np.int64) % access.choices * access.choice_stride
        if isinstance(source, Map):
            inner = np.array(np.unravel_index(at % prod(source.shape), source.shape))
            chosen = _at(items, inner, source, inputs, weights, real)
        else:
            tensor, item = (
                (weights[source], 0) if isinstance(source, str) else (inputs[source], items)
            )
            chosen = tensor[(at + item) % len(tensor)].astype(step.element or real)
        return np.where(found, chosen, np.array(otherwise).astype(chosen.dtype))

    for step in op.steps:
        if isinstance(step, Call):
            arguments = [values[each] for each in step.arguments]
            values.append(call_on(step.function, arguments, step.element, real))
        else:
            values.append(load(step) if isinstance(step, Load) else np.full(len(items), step, real))
    return values[-1]
