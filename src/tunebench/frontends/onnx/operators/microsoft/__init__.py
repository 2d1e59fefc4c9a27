"""The operators that ONNX Runtime's optimisers and quantiser write, which ONNX does not define.

Their functions are written as those of ONNX's own operators are.
"""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from tunebench.frontends.onnx.operators import reductions
from tunebench.frontends.onnx.operators.microsoft import attention, fused

DOMAIN = "com.microsoft"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        f"{DOMAIN}.{name}": function
        for family in (attention, fused)
        for name, function in family.OPERATORS.items()
    },
    # It writes these two in ONNX's domain, whatever the opset.
    "LayerNormalization": reductions.OPERATORS["LayerNormalization"],
    "SimplifiedLayerNormalization": reductions.OPERATORS["RMSNormalization"],
}


def output_type(name: str, place: int, types: Sequence[int]) -> int:
    """From the `types` of its inputs, among which 0 is one that is left out."""
    match name, place:
        case "EmbedLayerNormalization", 1:
            return TensorProto.INT32
        case "EmbedLayerNormalization", _:
            return types[2]
    return types[0]
