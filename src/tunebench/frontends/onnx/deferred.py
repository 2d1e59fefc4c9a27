"""The nodes that are left for after the body, since their sizes depend on the data."""

from collections.abc import Mapping

from onnx import NodeProto

from tunebench.frontends.onnx.nodes import operator_of
from tunebench.frontends.onnx.ordering import names_read
from tunebench.frontends.onnx.reading import all_nodes
from tunebench.ir.values import Constant, Value

SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
SIZING_INPUTS = {
    "ConstantOfShape": slice(None),
    "Expand": slice(1, None),
    "OneHot": slice(1, 2),
    "Pad": slice(1, 2),
    "Range": slice(None),
    "Reshape": slice(1, None),
    "Slice": slice(1, None),
    "Split": slice(1, None),
    "Tile": slice(1, None),
    "TopK": slice(1, None),
} | dict.fromkeys(SELECTING, slice(None))
"""Those whose values decide the size of an operator's output."""


class Deferred:
    """The translation fills it in."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.written: set[str] = set()
        self.read: dict[str, Value] = {}
        """What they take from the body, and their constants."""

    def claims(self, node: NodeProto, values: Mapping[str, Value | None]) -> bool:
        if self.written and not self.written.isdisjoint(names_read(node)):
            return True
        if node.op_type in ("Loop", "Scan"):  # As over the images of a batch.
            return any(each.op_type in SELECTING for each in all_nodes([node]))
        sizing = node.input[SIZING_INPUTS.get(operator_of(node), slice(0))]
        return any((x := values.get(name)) and not isinstance(x, Constant) for name in sizing)

    def add(self, node: NodeProto) -> None:
        self.nodes.append(node)
        self.written.update(filter(None, node.output))

    @property
    def constants(self) -> dict[str, Constant]:
        return {name: x for name, x in self.read.items() if isinstance(x, Constant)}

    @property
    def from_the_body(self) -> dict[str, Value]:
        return {name: x for name, x in self.read.items() if not isinstance(x, Constant)}
