"""Implementations of ONNX that are not ours, run on a file as it was when we read it."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tunebench.frontends.onnx import host_operators
from tunebench.frontends.onnx.nodes import Node
from tunebench.frontends.onnx.reading import OnnxFile, dtype_of
from tunebench.frontends.onnx.translation import REDEFINED
from tunebench.ir.graph import Tensor
from tunebench.ir.precision import Array
from tunebench.ir.values import known

LARGE_WEIGHT = 1024
"""In elements. Smaller ones may be shapes, which an evaluator wants to see in the model."""
LOOPED = "AveragePool", "MaxPool", "ConvTranspose", "Resize"
LOOPED_OUTPUTS = 1 << 18
"""The reference evaluator computes those in Python loops, and needs seconds for this many."""


class CannotRun(Exception):
    """An evaluator lacks an operator or a type, or refuses the file or the inputs."""


def feeds_for(file: OnnxFile, inputs: Sequence[Tensor], item: Sequence[Array]) -> dict[str, Array]:
    return {
        x.name: np.asarray(values, dtype_of(x.element)).reshape(tensor.shape)
        for x, tensor, values in zip(file.inputs, inputs, item, strict=True)
    }


class Evaluator:
    """Large weights are fed like inputs, since a model past 2 GB cannot be serialised."""

    name: str

    def __init__(self, file: OnnxFile, part: onnx.GraphProto | None = None) -> None:
        """It runs all of the file, unless it is given a graph that was made from a part."""
        whole, self.weights = part or file.model.graph, dict[str, Array]()
        graph = helper.make_graph(whole.node, "model", [], whole.output)
        graph.sparse_initializer.extend(whole.sparse_initializer)
        for tensor in whole.initializer:
            dtype = dtype_of(tensor.data_type)
            if prod(tensor.dims) > LARGE_WEIGHT and dtype is not None and dtype.kind in "biuf":
                self.weights[tensor.name] = file.array(tensor)
                declared = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                graph.input.append(declared)
            else:
                graph.initializer.append(tensor)
        stored = {tensor.name for tensor in whole.initializer}
        graph.input.extend(x for x in whole.input if x.name not in stored)
        model = helper.make_model(
            graph,
            opset_imports=file.model.opset_import,
            functions=file.model.functions,
            ir_version=max(file.model.ir_version, 4),  # Before it, every weight was an input too.
        )
        try:
            self._session = self._open(model)
        except ImportError:
            raise
        except Exception as error:  # Their errors share no base class.
            raise CannotRun(error) from error

    def _open(self, model: onnx.ModelProto) -> Any:
        raise NotImplementedError

    def run(self, feeds: Mapping[str, Array]) -> list[Any]:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                return list(self._session.run(None, self.weights | dict(feeds)))
        except Exception as error:
            raise CannotRun(error) from error


class OnnxRuntime(Evaluator):
    """On the CPU, with its rewrites turned off. Raises ImportError if it is not installed."""

    name = "ONNX Runtime"

    def _open(self, model: onnx.ModelProto) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )


class OnnxReference(Evaluator):
    name = "ONNX's reference evaluator"

    def _open(self, model: onnx.ModelProto) -> Any:
        return ReferenceEvaluator(model)


class NumPyEvaluator(Evaluator):
    """The reference evaluator, with some operators of our own. So it is no judge."""

    name = "NumPy"

    def _open(self, model: onnx.ModelProto) -> Any:
        return ReferenceEvaluator(model, new_ops=host_operators.OPERATORS)


def fit_to_judge(nodes: Sequence[Node]) -> Iterator[type[Evaluator]]:
    """The best first, less those that are known to be wrong on these nodes, or to take minutes."""
    if not any(map(_misleads_onnx_runtime, nodes)):
        yield OnnxRuntime
    loops = (each for each in nodes if each.operator in LOOPED and each.has_all_shapes)
    looped = sum(each.outputs[0].size for each in loops)
    if looped <= LOOPED_OUTPUTS and not any(map(_misleads_the_reference, nodes)):
        yield OnnxReference


def _misleads_onnx_runtime(node: Node) -> bool:
    """Where it differs from ONNX's own cases."""
    if node.operator == "Attention":  # Its masked scores are finite.
        return bool(node.outputs[3:]) and node.attributes.get("qk_matmul_output_mode") == 2
    if node.operator == "Mod":  # Up to 1.30, it rounds integers to doubles for `fmod`.
        return bool(node.attributes.get("fmod")) and any(x and x.wide for x in node.inputs)
    return (  # It pads a dilated pool as if it were not dilated.
        node.operator in ("AveragePool", "MaxPool")
        and node.attributes.get("auto_pad", "").startswith("SAME")
        and max(node.attributes.get("dilations") or [1]) > 1
    )


def _misleads_the_reference(node: Node) -> bool:
    """Where it differs from the standard's text and from ONNX Runtime."""
    if node.opset < REDEFINED.get(node.operator, 0):
        return True
    match node.operator if node.has_all_shapes else None:
        case "ConvTranspose":
            return bool(node.attributes.get("group", 1) > 1)
        case "AveragePool" | "MaxPool":  # It is right on an image that is padded evenly.
            pads = node.attributes.get("pads", ())
            usual = len(pads) == 4 and len(set(pads)) == 1 and not node.attributes.get("ceil_mode")
            return (any(pads) and not usual) or node.attributes.get("auto_pad") == "SAME_LOWER"
        case "OneHot":  # It does not truncate indices that are floats.
            return not node.inputs[0].integral
        case "GatherElements":
            return bool(node.inputs[0].shape != node.inputs[1].shape)
        case "Slice":  # Going backwards from before the start.
            backwards = min(node.integers(4) or [1]) < 0
            return backwards and min(node.integers(1)) < -1
        case "Resize":  # It rounds lengths and places otherwise, unless the scales are exact.
            scales = np.divide(node.outputs[0].shape, node.inputs[0].shape).tolist()
            scales += [n for x in node.inputs[2:3] if x for n in known(x, "scales").tolist()]
            return not set(scales) <= {1, 2, 4, 8, 16, 32}
    return False
