"""Gets round what PyTorch's exporter fails at, or writes in a way that cannot be run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor
from torch.export import _patches


def _subtracted_from(x: Tensor, other: Any) -> Tensor:
    """The exporter crashes on `1.0 - mask` where the mask holds integers."""
    return torch.rsub(x.to(torch.result_type(x, other)), other)


def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    """It has no translation of `cdist`."""
    if p != 2 or compute_mode.startswith("donot"):
        norms: Tensor = torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)
        return norms
    squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :]
    return (squares - 2 * x1 @ x2.mT).clamp(min=0).sqrt()


SUBSTITUTES: dict[object, Callable[..., Any]] = {
    Tensor.__rsub__: _subtracted_from,
    torch.cdist: _distances,
}


class Substituting(torch.overrides.TorchFunctionMode):
    """Inside it, each of the `SUBSTITUTES` is called in place of PyTorch's function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return SUBSTITUTES.get(func, func)(*args, **kwargs or {})


@contextmanager
def recurrence_as_loops() -> Iterator[None]:
    """Otherwise PyTorch unrolls an LSTM or a GRU, which fixes the length."""
    with (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        yield


def expand_key_masks(graph: Any) -> None:
    """ONNX Runtime's Attention needs a row of its mask for each query."""
    for node in [each for each in graph if each.op_type == "Attention" and each.inputs[3:]]:
        queries, _, _, mask, *_ = node.inputs
        if mask and mask.shape and mask.shape[-2:-1] == (1,):
            added = ir.tape.Tape()
            rows = added.op("Shape", [queries], {"start": -2, "end": -1})
            one = added.op("Constant", [], {"value_ints": [1]})
            shape = added.op("Concat", [rows, one], {"axis": 0})
            node.replace_input_with(3, added.op("Expand", [mask, shape]))
            graph.insert_before(node, added.nodes)
