"""The operators that ONNX Runtime's optimisers and quantiser write, which ONNX does not define.

Their functions are written as those of ONNX's own operators are.
"""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from tunebench.frontends.onnx.operators import reductions
from tunebench.frontends.onnx.operators.microsoft import attention, fused, quantised

DOMAIN = "com.microsoft"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        f"{DOMAIN}.{name}": function
        for family in (attention, fused, quantised)
        for name, function in family.OPERATORS.items()
    },
    # It writes these two in ONNX's domain, whatever the opset.
    "LayerNormalization": reductions.OPERATORS["LayerNormalization"],
    "SimplifiedLayerNormalization": reductions.OPERATORS["RMSNormalization"],
}
TYPED_LIKE = {
    **dict.fromkeys(("DequantizeLinear", "QLinearConcat", "QLinearWhere"), 1),
    **dict.fromkeys(("QuantizeLinear", "MatMulIntegerToFloat", "GatherBlockQuantized"), 2),
    **dict.fromkeys(("QAttention", "EmbedLayerNormalization"), 2),
    **dict.fromkeys(("QGemm", "QEmbedLayerNormalization"), 8),
}
"""The input whose type the outputs have, where that is not the first."""


def output_type(name: str, place: int, types: Sequence[int]) -> int:
    """From the `types` of its inputs, among which 0 is one that is left out."""
    match name, place:
        case "EmbedLayerNormalization" | "QEmbedLayerNormalization", 1:
            return TensorProto.INT32
    like = TYPED_LIKE.get(name, 0)
    unless_left_out = TensorProto.UINT8 if name == "QuantizeLinear" else TensorProto.FLOAT
    return (types[like] if like < len(types) else 0) or unless_left_out
