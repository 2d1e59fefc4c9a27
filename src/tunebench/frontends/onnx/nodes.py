"""A node as the translation met it, and its results where its inputs are constants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tunebench.ir.precision import Array
from tunebench.ir.values import Value, known

STANDARD = ("", "ai.onnx")


@dataclass(frozen=True)
class Node:
    """A value is None where it is left out, or where not even its shape is known."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Any]
    outputs: Sequence[Any]

    @property
    def operator(self) -> str:
        return operator_of(self.proto)

    @property
    def has_all_shapes(self) -> bool:
        names, values = (*self.proto.input, *self.proto.output), (*self.inputs, *self.outputs)
        return all(x for x, name in zip(values, names, strict=True) if name)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.proto)

    def integers(self, place: int, attribute: str = "") -> list[int]:
        """A constant input, or else the attribute that it was in earlier opsets."""
        given: Value | None = self.inputs[place] if place < len(self.inputs) else None
        if given:
            return [int(each) for each in known(given, attribute).ravel()]
        return list(self.attributes.get(attribute, ()))


def operator_of(node: onnx.NodeProto) -> str:
    """With its domain, unless that is ONNX's own."""
    return str(node.op_type) if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    def decoded(attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return [each.decode() for each in value]
        return value.decode() if attribute.type == attribute.STRING else value

    return {each.name: decoded(each) for each in node.attribute}


def evaluated(node: onnx.NodeProto, opset: int, feeds: Mapping[str, Array]) -> list[Any]:
    """The outputs that have a name, by ONNX's reference implementation."""
    sources = [helper.make_empty_tensor_value_info(name) for name in feeds if name]
    ends = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "fold", sources, ends)
    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(graph, opsets={node.domain: opset}).run(None, dict(feeds)))
