"""A graph as JSON, and back. It follows the dataclasses, so a new operation or field needs nothing.

A field at its default is left out, as in `keys`, so that adding one changes no stored graph.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from math import isfinite
from typing import Any

import numpy as np

from tunebench.ir import graph, ops, results
from tunebench.ir.graph import Boundary
from tunebench.ir.weights import AnyArray, LazyArray, LazyWeights

KIND = "@"
"""The key under which an object says what it is."""
CLASSES: dict[str, type] = {
    name: each
    for module in (ops, graph, results)
    for name, each in vars(module).items()
    if isinstance(each, type) and is_dataclass(each) and each is not LazyArray
}
"""All that decoding can make."""

StoreArray = Callable[[AnyArray, Boundary | None, str], Any]
"""Is given an array, with its boundary and its name there, and says where it has put it."""


def encode(value: Any, store: StoreArray, owner: Boundary | None = None, name: str = "") -> Any:
    match value:
        case LazyArray() | np.ndarray():
            return {KIND: "array", "at": store(value, owner, name)}
        case np.generic():
            return encode(value.item(), store)
        case float() if not isfinite(value):
            return {KIND: "float", "value": repr(value)}
        case None | int() | float() | str():
            return value
        case tuple():
            return [encode(each, store, owner, name) for each in value]
        case LazyWeights():
            return {KIND: "weights", "items": _items(value.data, store, owner)}
        case dict():
            return {KIND: "dict", "items": _items(value, store, owner)}
    kind = type(value).__name__
    assert is_dataclass(value) and kind in CLASSES, f"A graph with a {kind} cannot be stored."
    given = {
        each.name: getattr(value, each.name)
        for each in fields(value)
        if not _is_default(getattr(value, each.name), each.default)
    }
    return {KIND: kind, **_items(given, store, value if isinstance(value, Boundary) else owner)}


def _items(values: dict[str, Any], store: StoreArray, owner: Boundary | None) -> dict[str, Any]:
    return {name: encode(each, store, owner, name) for name, each in values.items()}


def _is_default(value: object, default: object) -> bool:
    """Keys tell 0.0 from 0, and kernels tell it from -0.0."""
    return type(value) is type(default) and repr(value) == repr(default)


def decode(tree: Any, fetch: Callable[[Any], AnyArray]) -> Any:
    """Raises `KeyError` for a class, and `TypeError` for a field, that is not known."""
    if isinstance(tree, list):
        return tuple(decode(each, fetch) for each in tree)
    if not isinstance(tree, dict):
        return tree
    match kind := tree[KIND]:
        case "array":
            return fetch(tree["at"])
        case "float":
            return float(tree["value"])
        case "weights" | "dict":
            items = {name: decode(each, fetch) for name, each in tree["items"].items()}
            return LazyWeights(items) if kind == "weights" else items
    return CLASSES[kind](**{name: decode(x, fetch) for name, x in tree.items() if name != KIND})
