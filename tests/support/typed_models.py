"""Small ONNX models of integers, booleans and doubles, each with awkward inputs.

Their floats are exact in fp16, so that every precision gives ONNX Runtime's very result.
"""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from support.onnx_models import save
from tunebench.devices.interop import to_host

RNG = np.random.default_rng(0)


def floats(*shape):
    """With many ties."""
    return np.float32(RNG.integers(-20, 21, shape) / 4)


def anything(dtype, *shape):
    limits = np.iinfo(dtype)
    values = RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values.flat[:3] = limits.min, limits.max, 0
    return values


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1)


def arithmetic(dtype):
    """ONNX Runtime's `fmod` goes through doubles, so it gets small numbers."""
    nodes = """y0 = Add(a, b) y1 = Sub(a, b) y2 = Mul(a, b) y3 = Div(a, c) y4 = Mod(a, c)
        r = Mod(y2, hundred) u = Sub(r, middle) y5 = Mod<fmod=1>(u, c)
        y6 = Less(y2, y0) y7 = BitwiseXor(a, b) n = BitwiseNot(a) o = BitwiseOr(n, c)
        y8 = BitwiseAnd(o, b)"""
    divisors = RNG.choice([3, 7, 100, -2, -9][: 5 if np.iinfo(dtype).min else 3], (2, 8))
    inputs = {"a": anything(dtype, 2, 8), "b": anything(dtype, 2, 8)[::-1]}
    numbers = {"hundred": dtype(100), "middle": dtype(50 if np.iinfo(dtype).min else 0)}
    return nodes, inputs, {"c": divisors[:1].astype(dtype), **numbers}


def casts(x):
    types = ["BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64", "DOUBLE"]
    types += ["UINT32", "UINT64", "FLOAT"] * (x.dtype.kind != "f")
    nodes = (f"y{n} = Cast<to={getattr(TensorProto, to)}>(x)" for n, to in enumerate(types))
    return " ".join(nodes), {"x": x}, {}


def scatters(operator, x, indices, updates, known=False, axis=""):
    reductions = "none", "add", "mul", "max", "min"
    nodes = (
        f'y{n} = {operator}<{axis}reduction="{each}">(x, at, u)'
        for n, each in enumerate(reductions)
    )
    places = {"at": np.asarray(indices)}
    return (
        " ".join(nodes),
        {"x": x, "u": updates} | ({} if known else places),
        places if known else {},
    )


def assignment(indices):
    updates = floats(*indices.shape[:-1], *(2, 4, 6)[indices.shape[-1] :])
    return "y = ScatterND(x, at, u)", {"x": floats(2, 4, 6), "u": updates}, {"at": indices}


MODELS = {
    **{
        f"arithmetic in {each.__name__}": arithmetic(each)
        for each in (np.int64, np.uint64, np.int32, np.uint32, np.int16, np.uint8)
    },
    "a hash": (
        "a = Mul(x, prime) b = Add(a, x) y = Mod(b, buckets)",
        {"x": anything(np.int64, 3, 5)},
        {"prime": 1099511628211, "buckets": 2**40 + 15},
    ),
    "shifts": (
        'y0 = BitShift<direction="LEFT">(x, n) y1 = BitShift<direction="RIGHT">(x, n)',
        {"x": anything(np.uint64, 2, 4)},
        {"n": np.uint64([0, 1, 33, 63])},
    ),
    "powers": ("y = Pow(x, n)", {"x": np.array([[3, -3, 7, 1]])}, {"n": [[[5]], [[11]], [[0]]]}),
    "remainders of floats": ("y = Mod<fmod=1>(x, w)", {"x": floats(2, 9)}, {"w": np.float32(-1.5)}),
    "casts of integers": casts(anything(np.int64, 2, 8)),
    "casts of unsigned integers": casts(anything(np.uint64, 2, 8)),
    "casts of floats": casts(floats(2, 8) * 130),
    "infinities": (
        "y0 = IsInf(x) y1 = IsInf<detect_negative=0>(x)",
        {"x": np.float32([[np.inf, -np.inf, np.nan, 1]])},
        {},
    ),
    "reductions of integers": (
        """y0 = ReduceMax(x, last) y1 = ReduceMin(x) y2 = ReduceSum(x, last)
        y3 = ReduceMean(x, last)
        s = Mod(x, three) t = Add(s, one) y4 = ReduceProd(t, last) y5 = CumSum(x, one)
        p = Less(x, one) y6 = ReduceMax(p, last)""",
        {"x": RNG.integers(-(2**40), 2**40, (2, 29))},
        {"last": [1], "three": 3, "one": 1},
    ),
    "products of integers": (
        "y0 = MatMul(x, w) y1 = MatMul(x, v) y2 = MatMul(v, w)",
        {"x": RNG.integers(-(2**30), 2**30, (2, 3, 14))},
        {"w": RNG.integers(-(2**20), 2**20, (14, 2)), "v": np.arange(14)},
    ),
    "a product of doubles": (
        "y = Gemm<transB=1>(x, w, c)",
        {"x": 1e9 + np.float64(floats(2, 5))},
        {"w": np.float64(floats(3, 5)), "c": np.array([-1e9, 0.5, 3])},
    ),
    "a divisor that is an input": (
        "y = Div(a, b)",
        {"a": anything(np.int64, 2, 3), "b": np.array([[3, -5, 2**33]] * 2)},
        {},
    ),
    "large ids that are moved": (
        """a = Concat<axis=1>(x, w) b = Pad(a, pads, fill) y0 = Transpose(b)
        y1 = Pad<mode="edge">(x, pads) y2 = Identity(x) y3 = Identity(w) y4 = Gather(w, at)""",
        {"x": anything(np.int64, 1, 4), "at": np.array([[0, -1]])},
        {"w": anything(np.int64, 1, 3), "pads": [0, 1, 0, 2], "fill": 2**60 + 1},
    ),
    "argmax": ("y = ArgMax<axis=1, keepdims=0>(x)", {"x": floats(2, 21, 3, 5)}, {}),
    "argmin and a float": (
        "y0 = ArgMin<axis=-1, select_last_index=1>(x) y1 = Relu(x) y2 = Hardmax<axis=1>(x)",
        {"x": floats(2, 3, 70)},
        {},
    ),
    "top k": (
        """y0, y1 = TopK<axis=1>(x, k) y2 = Div(y1, n) y3 = Mod(y1, n)
        y4, y5 = TopK<axis=1, largest=0>(x, k)""",
        {"x": floats(2, 300, 2)},
        {"k": [40], "n": 7},
    ),
    "top k of large integers": (
        "y0, y1 = TopK(x, k) y2 = ArgMin<axis=1>(x)",
        {"x": 2**60 + RNG.integers(-20, 20, (2, 40))},
        {"k": [40]},
    ),
    "top k of doubles": ("y0, y1 = TopK(x, k)", {"x": 1e9 + RNG.random((2, 9))}, {"k": [3]}),
    "one hot": (
        "y0 = OneHot<axis=1>(x, depth, w) y1 = OneHot(x, depth, v)",
        {"x": np.array([[0, 4, -1], [5, -5, -6]])},
        {"depth": 5, "w": np.float32([-1, 2.5]), "v": [3, 2**40 + 1]},
    ),
    "gather by tuples": (
        "y0 = GatherND(x, at) y1 = GatherND<batch_dims=1>(x, at)",
        {"x": floats(2, 3, 4, 2), "at": RNG.integers([-2, -3], [2, 3], (2, 5, 2))},
        {},
    ),
    "a slice": assignment(grid(range(2), range(1, 3))),
    "a slice with a step": assignment(grid(range(2), range(4), range(1, 6, 2))),
    "scattered places": assignment(np.array([[1, 0, 5], [0, -1, 2], [0, 1, 0]])),
    "scatter to known rows": scatters("ScatterND", floats(4, 3), [[3], [1]], floats(2, 3), True),
    "scatter to known rows twice": scatters(
        "ScatterND", floats(4, 3), [[3], [1], [-1]], floats(3, 3), True
    ),
    "scatter by tuples": scatters(
        "ScatterND", floats(3, 4, 2), [[0, 3], [-1, 1], [2, -3], [1, 0]], floats(4, 2)
    ),
    "scatter of fewer elements": scatters(
        "ScatterElements",
        floats(3, 4, 3),
        RNG.integers(-4, 4, (2, 2, 2)),
        floats(2, 2, 2),
        axis="axis=1, ",
    ),
    "scatter of known elements": scatters(
        "ScatterElements", floats(3, 4), [[2, 0], [1, -1]], floats(2, 2), True, "axis=-1, "
    ),
    "scatter of large integers": scatters(
        "ScatterElements",
        anything(np.int64, 5, 2),
        RNG.integers(0, 5, (40, 2)),
        anything(np.int64, 40, 2),
    ),
    "scatter of bytes": scatters(
        "ScatterND", anything(np.uint8, 300), [[299], [7], [299]], anything(np.uint8, 3)
    ),
    "messages along edges": (
        'at = Expand(to, shape) y = ScatterElements<reduction="add">(zeros, at, x)',
        {"x": floats(50, 3), "to": RNG.integers(0, 7, (50, 1))},
        {"shape": [50, 3], "zeros": np.zeros((7, 3), np.float32)},
    ),
}
"""The nodes, the inputs and the weights. The outputs are those whose names start with y."""


def saved(name, folder):
    """Its path, and its inputs."""
    nodes, inputs, weights = MODELS[name]
    model = onnx.load(path := save(folder / "model.onnx", f"() => () {{ {nodes} }}", 20, **weights))
    for each, x in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(each, element, x.shape))
    outputs = (y for node in model.graph.node for y in node.output if y.startswith("y"))
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    onnx.save(model, path)
    return path, inputs


def assert_same_outputs(found, path, inputs):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    for output, wanted in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        ours = to_host(found[output.name] if isinstance(found, dict) else found)
        np.testing.assert_array_equal(ours, wanted, output.name, strict=True)
