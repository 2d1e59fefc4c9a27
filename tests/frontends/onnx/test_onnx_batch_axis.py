"""The batch axis is derived from the operators, and is right at every batch size."""

import numpy as np
import pytest
from support.onnx_models import error_against_onnx_runtime, save

import tunebench
from tunebench.frontends import open_network

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "four": [4], "any": [-1], "back": [-2]}
CONSTANTS |= {"first": 0, "unit": 1, "width": 4, "far": [2**63 - 1], "lag": [2, 0, 0, 0]}
CONSTANTS |= {"row": (1, 4), "w": (4, 4), "columns": [3, 1]}
SIZES = "s = Shape(x) n = Shape<end=1>(x) count = Squeeze(n) "
NUMBERS = "numbers = Range(first, count, unit) "
BEST = NUMBERS + "best = ArgMax<axis=1>(x) own = Unsqueeze(numbers, one) "
PAIRS = BEST + "at = Concat<axis=1>(own, best) "
AS_FLOAT = "f = Cast<to=1>(a) b = Unsqueeze(f, one) y = Add(x, b)"
BRANCHES = "<then_branch = t () => (float[] p) { p = Neg(x) }, else_branch = e () => (float[] q) { q = Abs(x) }>"  # noqa: E501

MIXED = {
    "a shared maximum": "a = ReduceMax(x) y = Div(x, a)",
    "a lag of two": "a = Pad(x, lag) b = Slice(a, zero, back) y = Add(x, b)",
    "the first four": "y = Slice(x, zero, four)",
    "at most four": "a = Min(n, four) y = Slice(x, zero, a)",
    "reversed": "a = Neg(far) y = Slice(x, any, a, zero, any)",
    "the first row": "a = Gather(x, zero) y = Sub(x, a)",
    "a running sum": "y = CumSum(x, first)",
    "a triangle": "y = Trilu(x)",
    "over the batch size": "a = Cast<to=1>(n) y = Div(x, a)",
    "over the element count": "a = Size(x) b = Cast<to=1>(a) y = Div(x, b)",
    "a late change": "a = Greater(n, four) y = Where(a, row, x)",
    "a late branch": f"a = Greater(count, width) y = If {BRANCHES} (a)",
    "row numbers": NUMBERS + "a = Identity(numbers) " + AS_FLOAT,
    "late row numbers": NUMBERS + "a = Max(numbers, four) " + AS_FLOAT,
    "an earlier row": NUMBERS + "a = Sub(numbers, unit) y = Gather(x, a)",
    "a row that the data names": BEST + "a = Mod(best, n) y = GatherND(x, a)",
    "a place that may be in the next row": BEST + "a = Mul(own, two) b = Add(best, a) "
    "c = Reshape(x, any) y = Gather(c, b)",
    "row numbers beside the data": PAIRS + "y = Cast<to=1>(at)",
    "an assignment to the first row": "a = Unsqueeze(zero, one) y = ScatterND(x, a, row)",
    "a scatter across rows": "a = Less(x, x) b = Cast<to=7>(a) y = ScatterElements(x, b, x)",
    "a product of rows": "a = Transpose(x) b = MatMul(x, a) y = MatMul(b, x)",
    "a sum in an einsum": 'a = Einsum<equation="ij->j">(x) y = Add(x, a)',
    "a reshape for a transpose": "a = Transpose(x) y = Reshape(a, s)",
    "rows that take turns": "a = Transpose(x) y = Reshape(a, any)",
    "twice over": "a = Concat<axis=0>(two, one) y = Tile(x, a)",
    "stacked": "y = Concat<axis=0>(x, x)",
    "a norm of all": "y = LayerNormalization<axis=0>(x, row)",
    "a squeeze of whatever is single": "a = Squeeze(x) y = Softmax<axis=0>(a)",
}
APART = {
    "its own best place": PAIRS + "y = GatherND(x, at)",
    "its own best place by number": BEST + "a = Mul(own, width) b = Add(best, a) "
    "c = Reshape(x, any) y = Gather(c, b)",
    "an assignment to its own place": PAIRS + "a = ReduceMin<keepdims=0>(x, one) "
    "y = ScatterND(x, at, a)",
    "an assignment to columns": "a = Transpose(x) b = Slice(a, zero, two) "
    "c = Unsqueeze(columns, one) d = ScatterND(a, c, b) y = Transpose(d)",
    "a scatter along each row": "a, b = TopK(x, two) c = Neg(a) "
    "y = ScatterElements<axis=1>(x, b, c)",
    "one hot": "a = ArgMin<axis=1>(x) b = Cast<to=1>(columns) y = OneHot<axis=1>(a, width, b)",
    "its own shape": "a = Reshape(x, any) b = Relu(a) y = Reshape(b, s)",
    "time first": "a = Transpose(x) b = Reshape(a, any) c = Concat<axis=0>(four, n) "
    "d = Reshape(b, c) e = MatMul(w, d) y = Transpose(e)",
    "several rows each": "a = Mul(n, two) b = Concat<axis=0>(a, two) c = Reshape(x, b) "
    "y = Softmax(c)",
    "a class token": "a = Expand(row, s) y = Concat<axis=1>(a, x)",
    "a repeated token": "a = Concat<axis=0>(n, one) b = Tile(row, a) y = Concat<axis=1>(b, x)",
    "an expand as exported": "a = Equal(s, any) b = Where(a, one, s) c = Expand(row, b) "
    "y = Mul(x, c)",
    "all of the rows": "a = Slice(x, zero, far) y = Slice(a, zero, n)",
    "a branch on another axis": f"a = Gather(s, unit) b = Less(a, width) y = If {BRANCHES} (b)",
    "its own row by number": NUMBERS + "a = Mul(numbers, width) b = Unsqueeze(a, one) "
    "c = Add(b, columns) d = Reshape(x, any) y = Gather(d, c)",
}


@pytest.mark.parametrize("name", [*MIXED, *APART])
def test_rows_are_a_batch_only_where_each_is_computed_alone(name, tmp_path):
    text = f"(float[N, 4] x) => (float[] y) {{ {SIZES} {(MIXED | APART)[name]} }}"
    path = save(tmp_path / "model.onnx", text, **CONSTANTS)
    assert open_network(str(path)).graph().batched == (name in APART)
    model, rng = tunebench.load(path, backend="cpu"), np.random.default_rng(0)
    for rows in (2, 7):
        inputs = {"x": rng.standard_normal((rows, 4), np.float32)}
        assert error_against_onnx_runtime(model, path, inputs) < 1e-5


def test_bytes_that_share_their_maximum_are_not_a_batch(tmp_path):
    text = "(uint8[N, 64] x) => (float[] y) { a = Cast<to=1>(x) b = ReduceMax(a) y = Div(a, b) }"
    path, x = save(tmp_path / "model.onnx", text), np.arange(192, dtype=np.uint8).reshape(3, 64)
    assert error_against_onnx_runtime(tunebench.load(path, backend="cpu"), path, {"x": x}) < 1e-6


def test_a_model_that_needs_several_rows_takes_any_number_of_them(tmp_path):
    text = "(float[N, 4] x) => (float[] y) { a = Gather(x, two) y = Sub(x, a) }"
    path = save(tmp_path / "model.onnx", text, two=[2])
    model, x = tunebench.load(path, backend="cpu", dimensions={"N": 3}), np.eye(5, 4, dtype="f")
    assert error_against_onnx_runtime(model, path, {"x": x}) == 0
