"""Models that look like one thing and compute another."""

import tracemalloc

import numpy as np
import pytest
from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.onnx_models import error_against_onnx_runtime, save

import tunebench
from tunebench.backends.cpu import CpuBackend
from tunebench.backends.cuda import CudaBackend
from tunebench.devices.cpu import Cpu
from tunebench.errors import InputError, UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir import ops

IDS, MASK = np.array([[5, 1, 2, 0]]), np.array([[1, 1, 1, 0]])


def attention(folder, masking, length=4, **weights):
    """`masking` makes `logits` from `scores` [1, 2, length, length]."""
    heads = "".join(
        f"{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, split) {n} = Transpose<perm={order}>({n}1) "
        for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""(int64[1, {length}] ids, int64[1, {length}] mask) => (float[] y) {{
        x = Gather(words, ids) {heads} scores = MatMul(q, k) {masking}
        shares = Softmax(logits) mixed = MatMul(shares, v) y = Transpose<perm=[0, 2, 1, 3]>(mixed)
    }}"""
    weights |= dict.fromkeys(("wq", "wk", "wv"), (3, 16))
    return save(folder / "model.onnx", text, words=(7, 3), split=[1, -1, 2, 8], **weights)


def error(path, **inputs):
    return error_against_onnx_runtime(tunebench.load(path, backend="cpu"), path, inputs)


def test_a_mask_of_infinities_is_not_taken_for_a_scale(tmp_path):
    hiding = np.float32([-np.inf, 0, 0, 0])
    path = attention(tmp_path, "logits = Add(scores, hiding)", hiding=hiding)
    assert error(path, ids=IDS, mask=MASK) < 1e-5


def test_token_ids_are_not_taken_for_a_mask(tmp_path):
    masking = "kept = Equal(ids, one) logits = Where(kept, scores, lowest)"
    path = attention(tmp_path, masking, one=1, lowest=np.float32(-1e4))
    assert error(path, ids=IDS, mask=MASK) < 1e-5


def test_a_fused_attention_refuses_masks_on_which_files_differ(tmp_path):
    masking = "hidden = Equal(mask, zero) logits = Where(hidden, lowest, scores)"
    path = attention(tmp_path, masking, zero=0, lowest=np.float32(-1e4))
    assert any(isinstance(b.op, ops.Attention) for b in open_network(str(path)).graph().boundaries)
    assert error(path, ids=IDS, mask=MASK) < 1e-5
    for mask, message in ((2 * MASK, "mask holds 2"), (0 * MASK, "Row 0 of mask is all 0")):
        with pytest.raises(InputError, match=message):
            tunebench.load(path, backend="cpu")(IDS, mask)


@pytest.mark.parametrize(
    ("shape", "place"),
    [((2, 1, 1), (1, 0, 0)), ((1, 200, 1), (0, 131, 0)), ((2, 200, 200), (1, 131, 77))],
    ids=["head", "query", "score"],
)
def test_a_mask_is_no_padding_if_it_differs_for_one(tmp_path, shape, place):
    masking = """scaled = Mul(scores, scales)
        hidden = Equal(mask, zero) logits = Where(hidden, lowest, scaled)"""

    def is_fused(odd_scale):
        scales = np.full(shape, 0.5, np.float32)
        scales[place] = odd_scale
        path = attention(tmp_path, masking, 200, zero=0, lowest=np.float32(-1e4), scales=scales)
        graph = open_network(str(path)).unchecked_graph(Workload())
        return any(isinstance(each.op, ops.Attention) for each in graph.boundaries)

    assert is_fused(0.5)
    assert not is_fused(0.7)


@pytest.mark.parametrize(("scale", "hiding", "fused"), [(0.3, -1e4, 2), (0.5, -1.0, 1)])
def test_each_layer_keeps_its_own_scale_and_mask(tmp_path, scale, hiding, fused):
    def layer(i):
        heads = "".join(
            f"{n}0{i} = MatMul(x{i}, w{n}) {n}1{i} = Reshape({n}0{i}, split) "
            f"{n}{i} = Transpose<perm={order}>({n}1{i}) "
            for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
        )
        return f"""{heads} scores{i} = MatMul(q{i}, k{i}) scaled{i} = Mul(scores{i}, scale{i})
            logits{i} = Where(hidden, hiding{i}, scaled{i}) shares{i} = Softmax(logits{i})
            mixed{i} = MatMul(shares{i}, v{i}) turned{i} = Transpose<perm=[0, 2, 1, 3]>(mixed{i})
            x{i + 1} = Reshape(turned{i}, whole) """

    text = f"""(int64[1, 4] ids, int64[1, 4] mask) => (float[] x2) {{
        x0 = Gather(words, ids) hidden = Equal(mask, zero) {layer(0)} {layer(1)}
    }}"""
    numbers = {"scale0": 0.5, "hiding0": -1e4, "scale1": scale, "hiding1": hiding}
    weights = {name: np.float32(x) for name, x in numbers.items()}
    rng = np.random.default_rng(0)
    weights |= {f"w{n}": rng.standard_normal((16, 16), np.float32) / 4 for n in "qkv"}
    shapes = {"split": [1, 4, 2, 8], "whole": [1, 4, 16]}
    path = save(tmp_path / "model.onnx", text, words=(7, 16), zero=0, **shapes, **weights)
    boundaries = open_network(str(path)).graph().boundaries
    assert sum(isinstance(each.op, ops.Attention) for each in boundaries) == fused
    inputs = {"ids": IDS, "mask": np.ones_like(MASK) if fused == 2 else MASK}
    assert error(path, **inputs) < 1e-5


def test_a_long_attention_is_recognised_without_computing_its_scores(tmp_path):
    masking = "hidden = Equal(mask, zero) logits = Where(hidden, lowest, scores)"
    path = attention(tmp_path, masking, 40_000, zero=0, lowest=np.float32(-1e4))
    tracemalloc.start()
    try:
        graph = open_network(str(path)).unchecked_graph(Workload())
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert any(isinstance(each.op, ops.Attention) for each in graph.boundaries)
    assert peak < 4 << 30  # Its scores are 25 GB in float64.


def test_integers_padded_with_a_fraction_are_cut_again(tmp_path):
    text = """(int64[1, 4] ids) => (float[1, 5] y) {
        a = Cast<to=1>(ids) b = Pad(a, pads, fill) c = Cast<to=7>(b) y = Cast<to=1>(c)
    }"""
    path = save(tmp_path / "model.onnx", text, pads=[0, 0, 0, 1], fill=np.float32(3.5))
    assert tunebench.load(path, backend="cpu")(IDS).tolist() == [[5, 1, 2, 0, 3]]


def test_a_floor_under_the_peak_of_the_batch_mixes_its_items(tmp_path):
    text = """(float[N, 80] x) => (float[N, 80] y) {
        power = Mul(x, x) safe = Add(power, one) logs = Log(safe)
        peak = ReduceMax(logs) floor = Sub(peak, range) y = Max(logs, floor)
    }"""
    path = save(tmp_path / "model.onnx", text, one=np.float32(1), range=np.float32(18))
    assert not open_network(str(path)).graph().batched


@pytest.mark.parametrize("operator", ["CumSum", "ReduceSum"])
def test_a_count_is_never_stored_in_a_half_type(operator, tmp_path):
    text = f"(int64[1, 701] ids) => (y) {{ a = {operator}(ids, axis) y = Cast<to=1>(a) }}"
    path = save(tmp_path / "model.onnx", text, axis=[1])
    stored = {b.output.element for b in open_network(str(path)).graph().boundaries}
    assert stored == {"int64", "float32"}
    assert error(path, ids=np.arange(701)[None]) == 0


@pytest.mark.parametrize(
    ("opset", "nodes", "w"),
    [
        (10, "y = Resize(x, w)", np.float32([1, 1, 0.6, 0.8])),
        (11, "a = Softmax(w) y = Mul(x, a)", (1, 2, 7, 6)),
        (18, "a = Cast<to=7>(x) b = Mul(a, w) y = Cast<to=1>(b)", 10**8),
        (18, "y = Celu<alpha=-2.0>(x)", (1,)),
        (18, "a = Pad(x, w) y = Exp(a)", [0, 0, 3, 0, 0, 0, -8, 0]),
    ],
)
def test_old_and_odd_meanings_are_kept(opset, nodes, w, tmp_path):
    path = save(tmp_path / "model.onnx", f"(float[1, 2, 7, 6] x) => (y) {{ {nodes} }}", opset, w=w)
    assert error(path, x=np.random.default_rng(0).standard_normal((1, 2, 7, 6), np.float32)) < 1e-5


@pytest.mark.parametrize(
    ("opset", "nodes", "w", "reason"),
    [
        (9, "y, a, b, c, d = BatchNormalization(x, w, w, w, w)", (2,), "training mode"),
        (18, "y = GroupNormalization<num_groups=1>(x, w, w)", (1,), "in opset 18, which withdrew"),
    ],
)
def test_what_would_come_out_otherwise_is_declined(opset, nodes, w, reason, tmp_path):
    path = save(tmp_path / "model.onnx", f"(float[3, 2] x) => (y) {{ {nodes} }}", opset, w=w)
    with pytest.raises(UnknownArchitectureError, match=reason):
        tunebench.load(path, backend="cpu")


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Mul(b, b) d = Sub(a, c) y = Sqrt(d)",
        "c = Sub(a, b) y = Reciprocal(c)",
        "c = Cast<to=1>(n) d = Mul(a, c) y = Div(d, c)",
        "y = Gather(one_row, n)",
    ],
)
def test_a_chain_is_checked_where_it_is_defined(nodes, tmp_path):
    text = f"(float[1, 99] a, float[1, 99] b, int64[1, 99] m) => (y) {{ n = Abs(m) {nodes} }}"
    path = save(tmp_path / "model.onnx", text, one_row=(1, 3))
    for boundary in open_network(str(path)).graph().boundaries:
        assert_all_right(faults(CpuBackend(Cpu()), boundary, 3, "fp32"))


@needs_the_emulator
@pytest.mark.parametrize(
    ("shape", "nodes", "w"),
    [
        ([1], "y = Sub(x, w)", np.float32(1.117)),  # Nearly what the first item holds.
        ([2, 8], "a = Pad(n, w) y = GatherElements(x, a)", [0, 0, 0, 7]),
    ],
)
def test_a_generated_kernel_passes_its_check_in_fp16(shape, nodes, w, tmp_path):
    text = f"(float{shape} given, int64[2, 1] n) => (y) {{ x = Softmax(given) {nodes} }}"
    last = open_network(str(save(tmp_path / "model.onnx", text, w=w))).graph().boundaries[-1]
    assert_all_right(faults(CudaBackend(EmulatedGpu()), last, 1, "fp16"))


def test_constant_elements_are_gathered_by_indices_shorter_than_they(tmp_path):
    text = """(float[batch, 3] x) => (float[batch, 3] y) {
        chosen = GatherElements <axis = 1> (table, places)
        y = Add(x, chosen)
    }"""
    table = np.arange(100, dtype=np.float32)[None]
    path = save(tmp_path / "m.onnx", text, table=table, places=[[70, 3, -1]])
    assert tunebench.load(path, backend="cpu")(np.zeros((1, 3))).tolist() == [[70, 3, 99]]


def test_a_constant_sliced_backwards_from_before_its_start_keeps_its_first_element(tmp_path):
    text = """(float[batch, 1] x) => (float[batch, 1] y) {
        first = Slice(table, start, end, zero, back)
        y = Add(x, first)
    }"""
    bounds = {"start": [-9], "end": [-99], "zero": [0], "back": [-1]}
    path = save(tmp_path / "m.onnx", text, table=np.float32([5, 6, 7]), **bounds)
    assert tunebench.load(path, backend="cpu")(np.zeros((1, 1))).tolist() == [[5]]
