"""Shows that all that lies between an attention's scores and its softmax is a scale and a mask.

Exporters build masks in many ways, so this tries the steps on numbers.
"""

from collections.abc import Hashable, Iterator, Sequence
from math import prod

import numpy as np

from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Apply,
    Computed,
    Constant,
    Input,
    Value,
    View,
    in_order,
    reshaped,
    scalar,
    source_of,
    unreshaped,
)
from tunebench.lowering.elements import Given, elements
from tunebench.lowering.idioms import factors

HIDDEN = -5000
"""A score under this has no share in a softmax."""
RATIONAL = {"add", "subtract", "multiply", "divide", "where"}
TRIED_FIRST, TRIED = 1 << 12, 1 << 22
"""A few scores refute most steps. The rest are tried on all, or on a sample of so many."""
Trials = dict[Hashable, float | None]
"""The scale that each found. A model's layers mostly repeat one."""


def _is_stored_mask(x: Value) -> bool:
    """A front end may compute a mask, and have it stored in the type that the kernels read."""
    match x:
        case Apply(function="cast", wide="int64", inputs=(Apply(function="less"),)):
            return True
    return False


def _is_given(x: Value) -> bool:
    return isinstance(x, Input | Computed) or _is_stored_mask(x)


def since_boundaries(value: Value) -> list[Value]:
    return in_order(value, lambda x: () if _is_given(x) else x.inputs)


def scale_and_mask(
    logits: Value, scores: Value, shape: Shape, tried: Trials
) -> tuple[float, list[Value]] | None:
    """`shape` is that of the scores: [count, heads, length, length]."""
    scale, others = factors(unreshaped(logits))
    if list(map(unreshaped, others)) == [scores]:
        return scale, []
    between, rows = since_boundaries(logits), (shape[0], shape[-1])
    masks = [x for x in between if _is_given(x) and x is not scores]
    fit = (not isinstance(x, Computed) and x.integral and x.shape == rows for x in masks)
    if len(masks) > 1 or not all(fit):
        return None
    following = {scores}
    for value in (x for x in between if following & set(x.inputs)):
        rational = isinstance(value, Apply) and value.function in RATIONAL
        if not rational and unreshaped(value) is value:
            return None
        following.add(value)

    if (key := (shape, *_steps(between, scores))) not in tried:
        terms = [x for each in following - {scores} for x in each.inputs if x not in following]
        tried[key] = None
        for places in _places(shape, terms):
            tried[key] = _scale_at(places, logits, scores, masks, shape)
            if tried[key] is None:
                break
    return None if (found := tried[key]) is None else (found, masks)


def _steps(between: Sequence[Value], scores: Value) -> list[Hashable]:
    """Equal where two layers do the same to their scores."""
    numbers = {x: number for number, x in enumerate(between)}

    def step(x: Value) -> Hashable:
        if _is_given(x):
            return "scores" if x is scores else x
        if isinstance(x, Apply | View):
            what = x.access if isinstance(x, View) else (x.function, x.element)
            return what, x.shape, *map(numbers.get, x.inputs)
        return x if (number := scalar(x)) is None else number

    return list(map(step, between))


def _places(shape: Shape, terms: Sequence[Value]) -> Iterator[Array]:
    """Those of each trial. One head, or one query, stands for all that meet the same terms."""
    if prod(shape) <= TRIED_FIRST:
        yield np.arange(prod(shape))
        return
    yield (rng := np.random.default_rng(0)).integers(0, prod(shape), TRIED_FIRST)

    def varies(term: Value, axis: int) -> bool:
        x = term if term.shape == shape else reshaped(term, shape)
        return bool((x.array if isinstance(x, Constant) else source_of(x)[1]).strides[axis])

    sizes = [
        n if axis in (0, 3) or any(varies(x, axis) for x in terms) else 1
        for axis, n in enumerate(shape)
    ]
    count = prod(sizes)
    chosen = np.arange(count) if count <= TRIED else rng.integers(0, count, TRIED)
    yield np.ravel_multi_index(np.unravel_index(chosen, sizes), shape)


def _scale_at(
    places: Array, logits: Value, scores: Value, masks: Sequence[Value], shape: Shape
) -> float | None:
    rng, count, length = np.random.default_rng(0), shape[0], shape[-1]
    raw, some = rng.uniform(1, 2, len(places)), rng.random(count * length) < 0.5
    keys = places // (scores.size // count) * length + places % length
    ratios = np.empty(0)
    for kept in (some, ~some) if masks else (np.ones_like(some),):
        given: Given = {scores: lambda _: raw, **dict.fromkeys(masks, kept.astype(float).take)}
        found, shown = elements(logits, places, given), kept[keys]
        if not (found[~shown] < HIDDEN).all():
            return None
        ratios = np.append(ratios, found[shown] / raw[shown])
    scaled = np.isfinite(ratios).all() and np.ptp(ratios) <= 1e-9 * abs(ratios[0])
    # Without the trial's own rounding, every length folds the same number into the weights.
    return float(f"{ratios[0]:.12g}") if scaled else None
