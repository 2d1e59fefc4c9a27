"""The outputs of a model that we cannot compute, from ONNX Runtime with its rewrites turned off."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunebench.errors import UnknownArchitectureError
from tunebench.frontends.onnx.evaluators import CannotRun, OnnxRuntime, feeds_for
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.ir.graph import Tensor, UnsupportedModel
from tunebench.ir.precision import Array
from tunebench.ir.random_inputs import sample_item


class OrtReference:
    def __init__(self, file: OnnxFile, inputs: Sequence[Tensor], reasons: Sequence[str]) -> None:
        self._file, self._inputs, self._reasons = file, inputs, reasons
        try:
            self._evaluator = OnnxRuntime(file)
        except ImportError as error:
            advice = "For whole-model rows, `pip install onnxruntime`."
            raise self._refusal(advice) from error
        except CannotRun as error:
            raise self._refusal(f"ONNX Runtime cannot open it either: {error}") from error
        rng = np.random.default_rng(0)
        outputs = self._run([sample_item(tensor, rng) for tensor in inputs])
        names = (each.name for each in file.model.graph.output)
        self.shapes = {name: y.shape for name, y in zip(names, outputs, strict=True)}

    def _refusal(self, more: str) -> UnknownArchitectureError:
        return UnsupportedModel.refusal(self._file.origin, self._reasons, more)

    def _run(self, item: Sequence[Array]) -> list[Any]:
        try:
            outputs = self._evaluator.run(feeds_for(self._file, self._inputs, item))
        except CannotRun as error:
            raise self._refusal(f"ONNX Runtime cannot run it on random inputs: {error}") from error
        if not all(
            isinstance(y, np.ndarray) and y.dtype.kind in "biuf" and y.size for y in outputs
        ):
            raise self._refusal("Nor can its outputs be checked: one is empty, or not of numbers.")
        return outputs

    def solve(self, inputs: Sequence[Array]) -> Array:
        runs = [self._run(item) for item in zip(*inputs, strict=True)]
        if any([y.shape for y in outputs] != list(self.shapes.values()) for outputs in runs):
            raise self._refusal("Nor can its outputs be checked: their shapes depend on the data.")
        return np.array([np.concatenate([y.ravel() for y in outputs]) for outputs in runs], float)
