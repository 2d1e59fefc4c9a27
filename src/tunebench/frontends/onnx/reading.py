"""An ONNX file: its nodes, its checked tensors, and the dimensions that it leaves open."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from graphlib import CycleError
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from tunebench.errors import UnknownArchitectureError, WeightsFileError
from tunebench.files import digest
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.frontends.onnx.branches import rename_in_branches
from tunebench.frontends.onnx.fixed_tensors import FixedTensors
from tunebench.frontends.onnx.ordering import sort_nodes
from tunebench.frontends.sources.companions import external_tensors, inside, onnx_parts, read_onnx
from tunebench.frontends.sources.formats import check_weights_file
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array, Math
from tunebench.limits import GRAPH_NODES, TENSOR_ELEMENTS

MEND = "Fetch or export it again."
QUANTISED = re.compile("[Qq]uantize|^Q[A-Z]|Integer|NBits")
"""In the names of ONNX's operators and of ONNX Runtime's."""
RANDOM = ("Random", "Bernoulli", "Multinomial")
"""Prefixes of operators."""


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        yield from (each for attribute in node.attribute for each in all_nodes(attribute.g.node))


def dtype_of(element: int) -> np.dtype[np.generic] | None:
    """None for a type that is not a real number."""
    try:
        dtype: np.dtype[np.generic] = helper.tensor_dtype_to_np_dtype(element)
    except KeyError:
        return None
    usual = dtype.kind in "biuf" and dtype.isbuiltin == 1
    return dtype if usual or element == TensorProto.BFLOAT16 else None


def math_of(graph: onnx.GraphProto) -> Math:
    """What a file computes in. Weights that are stored in 16 bits, and cast, do not count."""
    types = {each.name: each.type.tensor_type.elem_type for each in graph.input}
    types |= {each.name: each.data_type for each in graph.initializer}
    used = {types.get(name) for node in graph.node if node.op_type != "Cast" for name in node.input}
    if TensorProto.BFLOAT16 in used:
        return "bf16"
    return "fp16" if TensorProto.FLOAT16 in used else "fp32"


@dataclass(frozen=True)
class Declared:
    """An input. A dynamic dimension goes by its name."""

    name: str
    element: int
    dimensions: tuple[int | str, ...]
    has_rank: bool = True
    """If not, it may have any shape."""

    @property
    def integral(self) -> bool:
        return helper.tensor_dtype_to_np_dtype(self.element).kind in "biu"

    def fed(self, shape: Shape) -> Shape:
        """That of a caller's array, in which a scalar has one axis, as the file takes it."""
        return shape[: len(self.dimensions)] if self.has_rank else shape

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(sizes[each] if isinstance(each, str) else each for each in self.dimensions)


class OnnxFile(Checkpoint):
    """All of it is read here, so that what later happens on the disk changes nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), {}, {})
        self.path, self.model = path, read_onnx(path)
        if not (self.model.graph.output and self.model.opset_import):
            raise self.damaged("it has no graph, or is cut short")
        parts = onnx_parts(self.model, path)
        GRAPH_NODES.check(self._node_count(), f"The graph of {path}")
        if self.model.functions:
            try:
                self.model = inliner.inline_local_functions(self.model)
            except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
                raise self.damaged(str(error)) from error
        self.opsets = {each.domain: each.version for each in self.model.opset_import}
        self.opset = self.opsets.get("", self.opsets.get("ai.onnx", 0))
        self.operators = {str(node.op_type) for node in all_nodes(self.model.graph.node)}
        self.quantised = any(map(QUANTISED.search, self.operators))
        stored = {tensor.name for tensor in self.model.graph.initializer}
        given = [x for x in self.model.graph.input if x.name not in stored]
        if odd := [str(x.name) for x in given if dtype_of(x.type.tensor_type.elem_type) is None]:
            raise UnknownArchitectureError(
                f"The input {' and '.join(odd)} of {self.origin} is not a tensor of real numbers. "
                "Export the model with such inputs alone."
            )
        self.inputs = list(map(self._declared, given))
        self._tidy()
        self.fixed = FixedTensors(self.model.graph.node)
        if not self.inputs:
            raise UnknownArchitectureError(f"{path} takes no input, so there is nothing to tune.")
        for part in parts:
            check_weights_file(part)
        self._nbytes = sum(each.stat().st_size for each in (path, *parts))
        for tensor in external_tensors(self.model) if parts else ():
            with self._reading(tensor):
                tensor.raw_data = self._external_bytes(tensor)
            tensor.ClearField("data_location")
        self.identity = digest(
            chunk for each in (path, *parts) for chunk in OpenFile(each).chunks()
        )

    def for_a_session(self, more_outputs: Iterable[str] = ()) -> bytes | str:
        """The model as it was read, for ONNX Runtime. Past protobuf's 2 GB, it is the path."""
        if self._nbytes > 0.9 * onnx.checker.MAXIMUM_PROTOBUF:
            return str(self.path)
        listed, more = {y.name for y in self.model.graph.output}, onnx.ModelProto()
        for name in (name for name in more_outputs if name not in listed):
            more.graph.output.add(name=name)
        return bytes(self.model.SerializeToString() + more.SerializeToString())  # They merge.

    def without_stated_shapes(self) -> bytes | str:
        """As `for_a_session`. Tools leave the shapes of one size behind, and ONNX Runtime's
        rewrites would take those to hold at every size."""
        if isinstance(content := self.for_a_session(), str):
            return content
        model = onnx.ModelProto.FromString(content)
        inputs = {x.name for x in model.graph.input}
        for info in (*model.graph.value_info, *model.graph.output):
            if info.type.HasField("tensor_type") and info.name not in inputs:
                info.type.tensor_type.ClearField("shape")
        return bytes(model.SerializeToString())

    def damaged(self, why: str) -> WeightsFileError:
        return WeightsFileError(f"{self.origin} is not a valid ONNX model: {why}. {MEND}")

    def _tidy(self) -> None:
        """Sorts the nodes, makes names unique, and keeps one of an output that is listed twice."""
        graph = self.model.graph
        written = [x.name for x in (*self.inputs, *graph.initializer)]
        written += (name for node in graph.node for name in node.output if name)
        if twice := [name for name, count in Counter(written).items() if count > 1]:
            raise self.damaged(f"{twice[0]} is written twice")
        try:
            sort_nodes(graph)
        except CycleError as error:
            cycle = error.args[1]
            raise self.damaged(f"its nodes form a cycle: {cycle[0]} depends on itself") from error
        rename_in_branches(graph)
        listed = [y.name for y in graph.output]
        for place in reversed(range(len(listed))):
            if listed.index(listed[place]) < place:
                del graph.output[place]

    def _node_count(self) -> int:
        """With its functions written out, which is counted before it is done."""
        functions = {(each.domain, each.name): each.node for each in self.model.functions}
        counts: dict[tuple[str, str], int] = {}

        def weight(node: onnx.NodeProto, depth: int) -> int:
            if depth > 100:
                raise self.damaged("its functions call each other without end")
            if (key := (node.domain, node.op_type)) in functions and key not in counts:
                counts[key] = sum(weight(each, depth + 1) for each in functions[key])
            inner = (each for attribute in node.attribute for each in attribute.g.node)
            return counts.get(key, 1) + sum(weight(each, depth + 1) for each in inner)

        return sum(weight(node, 0) for node in self.model.graph.node)

    def _declared(self, info: onnx.ValueInfoProto) -> Declared:
        kind = info.type.tensor_type
        if not isinstance(info.name, str):
            raise self.damaged("a name is not text")

        def dimension(axis: int, size: onnx.TensorShapeProto.Dimension) -> int | str:
            if size.HasField("dim_value") and size.dim_value >= 0:
                return int(size.dim_value)
            unnamed = f"{info.name}.{axis}" if axis else "batch"
            return str(size.dim_param).strip("?") or unnamed

        sizes = tuple(dimension(*each) for each in enumerate(kind.shape.dim))
        return Declared(info.name, kind.elem_type, sizes, kind.HasField("shape"))

    def array(self, tensor: TensorProto) -> Array:
        with self._reading(tensor):
            values: Array = numpy_helper.to_array(tensor)
        return values

    @contextmanager
    def _reading(self, tensor: TensorProto) -> Iterator[None]:
        TENSOR_ELEMENTS.check(prod(tensor.dims), f"{self.origin}: tensor {tensor.name}")
        try:
            yield
        except (KeyError, TypeError, ValueError, OSError, OverflowError) as error:
            raise self.damaged(f"tensor {tensor.name} cannot be read ({error})") from error

    def _external_bytes(self, tensor: TensorProto) -> bytes:
        place = {each.key: each.value for each in tensor.external_data}
        path = inside(self.path.parent, str(place["location"]), self.path)
        needed = prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        offset, length = int(place.get("offset", 0)), int(place.get("length", needed))
        if not 0 <= offset <= offset + length <= path.stat().st_size:
            raise WeightsFileError(
                f"{path} is cut short: tensor {tensor.name} ends at byte {offset + length:,}, and "
                f"the file at {path.stat().st_size:,}. {MEND}"
            )
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
