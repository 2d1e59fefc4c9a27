"""The tensors that no size changes. A file's first translation reads and folds them for all."""

from collections.abc import Iterable

import numpy as np
import onnx

from tunebench.frontends.onnx.ordering import names_read
from tunebench.ir.precision import Array


class FixedTensors:
    def __init__(self, nodes: Iterable[onnx.NodeProto]) -> None:
        self.arrays: dict[str, Array] = {}
        self._widened: dict[str, Array] = {}
        self._right_operands = {b for x in nodes if x.op_type == "MatMul" for b in x.input[1:]}

    def has_all(self, names: Iterable[str]) -> bool:
        return all(name in self.arrays for name in names if name)

    def keep(self, name: str, values: Array) -> Array:
        """A product's matrix is kept in the order that its boundary has, so that they share it."""
        is_matrix = name in self._right_operands and values.ndim == 2
        self.arrays[name] = kept = np.asfortranarray(values) if is_matrix else values
        return kept

    def in_float32(self, name: str, values: Array) -> Array:
        if values is not self.arrays.get(name):
            return values.astype(np.float32)
        if name not in self._widened:
            self._widened[name] = values.astype(np.float32)
        return self._widened[name]

    def forget_unread(self, nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> None:
        """Of a tensor that was only folded into others, the shape and the type are left."""
        read = {name for x in nodes if not self.has_all(x.output) for name in names_read(x)}
        for name in self.arrays.keys() - read - set(outputs):
            values = self.arrays[name]
            self.arrays[name] = np.broadcast_to(np.zeros((), values.dtype), values.shape)
            self._widened.pop(name, None)
