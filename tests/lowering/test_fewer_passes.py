"""The rules that save launches and passes over memory, and the graphs that they must leave."""

import numpy as np
import pytest
from support.onnx_models import (
    EMULATED,
    check_boundaries,
    error_against_onnx_runtime,
    on_the_emulator,
    random_inputs,
    save,
)
from support.packs import pack, write_plan

import tunebench
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.ir.precision import LARGEST_HALF
from tunebench.ir.reference import exact_model
from tunebench.lowering.storing import MOST_COPIES

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "five": 5, "six": 6, "eps": 0.01}
NUMBERS |= {"cubic": 0.044715, "root": 0.7978845608, "far": 1e4, "quick": 1.702, "hundred": 100}
LISTS = {
    **{f"n{n}": [n] for n in (0, 1, 2, 3, 4)},
    "last": [-1],
    "end": [99],
    "pixels": [2, 3],
    "margins": [0, 0, 0, 0, 0, 1, 0, 0],
    "image": [-1, 16, 4, 4],
    "grouped": [0, 4, -1],
    "column": [-1, 16, 1, 1],
    "blocks": [-1, 2, 2, 2, 2, 16],
    "windows": [-1, 4, 4, 16],
    "flat": [-1, 16, 16],
    "split": [-1, 16, 2, 8],
    "wide": [-1, 4, 2, 32],
    "larger": np.float32([1, 1, 2, 2]),
}
WEIGHTS = {
    "stem": (16, 8, 1, 1),
    "point": (16, 16, 1, 1),
    "wider": (16, 16, 3, 3),
    "g": (16,),
    "depth": (16, 1, 3, 3),
    "down": (4, 16, 1, 1),
    "up": (16, 4, 1, 1),
    "h": (16,),
    "gain": (16, 1, 1),
    "offset": (16, 1, 1),
    "by_row": (4, 1),
    "by_group": (4,),
    "w": (16, 16),
    "w2": (16, 16),
    "narrow": (16, 4),
    "widen": (4, 16),
    "single": (1, 4, 1, 1),
}

SQUEEZED = "m = ReduceMean(a, pixels) s = Conv(m, down, by_group) r = Relu(s)"
EXCITED = f"{SQUEEZED} e = Conv(r, up, g) gate = Sigmoid(e)"
GROUP_NORM = """r = Reshape(a, grouped) n = InstanceNormalization(r, by_group, by_group)
    b = Reshape(n, image) c = Mul(b, gain) normed = Add(c, offset)"""
NORMED = "t = Transpose <perm = [0, 2, 3, 1]> (a) n = LayerNormalization(t, g, h)"
HALVES = f"{NORMED} l = MatMul(n, w) p, q = Split <axis = 3, num_outputs = 2> (l)"
TO_WINDOWS = (
    "b = Reshape({}, blocks) c = Transpose <perm = [0, 1, 3, 2, 4, 5]> (b) d = Reshape(c, windows)"
)


def rolled(y, x, axis):
    return f"""{y}1 = Slice({x}, n1, end, {axis}) {y}2 = Slice({x}, n0, n1, {axis})
        {y} = Concat <axis = {axis[1]}> ({y}1, {y}2)"""


CASES = {  # From an image `a` that a convolution has made, and what follows that convolution.
    "silu": ("s = Sigmoid(a) y = Mul(s, a)", "+silu"),
    "hard swish": ("y = HardSwish(a)", "+hard_swish"),
    "hard swish by a clip": (
        "b = Add(a, three) c = Clip(b, zero, six) d = Mul(a, c) y = Div(d, six)",
        "+hard_swish",
    ),
    "relu6": ("y = Clip(a, zero, six)", "+relu6"),
    "gelu by tanh": (
        """b = Pow(a, three) c = Mul(b, cubic) d = Add(a, c) e = Mul(d, root) f = Tanh(e)
        i = Add(f, one) j = Mul(a, half) y = Mul(j, i)""",
        "+gelu_tanh",
    ),
    "silu of a depthwise": (
        "b = Conv <group = 16> (a, depth) s = Sigmoid(b) y = Mul(b, s)",
        "Conv+silu",
    ),
    "another clip": ("y = Clip(a, zero, five)", "+relu"),
    "relu with a distant clip": ("y = Clip(a, zero, far)", "+relu"),
    "a steeper swish": ("b = Mul(a, five) s = Sigmoid(b) y = Mul(a, s)", ""),
    "quick gelu": (
        "b = Mul(a, quick) s = Sigmoid(b) c = Mul(a, s) y = Conv(c, wider)",
        "+silu Conv",
    ),
    "relu of what is a number": ("n = IsNaN(a) b = Where(n, zero, a) y = Relu(b)", ""),
    "relu of what is finite": ("n = IsInf(a) b = Where(n, one, a) y = Relu(b)", ""),
    "a gate from halves of one linear": (
        f"{HALVES} s = Sigmoid(q) b = Mul(q, s) c = Mul(p, b) y = Softmax(c)",
        "LayerNorm Linear Softmax",
    ),
    "a gate from alternate columns": (
        f"""{NORMED} l = MatMul(n, w) p = Slice(l, n0, end, last, n2)
        q = Slice(l, n1, end, last, n2) s = Sigmoid(q) b = Mul(q, s) c = Mul(p, b)
        y = Softmax(c)""",
        "LayerNorm Linear Map Softmax",
    ),
    "a gate from halves that are transposed": (
        f"""{HALVES} r = Transpose <perm = [0, 2, 1, 3]> (p) s = Sigmoid(q) b = Mul(q, s)
        c = Mul(b, r) y = Softmax(c)""",
        "LayerNorm Linear Map Softmax",
    ),
    "silu beside another reader": ("s = Sigmoid(a) b = Mul(a, s) y = Sub(b, a)", ""),
    "silu after a joined pool": (
        "p = MaxPool <kernel_shape = [1, 2], strides = [1, 2]> (a) s = Sigmoid(p) y = Mul(p, s)",
        "",
    ),
    "excitation": (f"{EXCITED} y = Mul(gate, a)", "SqueezeExcite"),
    "excitation with a residual": (
        f"{EXCITED} b = Mul(a, gate) c = Add(b, a) y = Relu(c)",
        "SqueezeExcite+relu",
    ),
    "excitation by linears": (
        """m = GlobalAveragePool(a) f = Flatten(m) s = MatMul(f, narrow) r = HardSwish(s)
        e = MatMul(r, widen) c = Reshape(e, column) gate = HardSigmoid(c) y = Mul(a, gate)""",
        "SqueezeExcite",
    ),
    "excitation of another image": (
        f"{EXCITED} b = Conv(a, point) y = Mul(b, gate)",
        "Conv Reduce Linear+relu Linear",
    ),
    "one gate for all channels": (
        f"{SQUEEZED} e = Conv(r, single) gate = Sigmoid(e) y = Mul(a, gate)",
        "Reduce Linear+relu Linear",
    ),
    "a gate for each pixel": (
        f"{EXCITED} q = Reshape(gate, square) y = Mul(a, q)",
        "Reduce Linear+relu Linear",
    ),
    "excitation by maxima": (
        "m = GlobalMaxPool(a) s = Conv(m, down) e = Conv(s, up) y = Mul(a, e)",
        "Reduce Linear Linear",
    ),
    "group norm": (f"{GROUP_NORM} s = Sigmoid(normed) y = Mul(normed, s)", "GroupNorm+silu"),
    "group norm as one node": (
        "y = GroupNormalization <num_groups = 2> (a, g, h)",
        "GroupNorm",
    ),
    "group norm scaled by row": (f"{GROUP_NORM} y = Mul(normed, by_row)", "GroupNorm"),
    "norm of shifted windows": (
        f"""{NORMED} {rolled("p", "n", "n1")} {rolled("q", "p", "n2")} {TO_WINDOWS.format("q")}
        y = MatMul(d, w)""",
        "AfterMap Linear",
    ),
    "norm of windows that two linears read": (
        f"""{NORMED} {TO_WINDOWS.format("n")} p = MatMul(d, w) q = MatMul(d, w2) s = Sigmoid(p)
        r = Mul(p, s) y = Mul(r, q)""",
        "AfterMap Linear",
    ),
    "norm of padded rows": (
        f"{NORMED} p = Pad(n, margins) y = MatMul(p, w)",
        "LayerNorm Map Linear",
    ),
    "norm with rolled channels": (
        f"{NORMED} {rolled('p', 'n', 'n3')} y = MatMul(p, w)",
        "LayerNorm Map Linear",
    ),
    "norm of the first row alone": (
        f"{NORMED} p = Slice(n, n0, n1, n1) y = MatMul(p, w)",
        "AfterMap Linear",
    ),
    "norm with rows added up": (
        f"""{NORMED} p = Transpose <perm = [0, 2, 1, 3]> (n) {rolled("q", "n", "n1")}
        r = Add(q, p) y = MatMul(r, w)""",
        "LayerNorm Map Linear",
    ),
    "residual behind windows": (
        f"""{NORMED} l = MatMul(n, w) {TO_WINDOWS.format("l")} {rolled("p", "d", "n2")}
        r = Add(t, p) y = MatMul(r, w2)""",
        "LayerNorm Linear Map Linear",
    ),
    "norm of a sum that is read twice": (
        f"{NORMED} s = Sub(t, n) o = LayerNormalization(s, g, h) y = Mul(o, s)",
        "LayerNorm Map LayerNorm",
    ),
    "norm by a reciprocal, centred twice": (
        """m = ReduceMean(a, n1) b = Sub(a, m) c = Mul(b, b) v = ReduceMean(c, n1) d = Add(v, eps)
        e = Sqrt(d) f = Reciprocal(e) i = Sub(a, m) y = Mul(i, f)""",
        "LayerNorm",
    ),
    "rms norm with no scale": (
        "c = Mul(a, a) v = ReduceMean(c, n1) d = Add(v, eps) e = Sqrt(d) y = Div(a, e)",
        "RmsNorm",
    ),
    "norm across the order in memory": (
        """f = Reshape(a, flat) n = LayerNormalization(f, g, h) l = MatMul(n, w) r = Add(f, l)
        y = LayerNormalization(r, g, h)""",
        "Map LayerNorm Linear LayerNorm",
    ),
    "transposes that cancel": (
        """s = Reshape(a, wide) f = Reshape(s, split) t = Transpose <perm = [0, 2, 3, 1]> (f)
        r = Reshape(t, flat) y = MatMul(r, w)""",
        "Linear",
    ),
    "a map whose result is transposed": (
        "b = Mul(a, gain) c = Add(b, by_row) d = Tanh(c) e = Sub(d, a) y = MatMul(e, widen)",
        "Map Linear",
    ),
    "a map of which a part is transposed": (
        "b = Mul(a, gain) c = Tanh(b) d = Slice(c, n1, end, n1, n2) y = MatMul(d, widen)",
        "Map Linear",
    ),
    "queries and keys that are rotated": (
        f"""{NORMED} q = MatMul(n, w) k = MatMul(n, w2) v = MatMul(n, narrow)
        {rolled("p", "q", "n3")} r = Mul(p, g) s = Add(q, r) u = Transpose <perm = [0, 1, 3, 2]> (k)
        b = MatMul(s, u) c = Mul(b, eps) d = Softmax(c) y = MatMul(d, v)""",
        "LayerNorm Linear Map StridedAttention",
    ),
    "values that are also read elsewhere": (
        f"""{NORMED} q = MatMul(n, w) v = MatMul(n, w2) s = Mul(q, t)
        k = Transpose <perm = [0, 1, 3, 2]> (t)
        b = MatMul(s, k) c = Mul(b, eps) d = Softmax(c) e = MatMul(d, v) y = Add(e, v)""",
        "LayerNorm Linear Map Linear StridedAttention",
    ),
    "sum of squares": ("y = ReduceSumSquare(a, pixels)", "AfterMap"),
    "batch norm before a product": (
        "r = Relu(a) b = Mul(r, gain) c = Sub(b, offset) d = Div(c, two) y = Conv(d, wider)",
        "+relu Conv",
    ),
    "batch norm before padding": (
        "r = Relu(a) b = Add(r, offset) y = Conv <pads = [1, 1, 1, 1]> (b, wider)",
        "+relu Map Conv",
    ),
    "a distant shift before a product": (
        "r = Relu(a) b = Sub(r, hundred) y = Conv(b, point)",
        "+relu Map Conv",
    ),
    "a scale by row before a product": (
        "r = Relu(a) b = Mul(r, by_row) y = Conv(b, point)",
        "+relu Map Conv",
    ),
    "average pool": (
        "y = AveragePool <kernel_shape = [3, 2], pads = [1, 0, 1, 1]> (a)",
        "Resample",
    ),
    "bilinear resize": ('y = Resize <mode = "linear"> (a, , larger)', "Resample"),
    "uneven max pool": (
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (a)",
        "Resample",
    ),
    "bicubic resize": ('y = Resize <mode = "cubic"> (a, , larger)', "Resample Resample"),
}


def saved(name, folder):
    text = f"(float[batch, 8, 4, 4] x) => (float[] y) {{ a = Conv(x, stem) {CASES[name][0]} }}"
    given = {name: np.float32(x) for name, x in NUMBERS.items()} | LISTS | WEIGHTS
    given["square"] = [-1, 1, 4, 4]
    return save(folder / "m.onnx", text, 21, **given)


def outline(graph):
    """From the first convolution's activation on, and without a map that ends the model."""
    _, first, *others = (each.op for each in graph.boundaries)
    while others and isinstance(others[-1], ops.Map):
        others.pop()
    names = ["", *(type(op).__name__ for op in others)]
    activations = (getattr(op, "activation", "none") for op in (first, *others))
    return " ".join(map("{}+{}".format, names, activations)).replace("+none", "").strip()


@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_these_boundaries_and_the_same_function(name, tmp_path):
    network = open_network(str(path := saved(name, tmp_path)))
    graph, earlier, inputs = network.graph(), network.earlier.graph(), random_inputs(path, 3)
    assert outline(graph) == CASES[name][1]
    assert graph.rules == 2 or graph.structure == earlier.structure
    assert earlier.rules == 1
    ours, theirs = (exact_model(each, [inputs["x"][:, None]]) for each in (graph, earlier))
    assert np.linalg.norm(ours - theirs) < 1e-6 * np.linalg.norm(theirs)
    assert error_against_onnx_runtime(tunebench.load(path, backend="cpu"), path, inputs) < 1e-5
    check_boundaries(path)


@pytest.mark.parametrize("name", [pytest.param(name, marks=EMULATED) for name in CASES])
def test_its_kernels_give_the_same_function(name, tmp_path):
    path = saved(name, tmp_path)
    model = on_the_emulator(path, "fp16")
    assert error_against_onnx_runtime(model, path, random_inputs(path, 2)) < 1e-2
    check_boundaries(path, "fp16")


@pytest.mark.parametrize(
    "name", ["excitation with a residual", "group norm", "norm of shifted windows"]
)
def test_a_pack_holds_what_the_rules_make(name, tmp_path):
    path = saved(name, tmp_path)
    write_plan(path, tmp_path / "results")
    model = tunebench.load(pack(path, tmp_path / "results"))
    assert error_against_onnx_runtime(model, path, random_inputs(path, 2)) < 1e-5


def lowered(folder, shape, body, **weights):
    text = f"(float[batch, {shape}] x) => (float[] y) {{ {body} }}"
    return open_network(str(save(folder / "m.onnx", text, **weights))).graph()


@pytest.mark.parametrize(("image", "window"), [("260, 260", [2, 2]), ("1, 70000", [1, 2])])
def test_fp16_takes_a_pool_of_more_places_than_it_can_count(image, window, tmp_path):
    body = f"a = Conv(x, w) y = AveragePool <kernel_shape = {window}, strides = {window}> (a)"
    graph = lowered(tmp_path, f"1, {image}", body, w=(16, 1, 1, 1))
    (pool,) = (each for each in graph.boundaries if isinstance(each.op, ops.Resample))
    assert pool.weights.reach > LARGEST_HALF
    graph.check_weights(["fp16"])


def test_a_large_map_whose_result_is_transposed_is_one_pass(tmp_path):
    body = "a = Mul(x, gain) b = Tanh(a) y = Transpose <perm = [0, 2, 1]> (b)"
    assert len(lowered(tmp_path, "80, 70", body, gain=(70,)).boundaries) == 1


def test_a_step_that_a_transposed_map_reads_twice_is_not_stored(tmp_path):
    body = "a = Exp(x) b = Add(a, x) c = Div(a, b) y = Transpose <perm = [0, 2, 1]> (c)"
    first, _ = lowered(tmp_path, "80, 70", body).boundaries
    assert first.op.steps[-1].function == "divide"


def test_an_activation_of_a_reshaped_tensor_stays_in_the_map_that_reads_it(tmp_path):
    body = """a = Softmax(x) r = Reshape(a, square) s = Sigmoid(r) b = Mul(r, s)
        c = Less(b, r) y = Where(c, b, r)"""
    assert len(lowered(tmp_path, 16, body, square=[-1, 4, 4]).boundaries) == 2


def test_maps_within_maps_do_not_multiply_their_code(tmp_path):
    def shuffled(x, y):
        parts = [f"{x}_{n}" for n in range(8)]
        sines = " ".join(f"sine_{part} = Sin({part})" for part in parts)
        joined = ", ".join(f"sine_{part}" for part in reversed(parts))
        split = f"{', '.join(parts)} = Split <axis = 1, num_outputs = 8> ({x})"
        return f"{split} {sines} {y} = Concat <axis = 1> ({joined})"

    graph = lowered(tmp_path, 64, " ".join(map(shuffled, "xabcd", "abcdy")))
    assert max(len(each.op.maps) for each in graph.boundaries) < 8 * MOST_COPIES
