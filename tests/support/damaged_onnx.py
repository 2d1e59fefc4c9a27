"""Small ONNX models, and seeded ways to damage them."""

from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

HEADER = '<ir_version: 9, opset_import: ["" : 18]>'
TEXTS = {
    "vision": """
    g (float[n, 3, 8, 8] x) => (float[n, 5] y)
    <int64[2] flat = {0, -1}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1},
     float[4] twice = {1, 1, 2, 2}>
    {
      a = Conv<pads = [1, 1, 1, 1], strides = [2, 2], dilations = [1, 1]>(x, w4x3x3x3, b4)
      b = BatchNormalization<epsilon = 0.001>(a, s4, b4, b4, s4)
      c = Relu(b)
      d = ConvTranspose<strides = [1, 1], group = 4>(c, w4x1x1x1)
      e = Add(c, d)
      f = Pad<mode = "reflect">(e, pads)
      g = Resize<mode = "nearest">(f, , twice)
      h = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 0>(g)
      i = AveragePool<kernel_shape = [3, 3], strides = [3, 3], pads = [0, 0, 0, 0]>(h)
      j = Reshape(i, flat)
      k = Gemm<transB = 1>(j, w5x16, b5)
      y = Softmax<axis = -1>(k)
    }""",
    "text": """
    g (int64[n, 6] ids) => (float[n, 6, 8] y, float[n, 4] z)
    <int64[1] one = {1}, int64[1] zero = {0}, int64[1] four = {4}, int64[1] last = {-1}>
    {
      a = Gather<axis = 0>(w9x8, ids)
      b = LayerNormalization<axis = -1>(a, s8, b8)
      q = MatMul(b, w8x8)
      k = Transpose<perm = [0, 2, 1]>(q)
      s = MatMul(q, k)
      p = Softmax<axis = 2>(s)
      m = MatMul(p, b)
      t = Transpose<perm = [1, 0, 2]>(m)
      r = LSTM<hidden_size = 8, direction = "forward">(t, w1x32x8, w1x32x8)
      u = Squeeze(r, one)
      v = Transpose<perm = [1, 0, 2]>(u)
      shape = Shape(a)
      ones = ConstantOfShape<value = float[1] {1}>(shape)
      y = Mul(v, ones)
      c = Concat<axis = 1>(y, a)
      mean = ReduceMean<keepdims = 0>(c, one)
      z = Slice(mean, zero, four, last)
    }""",
}
NUMBERS = (-(1 << 62), -100, -3, -2, -1, 0, 0, 1, 2, 3, 4, 5, 9, 100, 1 << 40, 1 << 62)


def small_model(name):
    """Inputs that the text leaves undefined are weights, whose names end in their shapes."""
    model, rng = parser.parse_model(HEADER + TEXTS[name]), np.random.default_rng(0)
    graph = model.graph
    known = {x.name for x in (*graph.input, *graph.initializer)}
    known |= {name for node in graph.node for name in node.output}
    for weight in sorted({name for node in graph.node for name in node.input if name} - known):
        shape = tuple(map(int, weight[1:].split("x")))
        values = rng.uniform(0.1, 1, shape) if weight[0] == "s" else rng.normal(0, 0.5, shape)
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), weight))
    return model


def _fields(message):
    """Each value in it, as (message, field, index or None)."""
    for field, value in message.ListFields():
        repeated = not (
            hasattr(value, "ListFields") or isinstance(value, str | bytes | int | float)
        )
        for index, each in enumerate(value) if repeated else [(None, value)]:
            yield message, field, index
            if field.message_type:
                yield from _fields(each)


def damaged(model, rng):
    """The bytes of a copy with one or two of its values changed, dropped or repeated."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for tensor in copy.graph.initializer:  # So that shapes and axes can be changed one by one.
        if tensor.data_type == tensor.INT64 and tensor.raw_data and prod(tensor.dims) < 9:
            values = numpy_helper.to_array(tensor).ravel()
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.INT64, tensor.dims, values))
    names = [name for node in copy.graph.node for name in (*node.output, *node.input)]
    operators = [node.op_type for node in copy.graph.node]
    for _ in range(rng.choice((1, 1, 2))):
        message, field, index = rng.choice(list(_fields(copy)))
        held = getattr(message, field.name)
        old = held if index is None else held[index]
        if field.message_type or field.enum_type or rng.random() < 0.1:
            if index is None:
                message.ClearField(field.name)
            elif rng.random() < 0.7:
                del held[index]
            else:
                held.append(old)
            continue
        if isinstance(old, str):
            new = rng.choice(operators if field.name == "op_type" else [*names, ""])
        elif isinstance(old, bytes):
            new = rng.choice([old[:-1], old * 2, b"\xff" * len(old), b""])
        elif isinstance(old, float):
            new = rng.choice([0, -1, 0.3, 1e30, np.nan, np.inf])
        else:
            wide = field.type == field.TYPE_INT64
            new = rng.choice([n for n in NUMBERS if wide or abs(n) < 1 << 31])
        setattr(message, field.name, new) if index is None else held.__setitem__(index, new)
    return copy.SerializeToString()
