"""The text by which plans and shards know an operation, and so a model.

Stored files hold hashes of it, so it is part of their format: the key of an operation that was
released must never change. tests/fixtures holds such files.
"""

from dataclasses import fields, is_dataclass
from typing import Any

ALWAYS_SPELLED = {
    "Access": "strides offset box fill choices choice_stride",
    "Conv": "channels window stride padding activation pool",
    "Filterbank": "bins frame hop fft preemphasis floor",
    "GroupedConv": "channels window stride padding activation dilation groups",
    "InstanceNorm": "eps activation",
    "Linear": "channels activation",
    "Load": "source access index",
    "MaxPool": "window stride padding",
    "Port": "tensor shape rows",
    "Projection": "channels eps gated biased",
    "Reduce": "function averaged",
    "Resample": "length taps function",
    "Result": "name shape rows",
    "Softmax": "logarithm",
    "StatsPool": "masks variance_floor",
    "Tensor": "name shape element content vocabulary count",
    "TokenEmbedding": "vocabulary channels padding_id",
    "WordEmbedding": "vocabulary channels step",
}
"""The fields that format 1 spells even at their defaults. Nothing is ever added to this."""


def key_of(value: Any) -> str:
    """A field at its default adds nothing, so adding a field changes no existing key."""
    if isinstance(value, tuple):
        return f"({', '.join(map(key_of, value))}{',' * (len(value) == 1)})"
    if not is_dataclass(value):
        return repr(value)
    kind = type(value).__name__
    always = ALWAYS_SPELLED.get(kind, "").split()
    given = [f.name for f in fields(value) if getattr(value, f.name) != f.default]
    names = dict.fromkeys([*always, *given])
    return f"{kind}({', '.join(f'{name}={key_of(getattr(value, name))}' for name in names)})"
