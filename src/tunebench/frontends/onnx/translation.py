"""Walks an ONNX graph at fixed sizes: folds what is constant, and turns the rest into values."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper, shape_inference

from tunebench.errors import SizeMismatchError
from tunebench.frontends.onnx import layouts
from tunebench.frontends.onnx.deferred import SELECTING, Deferred
from tunebench.frontends.onnx.fixed_tensors import FixedTensors
from tunebench.frontends.onnx.masked_fills import with_fills_as_choices
from tunebench.frontends.onnx.nodes import STANDARD, Node, attributes_of, evaluated, operator_of
from tunebench.frontends.onnx.number_types import assign_types, reach_of_type, wide_type
from tunebench.frontends.onnx.operators import OPERATORS, microsoft
from tunebench.frontends.onnx.operators.arithmetic import FLOATS, cast
from tunebench.frontends.onnx.operators.windows import slides
from tunebench.frontends.onnx.ordering import names_read, subgraphs
from tunebench.frontends.onnx.reading import RANDOM, OnnxFile, all_nodes, dtype_of
from tunebench.ir.ops import Scatter, Shape, TopK
from tunebench.ir.precision import Array
from tunebench.ir.values import (
    Computed,
    Constant,
    Declined,
    Input,
    Value,
    constant,
    in_order,
    reshaped,
)
from tunebench.limits import COMPUTED_ELEMENTS, TENSOR_ELEMENTS

IMPLEMENTED = ChainMap(OPERATORS, microsoft.OPERATORS)
OF_SHAPES = ("Shape", "Size")
USUALLY_FOLDED = (*OF_SHAPES, "CastLike", "ConstantOfShape", "Range")
NEVER_FOLDED = (*RANDOM, "If", "Loop", "Scan", "Sequence")
"""Prefixes. Their results vary, are not tensors, or may take for ever."""
FOLDED_BY_US = ("GatherElements", "Slice", "QuantizeLinear", "DequantizeLinear")
"""The reference errs on indices that are shorter than the data, and on a start before the first.
It lacks the quantisers of older opsets."""
REDEFINED = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "Resize": 11, "BatchNormalization": 14}
"""Folding knows only the meaning that each has had since that opset."""
OLDEST_OPSET = 7
"""Before it, operators broadcast by other rules."""
SHAPE_SIZED = 64
"""Inference is told the values of constants up to this size, since those may be shapes.
It refuses those in int32, though some operators take them."""
SIZED_BY_INT32 = ("Range", "OneHot")
AUTO_PADS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
WRONG_ARGUMENTS = ValueError, TypeError, IndexError, KeyError, ArithmeticError
REFUSED_BY_ONNX = shape_inference.InferenceError, onnx.checker.ValidationError
Inferred = tuple[int, Shape | None]


@cache
def _keywords(operator: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(operator).parameters.values()
    own = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    return own | _keywords(slides) if any(each.name == "window" for each in parameters) else own


def _type_name(element: int) -> str:
    names = TensorProto.DataType
    return str(names.Name(element)).lower() if element in names.values() else "unknown"


def _unnamed(value: Value) -> list[Value]:
    """What the latest node has made."""
    return [x for x in in_order(value, lambda x: () if x.name else x.inputs) if not x.name]


class Translation:
    """After something that is not implemented it goes on, so as to name all such at once."""

    def __init__(self, file: OnnxFile, sizes: Mapping[str, int], rules: int) -> None:
        self._file, self._reasons = file, dict[str, None]()
        self._chooses_layouts = rules >= layouts.ADDED_IN
        self.rules = 1
        """The earliest version of the lowering's rules that gives these values."""
        self._opset = file.opset
        self._elements = {x.name: x.element for x in file.inputs}
        self._lacking: dict[str, str] = {}
        self.inputs = [
            Input(shape=x.shape(sizes), name=x.name, integral=x.integral) for x in file.inputs
        ]
        self._values: dict[str, Value | None] = {x.name: x for x in self.inputs}
        """None where not even the shape is known."""
        self.nodes: list[Node] = []
        self.outputs: dict[str, Value] = {}
        """Those of the body: the file's own, and what the deferred nodes read."""
        self.deferred = Deferred()
        for x in self.inputs:
            dtype = self.dtype(x.name)
            x.reach, x.wide = reach_of_type(dtype), wide_type(dtype)
            self._check_size(x.name, x.shape)
            if not x.size:
                self._define(x.name, np.empty(x.shape, dtype))
        if not any(x.size for x in self.inputs):
            self._reasons["an empty input, with no other beside it"] = None
        if not OLDEST_OPSET <= self._opset <= onnx.defs.onnx_opset_version():
            self._reasons[f"opset {self._opset}"] = None
        else:
            self._walk(file.model.graph, file.fixed)
            names = [y.name for y in file.model.graph.output]
            if not self.deferred.written.isdisjoint(names):
                names = [name for name in names if name not in self.deferred.written]
                names += self.deferred.from_the_body
            self.outputs = {name: self._output(name) for name in names}

    @property
    def types(self) -> set[int]:
        """Those of all its tensors."""
        return set(self._elements.values())

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(self._reasons)

    def dtype(self, name: str) -> np.dtype[Any]:
        """That of a tensor, or float32 if it has none that we know."""
        return (
            np.dtype(np.float32)
            if (dtype := dtype_of(self._elements.get(name, 0))) is None
            else dtype
        )

    def _check_size(self, name: str, shape: Shape) -> None:
        TENSOR_ELEMENTS.check(prod(shape), f"{self._file.origin}: tensor {name}")

    def _read(self, name: str) -> Value | None:
        if name not in self._values:
            raise self._file.damaged(f"{name} is read before it is written")
        if name in self._lacking:
            self._reasons[self._lacking[name]] = None
        return self._values[name]

    def _output(self, name: str) -> Value:
        value = self._read(name)
        if value and dtype_of(self._elements[name]) is None:
            self._reasons[f"an output of type {_type_name(self._elements[name])} ({name})"] = None
        return value or constant(0)

    def _define(self, name: str, values: Array) -> None:
        self._values[name] = constant(values)
        self._elements[name] = helper.np_dtype_to_tensor_dtype(values.dtype)

    def _walk(self, graph: onnx.GraphProto, fixed: FixedTensors) -> None:
        for tensor in graph.initializer:
            if tensor.name not in fixed.arrays:
                fixed.keep(tensor.name, self._file.array(tensor))
            self._define(tensor.name, fixed.arrays[tensor.name])
        for sparse in graph.sparse_initializer:
            self._values[sparse.values.name] = None
            self._lacking[sparse.values.name] = "sparse weights"
        may_fill = "NonZero" in self._file.operators
        nodes = with_fills_as_choices(graph) if may_fill else graph.node
        for node in nodes:
            if self.deferred.claims(node, self._values):
                self._defer(node)
                continue
            try:
                self._translate_unless_fixed(node, fixed)
            except (*WRONG_ARGUMENTS, *REFUSED_BY_ONNX) as error:
                shapes = [list(x.shape) for name in node.input if (x := self._values.get(name))]
                raise SizeMismatchError(
                    f"{self._file.origin}: its {node.op_type} node {node.name!r} cannot take "
                    f"inputs of shapes {shapes}: "
                    f"{str(error).strip().rstrip('.')}. Check the dimensions, or export it again."
                ) from error
            self._record(node)
        fixed.forget_unread(nodes, (y.name for y in graph.output))

    def _defer(self, node: NodeProto) -> None:
        for each in all_nodes([node]):
            if each.domain not in STANDARD or each.op_type.startswith(RANDOM):
                self._reasons[operator_of(each)] = None
        for name in names_read(node):
            if name not in self.deferred.written and (x := self._read(name)):
                self.deferred.read[name] = x
        self.deferred.add(node)

    def _record(self, node: NodeProto) -> None:
        if node.op_type == "If" and isinstance(self._values[node.input[0]], Constant):
            return  # Its branch stands for it.
        inputs = [self._values.get(name) if name else None for name in node.input]
        outputs = [self._values.get(name) if name else None for name in node.output]
        self.nodes.append(Node(node, self._opset, inputs, outputs))

    def _translate_unless_fixed(self, node: NodeProto, fixed: FixedTensors) -> None:
        written = [name for name in node.output if name]
        if written and fixed.has_all(written):
            for name in written:
                self._define(name, fixed.arrays[name])
            return
        self._translate(node)
        if node.op_type != "If" and fixed.has_all(node.input):
            for name in written:
                if isinstance(x := self._values.get(name), Constant):
                    self._define(name, fixed.keep(name, x.array))

    def _translate(self, node: NodeProto) -> None:
        inputs = [self._read(name) if name else None for name in node.input]
        present = [x for x, name in zip(inputs, node.input, strict=True) if name]
        if node.domain not in STANDARD or not onnx.defs.has(node.op_type, self._opset):
            return self._translate_without_schema(node, inputs)
        if onnx.defs.get_schema(node.op_type, self._opset).deprecated:
            return self._decline(node, f"{node.op_type} in opset {self._opset}, which withdrew it")
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return self._define(node.output[0], self._file.array(node.attribute[0].t))
        if node.op_type == "If" and isinstance(inputs[0], Constant):
            return self._take_branch(node, "then_branch" if inputs[0].array else "else_branch")
        if None in present:  # It may prove to be constant, so only what never is gets named.
            unnamed = node.op_type in (*OPERATORS, *USUALLY_FOLDED, *SELECTING)
            return self._decline(node, None if unnamed else node.op_type)

        if node.op_type == "Range":  # ONNX Runtime also takes bounds of shape [1].
            inputs = [x and reshaped(x, ()) for x in inputs]
        inferred = self._infer(node, inputs)
        if inferred and all(shape and 0 in shape for _, shape in inferred):
            for name, (element, shape) in zip(node.output, inferred, strict=True):
                self._define(name, np.empty(shape or (), dtype_of(element)))
            return None
        described = node.op_type in OF_SHAPES or node.op_type == "CastLike"
        needed = present[: len(present) - described]
        if all(isinstance(x, Constant) for x in needed) and self._folds(node):
            made = sum(prod(shape or ()) for _, shape in inferred)
            if made > sum(x.size for x in needed if x):
                COMPUTED_ELEMENTS.check(made, f"{self._file.origin}: tensor {node.output[0]}")
            return self._fold(node, inputs)
        return self._attempt(node, inputs, inferred)

    def _translate_without_schema(self, node: NodeProto, inputs: Sequence[Value | None]) -> None:
        if not (operator := microsoft.OPERATORS.get(operator_of(node))):
            return self._decline(node, operator_of(node))
        if any(name and not x for x, name in zip(inputs, node.input, strict=True)):
            return self._decline(node, None)
        for x, parameter in zip(
            inputs, inspect.signature(operator).parameters.values(), strict=False
        ):
            if not x and parameter.annotation in (Value, parameter.empty):
                raise ValueError(f"its input {parameter.name} is left out")
        types = [self._elements.get(name, 0) for name in node.input]
        made = [microsoft.output_type(node.op_type, n, types) for n in range(len(node.output))]
        return self._attempt(node, inputs, [(element, None) for element in made])

    def _attempt(
        self, node: NodeProto, inputs: Sequence[Value | None], inferred: Sequence[Inferred]
    ) -> None:
        try:
            self._apply(node, inputs, inferred)
        except Declined as declined:
            self._decline(node, f"{operator_of(node)} {declined}".strip(), inferred)

    def _folds(self, node: NodeProto) -> bool:
        operator = node.op_type
        if operator == "Resize" and attributes_of(node).get("mode", "nearest") == "nearest":
            return False  # The reference takes other pixels than ONNX Runtime and PyTorch.
        is_current = self._opset >= REDEFINED.get(operator, 0)
        return is_current and not operator.startswith(NEVER_FOLDED + FOLDED_BY_US)

    def _decline(
        self, node: NodeProto, reason: str | None, inferred: Sequence[Inferred] = ()
    ) -> None:
        self._reasons |= {reason: None} if reason else {}
        self._values |= dict.fromkeys(node.output)
        for name, (element, shape) in zip(node.output, inferred, strict=False):
            if shape is not None and dtype_of(element) is not None:
                self._values[name] = Input(shape=shape, integral=element not in FLOATS)
                self._elements[name] = element

    def _take_branch(self, node: NodeProto, which: str) -> None:
        branch = helper.get_node_attr_value(node, which)
        self._walk(branch, FixedTensors(branch.node))
        for name, inner in zip(node.output, branch.output, strict=True):
            if inner.name in self.deferred.written:
                self.deferred.add(helper.make_node("Identity", [inner.name], [name]))
                continue
            self._values[name] = self._read(inner.name)
            self._elements[name] = self._elements.get(inner.name, 0)
            choice = helper.make_node("If", [node.input[0], inner.name], [name])
            given = [self._values[each] for each in choice.input]
            self.nodes.append(Node(choice, self._opset, given, given[1:]))

    def _infer(self, node: NodeProto, inputs: Sequence[Value | None]) -> list[Inferred]:
        """ONNX's own check of a node, and the type and shape of each output."""
        if subgraphs(node):
            return []  # A subgraph reads values that the node does not list.
        given = {name: x for name, x in zip(node.input, inputs, strict=True) if x}
        types = {
            n: helper.make_tensor_type_proto(self._elements[n], x.shape) for n, x in given.items()
        }
        if node.op_type == "STFT" and given[node.input[0]].rank == 2:  # As PyTorch writes it.
            types[node.input[0]].tensor_type.shape.dim.add(dim_value=1)
        data = {
            name: numpy_helper.from_array(x.array, name)
            for name, x in given.items()
            if isinstance(x, Constant) and x.size <= SHAPE_SIZED
            if x.array.dtype != np.int32 or node.op_type in SIZED_BY_INT32
        }
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        opsets = [helper.make_opsetid("", self._opset)]
        found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        inferred: list[Inferred] = []
        for name in node.output:
            kind = found.get(name, onnx.TypeProto()).tensor_type
            fixed = kind.HasField("shape") and all(n.HasField("dim_value") for n in kind.shape.dim)
            shape = tuple(n.dim_value for n in kind.shape.dim)
            self._check_size(name, shape)
            inferred.append((kind.elem_type, shape if fixed else None))
        return inferred

    def _fold(self, node: NodeProto, inputs: Sequence[Value | None]) -> None:
        def array(name: str, x: Value) -> Array:
            if isinstance(x, Constant):
                return x.array
            return np.broadcast_to(np.zeros((), dtype_of(self._elements[name])), x.shape)

        feeds = {name: array(name, x) for name, x in zip(node.input, inputs, strict=True) if x}
        outputs = [name for name in node.output if name]
        try:
            results = evaluated(node, self._opset, feeds)
        except (NotImplementedError, RuntimeError, AssertionError, AttributeError, ImportError):
            return self._decline(node, f"{node.op_type} of these constants")
        if any(isinstance(each, list) or each is None for each in results):
            return self._decline(node, node.op_type)
        for name, values in zip(outputs, results, strict=False):
            self._define(name, np.asarray(values))
        return None

    def _apply(self, node: NodeProto, inputs: Sequence[Any], inferred: Sequence[Inferred]) -> None:
        types = [self._elements.get(name, 0) for name in node.input]
        if node.op_type == "CastLike":
            results = cast(inputs[0], to=inferred[0][0], types=types)
        elif operator := IMPLEMENTED.get(operator_of(node)):
            attributes = attributes_of(node)
            if unknown := sorted(attributes.keys() - _keywords(operator)):
                raise Declined(f"with {' and '.join(unknown)}")
            if attributes.get("auto_pad", "") not in AUTO_PADS:
                raise ValueError(f"auto_pad is {attributes['auto_pad']!r}")
            context = {"opset": self._opset, "outputs": len(node.output), "types": types}
            attributes = {k: context[k] for k in context.keys() & _keywords(operator)} | attributes
            given = list(map(self._computable, inputs, node.input))
            results = self._in_its_layout(node, operator, given, attributes)
        else:
            raise Declined

        made = results if isinstance(results, list) else [results]
        self._decline(node, None, inferred)
        for place, name in enumerate(node.output[len(made) :], len(made) + 1):
            self._lacking[name] = f"output {place} of {node.op_type}"
        defined = list(zip(node.output, made, inferred, strict=False))
        for _, value, (element, _) in defined:
            self._assign_types(node, value, element)
        for name, value, (element, _) in defined:
            self._check_size(name, value.shape)
            if isinstance(value, Constant):  # Later folding goes by the type of its array.
                with np.errstate(invalid="ignore"):
                    self._define(name, value.array.astype(dtype_of(element), copy=False))
                continue
            self._values[name], self._elements[name] = value, element
            for each in _unnamed(value):
                each.name = str(node.name or name).strip("/").replace("/", ".")

    def _in_its_layout(
        self,
        node: NodeProto,
        operator: Callable[..., Any],
        given: list[Any],
        attributes: Mapping[str, Any],
    ) -> Any:
        """The operator's results, in the order in memory that suits a norm."""
        if self._chooses_layouts:
            if normed := layouts.channels_last_norm(operator_of(node), given, attributes):
                self.rules = layouts.ADDED_IN
                return normed
            if rows := layouts.with_whole_rows(operator_of(node), given, attributes):
                self.rules = layouts.ADDED_IN
                given[0] = self._values[node.input[0]] = rows  # For its later readers too.
        return operator(*given, **attributes)

    def _assign_types(self, node: NodeProto, value: Value, element: int) -> None:
        """Only elementwise work, ranking and scattering can be done in integers or doubles."""
        is_real = value.size and not (value.integral or isinstance(value, Constant))
        if (dtype := dtype_of(element)) is None or (dtype.kind in "biu" and is_real):
            raise Declined(f"on {_type_name(element)}")
        given = self.dtype(node.input[0])
        if np.float64 in (dtype, given):
            work = (x.op for x in _unnamed(value) if isinstance(x, Computed))
            if not all(isinstance(op, TopK | Scatter) for op in work):
                raise Declined("on double")
        assign_types(value, dtype, given)

    def _computable(self, x: Value | None, name: str) -> Value | None:
        widened = self._file.fixed.in_float32
        if isinstance(x, Constant) and x.array.dtype.isbuiltin == 2:  # Such as int4 and float8.
            return constant(widened(name, x.array))
        if x and dtype_of(element := self._elements[name]) is None:
            raise Declined(f"on {_type_name(element)}")
        if isinstance(x, Constant) and not x.integral:
            return constant(widened(name, x.array) if x.array.itemsize < 4 else x.array)
        return x
