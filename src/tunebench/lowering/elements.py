"""Computes chosen elements of a value, without the memory that all of it would take."""

from collections.abc import Callable, Mapping

import numpy as np

from tunebench.ir.ops import called
from tunebench.ir.precision import Array
from tunebench.ir.values import Apply, Constant, Value, View, scalar, unreshaped

Given = Mapping[Value, Callable[[Array], Array]]


def elements(value: Value, places: Array, given: Given) -> Array:
    """`places` count through it in order. `given` has those of the inputs and boundaries."""
    value = unreshaped(value)
    if value in given:
        return given[value](places)
    if isinstance(value, Constant):
        if (number := scalar(value)) is not None:
            return np.broadcast_to(number, places.shape)
        return np.asarray(value.array.flat[places], float)
    if isinstance(value, Apply):
        operands = [elements(x, places, given) for x in value.inputs]
        with np.errstate(all="ignore"):
            return np.asarray(called(value.function, operands, value.element), float)
    assert isinstance(value, View)
    return _viewed(value, places, given)


def _viewed(view: View, places: Array, given: Given) -> Array:
    (source, *indices), access = view.inputs, view.access
    at, found, otherwise = np.full_like(places, access.offset), np.array(True), access.fill
    box = access.box or [(0, n) for n in view.shape]
    along = np.unravel_index(places, view.shape) if view.shape else ()
    for index, stride, (start, end) in zip(along, access.strides, box, strict=True):
        at += (index - start) * stride
        found = found & (start <= index) & (index < end)
    if indices:
        rows = elements(indices[0], places, given).astype(np.int64)
        found, otherwise = (-access.choices <= rows) & (rows < access.choices), np.nan
        at += rows % access.choices * access.choice_stride
    at = np.where(found, at, 0)
    if source.size < len(places):  # A broadcast, whose few elements are computed once each.
        return np.where(found, elements(source, np.arange(source.size), given)[at], otherwise)
    return np.where(found, elements(source, at, given), otherwise)
