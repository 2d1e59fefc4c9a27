"""Attention is found in any layout and with any bias or mask. ONNX Runtime is the judge."""

import random

import numpy as np
import onnxruntime
import pytest
from support.onnx_models import EMULATED, check_boundaries, on_the_emulator, random_inputs, save

import tunebench
from tunebench.frontends import open_network

LOWEST, MINUS_INFINITY = np.finfo(np.float32).min, np.float32(-np.inf)
ON_BOTH = pytest.mark.parametrize("math", [None, pytest.param("fp16", marks=EMULATED)])
ATTENTION = """(float[n, 5, 12] x, float[n, 7, 12] memory, bool[n, 1, 5, 7] shown,
    float[n, 1, 1, 7] by_key) => (float[n, 5, 12] y) {
    a = MatMul(x, wq) b = MatMul(memory, wk) c = MatMul(memory, wv)
    d = Reshape(a, heads) e = Reshape(b, heads) f = Reshape(c, heads)
    q = Transpose <perm = [0, 2, 1, 3]> (d) k = Transpose <perm = [0, 2, 3, 1]> (e)
    v = Transpose <perm = [0, 2, 1, 3]> (f)
    s = MatMul(q, k) %s mixed = MatMul(p, v)
    g = Transpose <perm = [0, 2, 1, 3]> (mixed) h = Reshape(g, flat) y = MatMul(h, wq) }"""
GUARDED = "r = Softmax(t) nan = IsNaN(r) p = Where(nan, zero, r)"
SCORES = {
    "plain": "p = Softmax(s)",
    "position bias": "t = Add(bias, s) p = Softmax(t)",
    "bias and mask": "u = Add(bias, by_key) r = Div(s, three) t = Add(r, u) p = Softmax(t)",
    "mask inside a bias": "u = Where(shown, bias, lowest) t = Add(s, u) p = Softmax(t)",
    "causal": "u = Where(causal, s, never) t = Sub(u, by_key) p = Softmax(t)",
    "filled with the lowest float": "t = Where(shown, s, lowest) p = Softmax(t)",
    "filled with a small number": "t = Where(shown, s, small) p = Softmax(t)",
    "filled with -inf": "t = Where(shown, s, never) p = Softmax(t)",
    "filled with -inf, and guarded": f"t = Where(shown, s, never) {GUARDED}",
    "clamped": "u = Where(shown, zero, never) r = Add(s, u) t = Max(r, lowest) p = Softmax(t)",
    "capped by head": "u = Tanh(s) t = Mul(u, by_head) p = Softmax(t)",
    "lost": "u = Where(shown, zero, huge) r = Where(shown, s, bias) t = Add(r, u) p = Softmax(t)",
    "flattened": "u = Reshape(s, rows) t = Softmax(u) p = Reshape(t, square)",
}


def saved(folder, score, text=ATTENTION):
    rng = np.random.default_rng(0)
    weights = {n: rng.standard_normal((12, 12), np.float32) / 4 for n in ("wq", "wk", "wv")}
    weights |= {"heads": [0, 0, 2, 6], "flat": [0, 0, 12], "rows": [-1, 7], "square": [-1, 2, 5, 7]}
    weights |= {"bias": (2, 5, 7), "by_head": (2, 1, 1), "causal": np.tri(5, 7, dtype=bool)}
    weights |= {"lowest": LOWEST, "never": MINUS_INFINITY, "nothing": np.tri(5, 7, -1, bool)}
    numbers = {"zero": np.float32(0), "three": np.float32(3), "small": np.float32(-1e4)}
    numbers["huge"] = np.float32(-1e9)
    return save(folder / "m.onnx", text % score, **weights, **numbers)


def kinds_in(path):
    return [type(each.op).__name__ for each in open_network(str(path)).graph().boundaries]


def assert_matches(path, inputs, math=None):
    """NaN counts as an answer."""
    model = on_the_emulator(path, math) if math else tunebench.load(path, backend="cpu")
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    found = model(**inputs)
    found = found.values() if isinstance(found, dict) else [found]
    for ours, theirs in zip(found, session.run(None, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-2 if math else 2e-5)


def with_a_hidden_row(path):
    inputs = random_inputs(path, 2)
    inputs["shown"] = inputs["shown"].astype(bool)
    inputs["shown"][1, 0, 3] = False
    return inputs


@ON_BOTH
@pytest.mark.parametrize("name", SCORES)
def test_any_score_is_fused_and_a_hidden_row_gives_what_the_file_says(name, math, tmp_path):
    path = saved(tmp_path, SCORES[name])
    kinds = [kind for kind in kinds_in(path) if kind != "Map"]
    assert kinds == ["Linear", "Linear", "StridedAttention", "Linear"]
    assert_matches(path, with_a_hidden_row(path), math)
    check_boundaries(path, math)


def test_heads_are_neither_split_nor_joined_by_a_copy_and_no_bias_is_stored(tmp_path):
    graph = open_network(str(saved(tmp_path, SCORES["bias and mask"]))).graph()
    *_, attention, last = graph.boundaries
    assert [x.name for x in attention.inputs][2:] == ["by_key"]
    assert last.inputs[0].name == attention.name
    # The only maps bring the two float32 inputs to the math's own type.
    assert [b.inputs[0].name for b in graph.boundaries if not b.weights] == ["x", "memory"]


@pytest.mark.parametrize(
    "score",
    [
        "p = Softmax <axis = 2> (s)",
        "p = LogSoftmax(s)",
        "t = Exp(s) p = Softmax(t)",
        "t = Mul(s, s) p = Softmax(t)",
        "t = Softmax(s) p = Mul(t, by_key)",
        "t = Where(nothing, s, never) p = Softmax(t)",
    ],
)
def test_what_is_not_attention_is_left_to_products(score, tmp_path):
    path = saved(tmp_path, score)
    assert kinds_in(path).count("MatMul") == 2
    assert_matches(path, with_a_hidden_row(path))


def test_masks_that_leave_a_row_to_rounding_do_not_fail_a_tune(tmp_path):
    masked = "u = Where(causal, zero, small) r = Add(s, u) t = Where(shown, r, lowest)"
    check_boundaries(saved(tmp_path, f"{masked} p = Softmax(t)"))


def test_shares_that_are_an_output_too_are_not_computed_twice(tmp_path):
    path = saved(tmp_path, SCORES["plain"], ATTENTION.replace("12] y)", "12] y, float[] p)"))
    assert "StridedAttention" not in kinds_in(path)


def random_layout(folder, seed):
    """Two einsums, whose tensors have their axes in any order and may be shared among heads."""
    rng = random.Random(seed)
    sizes = {c: rng.choice([1, 2, 3, 5, 8]) for c in "ghde"} | {c: rng.randint(2, 20) for c in "ts"}

    def shuffled(axes):
        return "".join(rng.sample(axes, len(axes)))

    shared = rng.choice(["gh", "g"])
    q, k, v = shuffled("ghtd"), shuffled(shared + "sd"), shuffled(shared + "se")
    s, y = shuffled("ghts"), shuffled("ghte")

    def product(*operands, result):
        terms, names = zip(*rng.sample(operands, 2), strict=True)
        equation = ",".join("n" + term for term in terms) + "->n" + result
        return f'Einsum <equation = "{equation}"> ({", ".join(names)})'

    def typed(axes, name):
        return f"float[n, {', '.join(str(sizes[c]) for c in axes)}] {name}"

    text = f"""({typed(q, "q")}, {typed(k, "k")}, {typed(v, "v")}) => ({typed(y, "y")}) {{
        a = {product((q, "q"), (k, "k"), result=s)} b = Add(a, bias)
        p = Softmax <axis = {1 + s.index("s")}> (b)
        y = {product((s, "p"), (v, "v"), result=y)} }}"""
    bias = tuple(rng.choice([1, sizes[c], sizes[c]]) for c in s)
    return save(folder / f"{seed}.onnx", text, bias=bias)


@pytest.mark.parametrize(
    ("math", "seeds"), [(None, range(30)), pytest.param("fp16", range(30, 36), marks=EMULATED)]
)
def test_random_layouts_are_fused_and_right(math, seeds, tmp_path):
    for seed in seeds:
        path = random_layout(tmp_path, seed)
        assert "StridedAttention" in kinds_in(path), seed
        assert_matches(path, random_inputs(path, 2), math)
