"""Adds a whole-model backend: the NumPy evaluator that comes with the onnx package."""

from tunebench.plugins import ArrayPeer


class OnnxReference(ArrayPeer):
    name = "onnx-reference"
    reads = (".onnx",)
    packages = ("onnx",)

    def build(self, commission, variant):
        from onnx.reference import ReferenceEvaluator  # Here, so that only its own jobs wait.

        evaluator = ReferenceEvaluator(str(commission.file))
        names = [port.tensor.name for port in commission.graph.inputs]
        return lambda *inputs: evaluator.run(None, dict(zip(names, inputs, strict=True)))
