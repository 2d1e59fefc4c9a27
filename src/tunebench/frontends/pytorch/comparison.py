"""Compares a module's own outputs with ours."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tunebench.frontends.pytorch.calls import HALVES, RESULT, ModuleCall
from tunebench.ir.precision import PRECISIONS, Array, Math

LEAST_LIMIT = 1e-3
"""Both sides round in float32, and a deep model may amplify that. A misreading is far larger."""
NEGLIGIBLE = 1e-6
NEAR_TIES = 0.01
"""The share of integers or booleans that rounding may change."""


def as_numpy(x: Tensor) -> Array:
    values: Array = (x.float() if x.dtype == torch.bfloat16 else x).detach().cpu().numpy()
    return values


def math_of(call: ModuleCall) -> Math:
    """The coarsest that the module may compute in. On a GPU, convolutions use tf32 unasked."""
    tensors = [*call.parameters(), *call.inputs.values()]
    types = {x.dtype for x in tensors}
    for math in (math for dtype, math in HALVES.items() if dtype in types):
        return math
    return "tf32" if any(x.is_cuda for x in tensors) else "fp32"


def limit_for(call: ModuleCall, *others: Math) -> float:
    return max(LEAST_LIMIT, *(PRECISIONS[each].model_error for each in (math_of(call), *others)))


def difference(theirs: Mapping[str, Tensor], ours: Sequence[Array], limit: float) -> str | None:
    """How the first output that is wrong differs."""
    for (name, tensor), got in zip(theirs.items(), ours, strict=True):
        right = as_numpy(tensor)
        if got.shape != (right.shape or got.shape) or got.size != right.size:
            return f"{name or RESULT} has shape {list(got.shape)}, not {list(right.shape)}"
        # An output may be in half precision though the weights are not, as after autocast.
        allowed = max(limit, PRECISIONS[HALVES.get(tensor.dtype, "fp32")].model_error)
        if right.size and (fault := _wrong_values(right.ravel(), got.ravel(), allowed)):
            return f"{name or RESULT} {fault}"
    return None


def _wrong_values(right: Array, got: Array, limit: float) -> str | None:
    if right.dtype.kind != "f":
        share = float(np.mean(got != right))
        return f"differs in {share:.0%} of its values" if share > max(NEAR_TIES, limit) else None
    # A masked score may be the type's lowest number, which would hide every other error.
    ordinary = np.abs(right) < np.finfo(right.dtype).max / 2
    if np.any(np.sign(got[~ordinary]) * np.sign(right[~ordinary]) <= 0):
        return "lacks the infinities"
    right, got = right[ordinary].astype(np.float64), got[ordinary]
    error, size = float(np.linalg.norm(got - right)), float(np.linalg.norm(right))
    if error <= limit * size + NEGLIGIBLE * np.sqrt(right.size):
        return None
    return f"is off by {error / max(size, NEGLIGIBLE):.2g} of its size"
