"""The text by which plans and shards know an operation, and so a model.

Stored files hold hashes of it, so it is part of their format: the key of an operation that was
released must never change. tests/fixtures holds such files.
"""

from dataclasses import fields, is_dataclass
from typing import Any

from tunebench.ir import ops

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
IMPLIED = {"Recurrence": "hidden layers bare", "WordEmbedding": "positioned"}


def kind_of(value: Any, in_decoder: bool = False) -> str:
    """Its class's name, except that format 1 has other names for operations with some options."""
    match value:
        case ops.Conv() if value.options & {"groups", "dilation"}:
            return "GroupedConv"
        case ops.Linear() if in_decoder or value.options & {"eps", "gated", "biased"}:
            return "Projection"
        case ops.Attention(length=int()):
            return "CausalAttention"
        case ops.TokenEmbedding(positioned=False):
            return "WordEmbedding"
        case ops.Lstm(bare=True):
            return "Recurrence"
    return type(value).__name__


def key_of(value: Any, in_decoder: bool = False) -> str:
    """A field at its default adds nothing, so adding a field changes no existing key."""
    if isinstance(value, tuple):
        return f"({', '.join(map(key_of, value))}{',' * (len(value) == 1)})"
    if not is_dataclass(value):
        return repr(value)
    kind = kind_of(value, in_decoder)
    always, implied = (table.get(kind, "").split() for table in (ALWAYS_SPELLED, IMPLIED))
    given = [f.name for f in fields(value) if getattr(value, f.name) != f.default]
    names = dict.fromkeys(name for name in (*always, *given) if name not in implied)
    return f"{kind}({', '.join(f'{name}={key_of(getattr(value, name))}' for name in names)})"
